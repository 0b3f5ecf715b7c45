"""The probes' handler for this library's own attention, and how the reader finds what it measured.

The reader could not follow a blockwise softmax in a jaxpr, and most of our normalizers are no softmax at all. So
`Marker` measures each call while it is traced, and labels these arrays with `checkpoint_name`, which changes nothing:

    query, key, value   for the site's name, its heads and its projections
    visibility          which positions its mask hides; only if that may show padding
    dummies             zeros, which the probe replaces with its `listening` dummies; only when gradients are measured
    measured            the rows, or the weights
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from attention_jax._core import composition, meshes
from attention_jax._core.call import AttentionCall, Caller, CallResult
from attention_jax._core.stats.rows import RowGradients, Rows
from attention_jax._kernels import dispatch
from attention_jax._probe import measuring, visibility
from attention_jax._probe.reader import places
from attention_jax._probe.reader.nodes import Node, Value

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
    """The handler of a probe that wants this. Equal markers share JAX's caches."""

    want: Want

    def __call__(self, call: AttentionCall) -> CallResult:
        with jax.named_scope(SCOPE):
            if self.want is Want.WEIGHTS:
                result = _with_labelled_weights(call)
            else:
                result = measuring.attend(call, functools.partial(self._meter, call))
            return result._replace(stats=dispatch.run(call).stats) if call.returns == "stats" else result

    def _meter(self, call: AttentionCall, run: measuring.Run, zeros: Array) -> Array:
        zero = meshes.zero_like_all(zeros)
        _label_inputs(call, zero)
        knows_padding = call.caller is not None and call.caller.is_real is not None
        if not knows_padding and (shown := visibility.of_call(call)) is not None:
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


def _with_labelled_weights(call: AttentionCall) -> CallResult:
    result = composition.compose(call)
    assert result.weights is not None
    zero = meshes.zero_like_all(result.weights)
    _label_inputs(call, zero)
    _label("measured", _mapped_axes_first(result.weights, zero))
    return result


def _label_inputs(call: AttentionCall, zero: Array) -> None:
    layer = (call.caller or Caller()).site or ""
    for role, x in zip(_INPUTS, (call.query, call.key, call.value), strict=True):
        _label(f"{role} {x.ndim} {layer}", _mapped_axes_first(x, zero))


def _mapped_axes_first(x: Array, zero: Array) -> Array:
    """`vmap` may keep its axis anywhere in an array, but moves it to the front to add one that has it there."""
    return x + jnp.broadcast_to(zero.astype(x.dtype), x.shape)
