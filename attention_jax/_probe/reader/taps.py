"""Taps, which measure one call of attention while `replay` evaluates the jaxpr."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import normalizers
from attention_jax._core import meshes
from attention_jax._core.conventions import Normalizer, widen
from attention_jax._core.stats import tally
from attention_jax._core.stats.rows import RowGradients, Rows
from attention_jax._core.stats.tally import Tally
from attention_jax._probe import listening, measuring, visibility
from attention_jax._probe.reader import graph, softmaxes
from attention_jax._probe.reader.calls import Call
from attention_jax._probe.reader.layouts import Layout
from attention_jax._probe.reader.marks import Marked, Want
from attention_jax._probe.reader.masking import Masking, Seen
from attention_jax._probe.reader.nodes import Node, Use
from attention_jax._probe.reader.padding import Padding
from attention_jax._probe.reader.replay import Measurement, Steps
from attention_jax._probe.reader.roles import ScoreStep


@dataclasses.dataclass
class Collector:
    """Turns one call's rows into a `Tally` of arrays [*layers, N, width], or its weights into maps [*layers, *B,N,T,S].

    Attributes:
        site: The name of the call's site, or of the first in its stack.
        layer_loops: The scans around the call that go over layers.
        tally_dummy: [*layers, N, width], whose gradient is to be the backward sums; None if no gradient is measured.
        is_real: False for each token that is padding, if the user said which those are.
        padding: What masks have shown of that otherwise.
    """

    site: str
    want: Want
    call: Call
    layer_loops: list[Node]
    tally_dummy: Array | None
    is_real: Array | None
    padding: Padding

    @property
    def layout(self) -> Layout:
        assert self.call.layout is not None
        return self.call.layout

    def row_dummies(self, zeros: Array, steps: Steps) -> tuple[Rows, RowGradients]:
        """Returns the dummies of `listening`, laid out as the model has its rows, like `zeros`."""
        assert self.tally_dummy is not None
        tally_dummy = meshes.on_present_mesh(self.tally_dummy)[tuple(steps[loop] for loop in self.layer_loops)]
        zeros = self.layout.arrange(zeros) + meshes.zero_like_all(self._given_queries(steps))
        return jax.tree.map(self.layout.restore, listening.make_row_dummies(tally_dummy, zeros))

    def real_queries(self, visibility: Callable[[], Array] | None, steps: Steps) -> Array | None:
        """Returns False [*B,T] at each padded query, as the user says or else as the masks show."""
        return self.padding.real_queries(self.call, visibility) if self.is_real is None else self._given_queries(steps)

    def without_padding(self, rows: Rows, is_real: Array | None) -> Rows:
        """Takes and returns rows that are laid out as the model has them."""
        if is_real is None:
            return rows
        return rows._replace(keys=self.layout.restore(self.layout.arrange(rows.keys) * is_real[..., None, :]))

    def tally(self, rows: Rows) -> Tally:
        return tally.of(jax.tree.map(self.layout.arrange, rows))

    @contextlib.contextmanager
    def given(self, tally_dummy: Array | None, is_real: Array | None) -> Iterator[None]:
        """Swaps in these two for a while, since a `shard_map` must get them as arguments."""
        outer = self.arrays
        self.tally_dummy = tally_dummy
        self.is_real = is_real
        try:
            yield
        finally:
            self.tally_dummy, self.is_real = outer

    @property
    def arrays(self) -> tuple[Array | None, Array | None]:
        return self.tally_dummy, self.is_real

    def after_scan(self, scan: Node, by_step: Measurement) -> Measurement:
        return by_step if self.want is Want.WEIGHTS or scan in self.layer_loops else by_step.along_first_axis()

    def finish(self, measured: Measurement) -> Measurement:
        """Joins the weights from scans over time along T."""
        measured = jax.tree.map(meshes.on_present_mesh, measured)
        if self.want is not Want.WEIGHTS:
            return measured
        scans = [caller for caller in self.call.node.callers if caller.name == "scan"]
        over_time = [axis for axis, loop in enumerate(scans) if loop not in self.layer_loops]
        moved = jnp.moveaxis(measured, over_time, range(-2 - len(over_time), -2))
        return jax.lax.collapse(moved, moved.ndim - 2 - len(over_time), moved.ndim - 1)

    def _given_queries(self, steps: Steps) -> Array | None:
        if self.is_real is None or self.is_real.ndim == 0:
            return None if self.is_real is None else self.is_real.reshape((1,) * (len(self.layout.shape) - 1))
        loops = [(graph.stepped_axis(loop), index) for loop, index in steps.items() if loop not in self.layer_loops]
        placed = self.layout.place(meshes.on_present_mesh(self.is_real), loops)
        if placed is None:
            *batch, _, queries = self.layout.shape
            raise ValueError(
                f"is_real has shape {self.is_real.shape}, but {self.site} has queries of shape {(*batch, queries)}; "
                'give each part of the model its own, as in is_real={"encoder*": ..., "decoder*": ...}, and use a '
                "scan for a loop over the tokens"
            )
        return placed


class MarkedTap:
    """Reads what one of this library's calls measured itself."""

    def __init__(self, marked: Marked, collector: Collector):
        self.collector = collector
        self.entries: Sequence[Use] = () if marked.dummies is None else [Use(marked.dummies, 0)]
        self.exit = marked.measured
        self._visibility = marked.visibility
        self.watched = frozenset(filter(None, [marked.visibility]))

    def enter(self, x: Array, seen: Seen, steps: Steps) -> Array:
        rows_dummy, listener = self.collector.row_dummies(x[..., 0], steps)
        # The rows come back as this dummy's gradient, so masking it takes the padding out of them.
        rows_dummy = self.collector.without_padding(rows_dummy, self._real_queries(seen, steps))
        return jnp.stack([*rows_dummy, *listener], axis=-1)

    def leave(self, x: Array, seen: Seen, steps: Steps) -> tuple[Array, Measurement]:
        if self.collector.want is Want.WEIGHTS:
            return x, self.collector.layout.arrange(x)
        rows = Rows(*jnp.unstack(jax.lax.stop_gradient(x), axis=-1))
        return x, self.collector.tally(self.collector.without_padding(rows, self._real_queries(seen, steps)))

    def _real_queries(self, seen: Seen, steps: Steps) -> Array | None:
        if (label := self._visibility) is None:
            return self.collector.real_queries(None, steps)
        return self.collector.real_queries(lambda: self.collector.layout.arrange(seen[label][0] > 0), steps)


