"""Has this library's own attention measure and label itself while a probe traces it.

Its blockwise softmax could not be read from a jaxpr, and most of its normalizers are no softmax at all. So each call
computes its own rows, and labels these arrays in order, with `checkpoint_name`, which changes nothing:

    query, key, value   for the site's name, its heads and its projections
    visibility          which positions its mask hides; only if that may show padding
    dummies             zeros, which the probe replaces with its `listening` dummies; only when gradients are measured
    measured            the rows, or the weights
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from attention_jax import masks, normalizers, scorers
from attention_jax._core import composition, meshes, modifications
from attention_jax._core.conventions import Scorer
from attention_jax._core.interception import interceptor
from attention_jax.fused import dispatch
from attention_jax.fused.problem import Problem
from attention_jax.nn.request import Request, attend_as_requested, attend_densely
from attention_jax.probes import measuring, visibility
from attention_jax.probes.reader import places
from attention_jax.probes.reader.nodes import Node, Value
from attention_jax.stats.rows import RowGradients, Rows

SCOPE = "attention_jax.measured"
_INPUTS = ("query", "key", "value")
_NUM_DUMMIES = len(Rows._fields) + len(RowGradients._fields)


class Want(enum.Enum):
    """What a probe measures."""

    ROWS = enum.auto()
    GRADIENTS = enum.auto()
    WEIGHTS = enum.auto()


class Marked(NamedTuple):
    """The labelled values of one call. Any axes that `vmap` added come first in each.

    Attributes:
        layer: The path of the layer that made the call, if it is one that we know.
        own_rank: How many axes the queries had in the call itself.
    """

    layer: str | None
    own_rank: int
    query: Value
    key: Value
    value: Value
    visibility: Node | None
    dummies: Node | None
    measured: Value


@dataclasses.dataclass(frozen=True)
class Marker:
    """The interceptor of a probe that wants this. Equal markers share JAX's caches."""

    want: Want

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if function is attend_as_requested:
            return self.attend("", *args)
        with jax.named_scope(SCOPE):
            if function is composition.compose:
                query, key, value, *settings = args
                return self._attend_with_weights("", query, key, value, Request(*settings))
            output = self._solve(*args)
            return output if function is dispatch.solve else (output, function(*args)[1])

    def attend(self, layer: str, query: Array, key: Array, value: Array, request: Request) -> Array:
        """Stands in for a layer's `attention_fn`."""
        with interceptor(None), jax.named_scope(SCOPE):
            if self.want is Want.WEIGHTS:
                return self._attend_with_weights(layer, query, key, value, request).output
            meter = functools.partial(self._meter, layer, (query, key, value), request)
            return measuring.attend(query, key, value, request, meter)

    def _solve(self, problem: Problem, implementation: str | None) -> Array:
        if self.want is Want.WEIGHTS or not measuring.is_blockwise(problem, implementation):
            return self._attend_with_weights("", *_as_request(problem)).output
        meter = functools.partial(self._meter, "", (problem.query, problem.key, problem.value), problem)
        return measuring.solve_blockwise(problem, implementation, None, meter)

    def _attend_with_weights(
        self, layer: str, query: Array, key: Array, value: Array, request: Request
    ) -> composition.Attended:
        if self.want is not Want.WEIGHTS:
            meter = functools.partial(self._meter, layer, (query, key, value), request)
            return measuring.attend_with_weights(query, key, value, request, meter)
        attended = attend_densely(query, key, value, request)
        zero = meshes.zero_like_all(attended.weights)
        _label_inputs(layer, (query, key, value), zero)
        _label("measured", _mapped_axes_first(attended.weights, zero))
        return attended

    def _meter(
        self, layer: str, inputs: tuple[Array, ...], call: Request | Problem, run: measuring.Run, zeros: Array
    ) -> Array:
        zero = meshes.zero_like_all(zeros)
        _label_inputs(layer, inputs, zero)
        query, key, _ = inputs
        knows_padding = isinstance(call, Request) and call.is_real is not None
        if not knows_padding and (shown := visibility.of_call(query, key, call)) is not None:
            _label("visibility", _mapped_axes_first(shown + zeros[..., None], zero))
        if self.want is Want.GRADIENTS:
            dummies = _label("dummies", _mapped_axes_first(jnp.stack([zeros] * _NUM_DUMMIES, axis=-1), zero))
            columns = jnp.unstack(dummies, axis=-1)
            rows_dummy = Rows(*columns[: len(Rows._fields)])
            listener = RowGradients(*columns[len(Rows._fields) :])
            result, rows = measuring.run_with_dummies(run, zeros, rows_dummy, listener)
        else:
            result, rows = run(None)
        _label("measured", _mapped_axes_first(jnp.stack([x + zeros for x in rows], axis=-1), zero))
        return result


