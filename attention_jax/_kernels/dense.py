"""The dense back end, which scores, normalizes and mixes the whole matrix. It is the fastest for short inputs."""

import jax.numpy as jnp
from jax import Array

from attention_jax import scorers
from attention_jax._core import composition
from attention_jax._core.call import AttentionCall
from attention_jax._core.conventions import repeat_heads
from attention_jax._core.numerics import Exponentials
from attention_jax._core.products import batched_product
from attention_jax._core.stats.row_sums import Detail, Measured


def attend(call: AttentionCall, detail: Detail) -> tuple[Array, Measured]:
    """Returns the output and the measurements of a flattened call."""
    bias, mask = call.whole_bias_and_mask()
    query, key, value = composition.guarded_inputs(call, mask)
    is_plain = all(x is None for x in (bias, call.soft_cap, call.score_mod, call.sink_logits))
    if is_plain and query.dtype == key.dtype == value.dtype == call.dtype:
        return _attend_plain(query * call.scale, key, value, mask, detail)
    logits = composition.biased_logits(call, query, key, bias)
    logits = logits if mask is None else jnp.where(mask, logits, -jnp.inf)
    weights = call.normalize(logits, None)
    measured = Measured.of(logits, Exponentials.of(logits), detail) if detail else Measured()
    return composition.mix(weights, value), measured


def _attend_plain(
    scaled_query: Array, key: Array, value: Array, mask: Array | None, detail: Detail
) -> tuple[Array, Measured]:
    """Attends with no bias, cap or sink.

    It scales the queries and divides the output, which saves two passes over the logits.
    """
    logits = scorers.dot(scaled_query, key)
    logits = logits if mask is None else jnp.where(mask, logits, -jnp.inf)
    # With a head size of 1 the product is a multiplication, which a compiler may fuse with what follows.
    row = Exponentials.of(logits, are_rounded=scaled_query.shape[-1] > 1)
    mixed = batched_product(row.values, repeat_heads(value, scaled_query.shape[2]).swapaxes(1, 2), logits.dtype)
    # A row's top key adds 1 to its total, so the floor of a half affects only empty rows.
    output = mixed / jnp.maximum(row.total, 0.5)[..., None]
    return output.swapaxes(1, 2), Measured.of(logits, row, detail)