class SoftmaxTap:
    """Measures a softmax that was read from the jaxpr. The model's own values and gradients pass through unchanged."""

    def __init__(self, softmax: softmaxes.Softmax, scorings: list[ScoreStep], collector: Collector):
        self.softmax = softmax
        self.collector = collector
        around = softmaxes.gradient_taps(softmax) if collector.want is Want.GRADIENTS else None
        self.entries: Sequence[Use] = () if around is None else around[0]
        self.exit = softmax.weights if around is None else around[1]
        assert self.exit.node is not None
        self.masking = Masking.of(softmax, scorings, self.exit.node)
        self.watched = self.masking.watched

    def enter(self, x: Array, seen: Seen, steps: Steps) -> Array:
        def report(logits: Array) -> Array:
            zeros = measuring.row_zeros(jnp.sum(logits, axis=-1), inputs=logits)
            self._rows_dummy, self._listener = self.collector.row_dummies(zeros, steps)
            logits = meshes.varying_like(logits, self._listener)
            return listening.report_gradient_norm(logits, self._listener.logits, self._is_key(logits), False)

        return self._with_keys_last(report, x)

    def leave(self, x: Array, seen: Seen, steps: Steps) -> tuple[Array, Measurement]:
        if self.collector.want is Want.WEIGHTS:
            weights = self._keys_last(x)
            weights = weights if self.softmax.is_divided else weights / jnp.sum(weights, axis=-1, keepdims=True)
            return x, self.collector.layout.arrange(weights[..., self.masking.real_keys])
        # `debug_infs` must not report the -inf that hides a key, since the model need not have produced it.
        with jax.debug_infs(False):
            logits = widen(self._keys_last(seen[self.softmax.logits.node][self.softmax.logits.operand]))
            visible = self._keys_last(self.masking.visible(seen))
            if (is_key := self._is_key(logits)) is not None:
                visible &= is_key
            rows = _rows_of(logits, visible, self._sink_logit(logits, seen))
            if (shift := self.masking.shift(seen)) is not None:
                by_row = jnp.broadcast_to(shift, self.softmax.logits.value.shape).max(tuple(self.softmax.key_axes))
                rows = rows._replace(max_logit=rows.max_logit + by_row.astype(jnp.float32))
            if not softmaxes.is_guarded(self.softmax):
                rows = _with_nan_of(rows, self._keys_last(jax.lax.stop_gradient(x)))

        def shown() -> Array:
            return visibility.of_mask(self.collector.layout.arrange(visible[..., self.masking.real_keys]))

        rows = self.collector.without_padding(rows, self.collector.real_queries(shown, steps))

        def report(weights: Array) -> Array:
            listener = self._listener.weights
            if not self.softmax.is_divided:
                # Once centered, the gradient at the exponentials is that at the weights, divided by their sum.
                listener *= jax.lax.stop_gradient(jnp.sum(weights, axis=-1, dtype=listener.dtype))
            weights = listening.report_gradient_norm(weights, listener, visible, True)
            zero = meshes.zero_like_all(self._rows_dummy.keys)
            return listening.report_rows(weights, jax.tree.map(lambda x: x + zero, rows), self._rows_dummy)

        return (self._with_keys_last(report, x) if self.entries else x), self.collector.tally(rows)

    def _sink_logit(self, logits: Array, seen: Seen) -> Array | None:
        """Returns the logit [*rows, 1] that takes the weight which the keys do not get, if there is one."""
        if (is_key := self._is_key(logits)) is not None:
            return jax.nn.logsumexp(logits, axis=-1, keepdims=True, where=~is_key)
        if (sink := self.softmax.sink) is None:
            return None
        shift = jnp.max(logits, axis=-1) - jnp.max(self._keys_last(widen(seen[self.softmax.exp][0])), axis=-1)
        added = jnp.broadcast_to(widen(seen[sink.node][sink.operand]), sink.node.outputs[0].shape)
        return (jnp.log(added).reshape(shift.shape) + shift)[..., None]

    def _is_key(self, logits: Array) -> Array | None:
        """Returns False for each column that is a sink, or None if there is none."""
        if self.masking.real_keys == slice(None):
            return None
        is_key = np.zeros((1,) * (logits.ndim - 1) + logits.shape[-1:], bool)
        is_key[..., self.masking.real_keys] = True
        return jnp.asarray(is_key)

    def _keys_last(self, x: Array) -> Array:
        """Returns an array in the logits' shape as [*rows, S]."""
        axes = sorted(self.softmax.key_axes)
        moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
        return moved.reshape(*moved.shape[: -len(axes)], math.prod(moved.shape[-len(axes) :]))

    def _with_keys_last(self, function: Callable[[Array], Array], x: Array) -> Array:
        axes = sorted(self.softmax.key_axes)
        result = function(self._keys_last(x))
        result = result.reshape(*result.shape[:-1], *(x.shape[axis] for axis in axes))
        return jnp.moveaxis(result, range(-len(axes), 0), axes)


@jax.jit
def _rows_of(logits: Array, visible: Array, sink_logit: Array | None) -> Rows:
    """Measures rows of any rank. With `jit`, the layers of a model share one trace of it."""
    normalizer: Normalizer = normalizers.softmax
    if sink_logit is not None:
        normalizer = functools.partial(normalizers.softmax_with_sink, sink_logit=sink_logit)
    # `Rows` needs an axis of heads and one of queries.
    lacking = tuple(range(3 - logits.ndim))
    rows = Rows.from_logits(jnp.expand_dims(logits, lacking), jnp.expand_dims(visible, lacking), normalizer)
    return measuring.for_tally(jax.tree.map(lambda x: x.squeeze(lacking), rows))


@jax.jit
def _with_nan_of(rows: Rows, weights: Array) -> Rows:
    """A model's own softmax may give NaN for finite logits, as when a mask of -inf hides a whole row."""
    is_nan = jnp.isnan(jnp.sum(weights, axis=-1))
    return rows._replace(keys=jnp.where(is_nan, jnp.maximum(rows.keys, 1), rows.keys)).with_nan_where(is_nan)