def find(nodes: list[Node]) -> Iterator[Marked | Node]:
    """Yields each labelled call. If JAX dropped some of its labels as unused, it yields only one of its nodes."""
    labelled: dict[str, Node] = {}
    for node in nodes:
        if node.name != "name" or not node.params["name"].startswith(SCOPE):
            continue
        role = node.params["name"].split(" ")[1]
        labelled[role] = node
        if role != "measured":
            continue
        if labelled.keys() >= set(_INPUTS):
            _, _, rank, layer = labelled["query"].params["name"].split(" ", 3)
            query, key, value = (labelled[name].outputs[0] for name in _INPUTS)
            optional = (labelled.get("visibility"), labelled.get("dummies"))
            yield Marked(layer or None, int(rank), query, key, value, *optional, node.outputs[0])
        else:
            yield node
        labelled = {}
    yield from list(labelled.values())[:1]


def is_inside(node: Node) -> bool:
    return SCOPE in places.scopes(node)


def _label(role: str, x: Array) -> Array:
    return checkpoint_name(x, f"{SCOPE} {role}")


def _label_inputs(layer: str, inputs: tuple[Array, ...], zero: Array) -> None:
    for role, x in zip(_INPUTS, inputs, strict=True):
        _label(f"{role} {x.ndim} {layer}", _mapped_axes_first(x, zero))


def _mapped_axes_first(x: Array, zero: Array) -> Array:
    """`vmap` may keep its axis anywhere in an array, but moves it to the front to add one that has it there."""
    return x + jnp.broadcast_to(zero.astype(x.dtype), x.shape)


def _as_request(problem: Problem) -> tuple[Array, Array, Array, Request]:
    """Restates a fused call as queries, keys, values and a request."""
    shape = problem.logits_shape
    lengths = {name: getattr(problem, name) for name in ("query_lengths", "key_lengths")}
    flat = dataclasses.replace(problem, **jax.tree.map(jnp.ravel, lengths))
    limits = flat.within_limits(jnp.arange(shape[-2]), jnp.arange(shape[-1]))
    limits = None if limits is None else modifications.unflatten_batch(limits, shape[:-3])
    bias, mask = composition.resolve_visibility(shape, problem.bias, masks.combine(problem.mask, limits))
    scorer: Scorer = functools.partial(scorers.scaled_dot, scale=problem.scale)
    if problem.soft_cap is not None:
        scorer = scorers.soft_capped(scorer, cap=problem.soft_cap)
    normalizer = normalizers.softmax
    if problem.sink_logits is not None:
        normalizer = functools.partial(normalizers.softmax_with_sink, sink_logit=problem.sink_logits[:, None, None])
    request = Request(
        scorer,
        normalizer,
        bias,
        mask,
        query_offset=problem.offset,
        score_mod=problem.score_mod,
        mask_mod=problem.mask_mod,
        query_segments=problem.query_segments,
        key_segments=problem.key_segments,
    )
    return (*composition.zero_unseen(problem.query, problem.key, problem.value, mask), request)
