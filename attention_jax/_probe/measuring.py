"""Computes an `AttentionCall` while measuring its rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax import masks
from attention_jax._core import composition, meshes
from attention_jax._core.call import AttentionCall, CallResult
from attention_jax._core.stats.rows import RowGradients, Rows
from attention_jax._kernels import dispatch, support
from attention_jax._probe import listening

# Computes a result and measures its rows. Given a listener, it also reports their gradients to that.
Run = Callable[[RowGradients | None], tuple[Array, Rows]]
# Calls a `Run`, does something with the rows, and returns the result. It also gets a float32 zero for each row,
# which is mapped and sharded as the rows are.
Meter = Callable[[Run, Array], Array]


def attend(call: AttentionCall, meter: Meter) -> CallResult:
    """Computes any call. One that can run in linear memory still does."""
    is_real = None if call.caller is None else call.caller.is_real
    call = call.replace(caller=None)
    if not support.has(dispatch.choose(call), support.Feature.STATISTICS):
        # That kernel reports nothing about its rows.
        call = call.replace(implementation=None)
    is_blockwise = call.is_fusable and 0 not in call.logits_shape and dispatch.choose(call) != "dense"
    return (_in_blocks if is_blockwise else _densely)(call, is_real, meter)


def _in_blocks(call: AttentionCall, is_real: Array | None, meter: Meter) -> CallResult:
    def run(listener: RowGradients | None) -> tuple[Array, Rows]:
        # Only the recomputing backward pass reports to a listener.
        name = "blockwise_jvp" if call.implementation == "blockwise_jvp" and listener is None else "blockwise"
        output, rows = dispatch.run_with_rows(call.replace(listener=listener, implementation=name))
        return output, for_tally(rows).without_padding(is_real)

    return CallResult(meter(run, row_zeros(jnp.sum(call.query, axis=-1).swapaxes(-1, -2), inputs=(call, is_real))))


def _densely(call: AttentionCall, is_real: Array | None, meter: Meter) -> CallResult:
    """The Jacobian is that of the call's own normalizer, before any dropout."""
    normalize = call.normalize

    def normalizer(logits: Array, mask: Array | None) -> Array:
        # `debug_infs` must not report the -inf that hides a key, since the model did not produce it.
        with jax.debug_infs(False):
            rows = for_tally(Rows.from_logits(logits, mask, normalize)).without_padding(is_real)

        def run(listener: RowGradients | None) -> tuple[Array, Rows]:
            if listener is None:
                return normalize(logits, mask), rows
            visible = masks.combine(logits != -jnp.inf, mask)
            heard = listening.report_gradient_norm(meshes.varying_like(logits, listener), listener.logits, None, False)
            return listening.report_gradient_norm(normalize(heard, mask), listener.weights, visible, True), rows

        return meter(run, row_zeros(rows.entropy, inputs=rows))

    return composition.compose(call.replace(normalizer=normalizer))


def run_with_dummies(run: Run, zeros: Array, rows_dummy: Rows, listener: RowGradients) -> tuple[Array, Rows]:
    """Calls `run`, so that the backward pass reports to these dummies."""
    result, rows = run(listener)
    rows = jax.tree.map(lambda x: x + zeros, rows)
    return listening.report_rows(result, rows, rows_dummy), rows


def row_zeros(by_row: Array, *, inputs: Any) -> Array:
    """`by_row` is any array with an entry for each row, and `inputs` is all that the rows are computed from."""
    return meshes.zeros_like(by_row, jnp.float32) + meshes.zero_like_all(inputs)


def for_tally(rows: Rows) -> Rows:
    return jax.tree.map(lambda x: x.astype(jnp.float32), jax.lax.stop_gradient(rows))
