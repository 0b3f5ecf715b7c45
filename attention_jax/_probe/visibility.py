"""Which positions a mask hides, in attention with as many queries as keys.

Each result is boolean, [..., T, 2]: whether a position may see itself, and whether any query may see it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import conventions, modifications
from attention_jax._core.call import AttentionCall
from attention_jax._core.mask import Mask
from attention_jax._core.modifications import Indices

# A bias at most this hides its key. It is above -1e4, which bfloat16 rounds to -9984.
HIDING_BIAS = -9e3


def of_mask(mask: Array) -> Array:
    """Takes a mask [..., #T, #S]."""
    if mask.shape[-2] == 1 or mask.shape[-1] == 1:
        by_position = jnp.any(mask, axis=-2 if mask.shape[-2] == 1 else -1)
        return jnp.stack([by_position, by_position], axis=-1)
    query, key = (jax.lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - x) for x in (2, 1))
    return jnp.stack([jnp.any(mask & (query == key), axis=-2), jnp.any(mask, axis=-2)], axis=-1)


def of_call(call: AttentionCall) -> Array | None:
    """Returns [*#B,#N,#T,2] in linear memory, or None if the call says nothing of that kind.

    A causal limit or a window hides no position from itself, so those do not count.
    """
    shape = call.logits_shape
    if shape[-2] != shape[-1]:
        return None
    mask = call.mask
    arrays = [mask.array, None if call.bias is None else call.bias > HIDING_BIAS]
    if mask.key_segments is not None:
        arrays.append(jnp.expand_dims(mask.query_segments == mask.key_segments, (-3, -2)))
    arrays.append(Mask(key_lengths=mask.key_lengths).to_array(call.query, call.key, call.indices))
    parts = [of_mask(array) for array in arrays if array is not None]
    if mask.function is not None:
        parts.append(_of_mask_mod(mask.function, call.query, call.key))
    return functools.reduce(jnp.logical_and, parts) if parts else None


def _of_mask_mod(mask_mod: Any, query: Array, key: Array) -> Array:
    """The queries beside a position stand for all the others."""
    *leading, _, length = conventions.logits_shape(query, key)

    def near_diagonal(batch: Array, head: Array, place: Array, key_index: Array) -> Array:
        return mask_mod(batch, head, jnp.clip(key_index + place - 1, 0, length - 1), key_index)

    mod = modifications.check_mask_mod(near_diagonal, query, key)
    assert mod is not None
    near = modifications.make_mask_for(query, mod, Indices.of((*leading, 3, length)))
    return jnp.stack([near[..., 1, :], jnp.any(near, axis=-2)], axis=-1)
