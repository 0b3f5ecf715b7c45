"""One call of attention with its rows measured, in memory linear in the length for any scorer and normalizer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core.call import AttentionCall, Caller
from attention_jax._core.mask import Mask
from attention_jax._core.stats.rows import RowGradients, Rows
from attention_jax._probe import measuring

# A call that cannot be fused, and has more logits than this, runs a few queries at a time.
_MOST_DENSE_LOGITS = 2**20
_QUERIES_AT_ONCE = 128


class MeasuredRows(NamedTuple):
    """The rows of one call, and the weight [B,N,T] that each gives to its example's last key, unless it is causal."""

    rows: Rows
    last_weight: Array | None


def attend(call: AttentionCall, listener: RowGradients | None) -> tuple[Array, MeasuredRows]:
    """Returns the output and the measurements. The gradient of `listener` is the norm of each row's gradients."""
    call = call.replace(implementation=None)
    if call.mask.right == 0:
        output, rows = _attend(call, listener)
        return output, MeasuredRows(rows, None)
    # Two more columns of the values collect each row's weight on the last key, and its whole weight.
    value = call.value
    is_last = _is_last_key(call.mask, value.shape[:2])
    columns = jnp.stack([is_last, jnp.ones_like(is_last)], axis=-1).astype(value.dtype)[:, :, None]
    value = jnp.concatenate([value, jnp.broadcast_to(columns, (*value.shape[:-1], 2))], axis=-1)
    output, rows = _attend(call.replace(value=value), listener)
    last, whole = jax.lax.stop_gradient(output[..., -2:]).astype(jnp.float32).transpose(3, 0, 2, 1)
    return output[..., :-2], MeasuredRows(rows, last / jnp.maximum(whole, 1))


def _is_last_key(mask: Mask, shape: tuple[int, ...]) -> Array:
    """Marks the last key [B,S] of each example. In a row with only one, it is the last that the mask shows."""
    if (segments := mask.key_segments) is not None:
        return segments != jnp.pad(segments[:, 1:], ((0, 0), (0, 1)))
    assert mask.array is not None
    index = jnp.broadcast_to(jnp.arange(shape[1])[None], shape)
    return index == jnp.max(jnp.where(jnp.any(mask.array, axis=(1, 2)), index, 0), axis=-1, keepdims=True)


def _attend(call: AttentionCall, listener: RowGradients | None) -> tuple[Array, Rows]:
    is_small = math.prod(call.logits_shape) <= _MOST_DENSE_LOGITS
    # Luong's Gaussian, the only `reweight` without dropout, is already an array for all the queries.
    if is_small or call.reweight is not None or call.is_fusable:
        return _attend_at_once(call, listener)
    return _attend_in_parts(call, listener)


def _attend_at_once(call: AttentionCall, listener: RowGradients | None) -> tuple[Array, Rows]:
    measured = []

    def meter(run: measuring.Run, zeros: Array) -> Array:
        result, rows = run(listener)
        measured.append(rows)
        return result

    return measuring.attend(call, meter).output, measured[0]


def _attend_in_parts(call: AttentionCall, listener: RowGradients | None) -> tuple[Array, Rows]:
    batch, heads, num_queries, num_keys = call.logits_shape
    size = math.gcd(num_queries, _QUERIES_AT_ONCE)
    assert call.caller is not None
    is_real = call.caller.is_real

    @jax.checkpoint
    def part(start: Array) -> tuple[Array, Rows]:
        def own(x: Any, axis: int) -> Any:
            return x if x is None or x.shape[axis] == 1 else jax.lax.dynamic_slice_in_dim(x, start, size, axis % x.ndim)

        mask = call.mask.sliced((0, 0, start, 0), (batch, heads, size, num_keys)).replace(traced_offset=start)
        caller = Caller(is_real=own(is_real, -1))
        own_call = call.replace(query=own(call.query, 1), bias=own(call.bias, -2), mask=mask, caller=caller)
        return _attend_at_once(own_call, jax.tree.map(lambda x: own(x, -1), listener))

    outputs, rows = jax.lax.map(part, jnp.arange(0, num_queries, size))
    output = outputs.swapaxes(0, 1).reshape(*call.query.shape[:-1], -1)
    return output, jax.tree.map(lambda x: jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1), rows)
