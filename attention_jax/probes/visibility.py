"""Which positions a mask hides, in attention with as many queries as keys.

Each result is boolean, [..., T, 2]: whether a position may see itself, and whether any query may see it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import conventions, modifications
from attention_jax._core.modifications import Indices
from attention_jax.fused.problem import Problem
from attention_jax.nn.request import Request

# A bias at most this hides its key. It is above -1e4, which bfloat16 rounds to -9984.
HIDING_BIAS = -9e3


def of_mask(mask: Array) -> Array:
    """Takes a mask [..., #T, #S]."""
    if mask.shape[-2] == 1 or mask.shape[-1] == 1:
        by_position = jnp.any(mask, axis=-2 if mask.shape[-2] == 1 else -1)
        return jnp.stack([by_position, by_position], axis=-1)
    query, key = (jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - x) for x in (2, 1))
    return jnp.stack([jnp.any(mask & (query == key), axis=-2), jnp.any(mask, axis=-2)], axis=-1)


def of_call(query: Array, key: Array, call: Request | Problem) -> Array | None:
    """Returns [*#B,#N,#T,2] in linear memory, or None if the call says nothing of that kind.

    A causal limit or a window hides no position from itself, so those do not count.
    """
    shape = conventions.logits_shape(query, key)
    if shape[-2] != shape[-1]:
        return None
    masks = [conventions.check_mask(call.mask, shape)]
    if (bias := conventions.check_bias(call.bias, shape)) is not None:
        masks.append(bias > HIDING_BIAS)
    if call.key_segments is not None:
        masks.append(jnp.expand_dims(call.query_segments == call.key_segments, (-3, -2)))
    if isinstance(call, Problem) and call.key_lengths is not None:
        positions = jnp.expand_dims(jnp.arange(shape[-1]), range(len(shape) - 1))
        masks.append(positions < call.key_lengths[..., None, None, None])
    parts = [of_mask(mask) for mask in masks if mask is not None]
    if call.mask_mod is not None:
        parts.append(_of_mask_mod(call.mask_mod, query, key))
    return functools.reduce(jnp.logical_and, parts) if parts else None


def _of_mask_mod(mask_mod: Any, query: Array, key: Array) -> Array:
    """The queries beside a position stand for all the others."""
    *leading, _, length = conventions.logits_shape(query, key)

    def near_diagonal(batch: Array, head: Array, place: Array, key_index: Array) -> Array:
        return mask_mod(batch, head, jnp.clip(key_index + place - 1, 0, length - 1), key_index)

    mod = modifications.check_mask_mod(near_diagonal, query, key)
    assert mod is not None
    near = modifications.make_whole_mask(mod, Indices.of((*leading, 3, length)), query)
    return jnp.stack([near[..., 1, :], jnp.any(near, axis=-2)], axis=-1)
