"""Normalizers that give exact zeros, and have a closed form.

Each finds its threshold by a search that carries no gradient, then states the threshold again as a smooth function
of the logits. Autodiff therefore gives exact derivatives, in either mode and beyond the first.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax.normalizers.rows import compiled, count_visible, shifted_logits, sum_where

# Both closed forms give zero to anything over 1 below the row's top, so lower values can be raised to this.
_FLOOR = -2.0


@compiled
def sparsemax(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """max(z - τ, 0), with τ such that the row sums to one: the nearest distribution (Martins and Astudillo 2016)."""
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.maximum(shifted, _FLOOR)
    ordered, ranks = _descending(shifted)
    support = visible & _at_least_last(shifted, ordered, ranks * ordered > jnp.cumsum(ordered, axis=-1) - 1)
    threshold = (sum_where(shifted, support) - 1) / count_visible(support, shifted.dtype)
    return _positive_part(shifted - threshold, support)


@compiled
def entmax15(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """max(z/2 - τ, 0)², with τ such that the row sums to one (Peters et al. 2019)."""
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.maximum(shifted / 2, _FLOOR)
    ordered, ranks = _descending(shifted)
    # A key is in the support if the keys above it would sum to less than one with the threshold at that key.
    mass = jnp.cumsum(ordered**2, axis=-1) - 2 * ordered * jnp.cumsum(ordered, axis=-1) + ranks * ordered**2
    support = visible & _at_least_last(shifted, ordered, mass < 1)
    size = count_visible(support, shifted.dtype)
    mean = sum_where(shifted, support) / size
    threshold = mean - jnp.sqrt((1 - sum_where((shifted - mean) ** 2, support)) / size)
    return _positive_part(shifted - threshold, support) ** 2


def _positive_part(x: Array, support: Array) -> Array:
    # A NaN logit must show in the result, not pass for a key outside the support.
    return jnp.where((support & (x > 0)) | jnp.isnan(x), x, 0)


def _descending(x: Array) -> tuple[Array, Array]:
    ordered = -jnp.sort(-jax.lax.stop_gradient(x), axis=-1)
    return ordered, jnp.cumsum(jnp.ones_like(ordered), axis=-1)


def _at_least_last(x: Array, ordered: Array, kept: Array) -> Array:
    return ~(x < jnp.min(ordered, axis=-1, keepdims=True, where=kept, initial=0))
