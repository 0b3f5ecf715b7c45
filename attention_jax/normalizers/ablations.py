"""Normalizers that each remove one property of softmax, to show what that property is for."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax.normalizers.rows import compiled, count_visible, masked_logits, visible_logits
from attention_jax.normalizers.smooth import softmax


@compiled
def hardmax(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Weight 1 on the largest visible logit, the first of equals. It passes no gradient to the scorer."""
    masked = masked_logits(logits, mask)
    if masked.shape[-1] == 0:
        return masked
    winner = jax.nn.one_hot(jnp.argmax(masked, axis=-1), masked.shape[-1], dtype=masked.dtype)
    return jnp.where(masked != -jnp.inf, winner, 0)


@compiled
def straight_through(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """The weights of `hardmax` with the gradient of `softmax` (Bengio et al. 2013)."""
    soft = softmax(logits, mask)
    return hardmax(logits, mask) + (soft - jax.lax.stop_gradient(soft))


@compiled
def uniform(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """1/n on each of the n visible keys, whatever their logits."""
    logits, visible = visible_logits(logits, mask)
    return visible / count_visible(visible, logits.dtype)


@compiled
def identity(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """No normalization: the visible logits are the weights, and may be negative. Its name in a config is "none"."""
    return visible_logits(logits, mask)[0]
