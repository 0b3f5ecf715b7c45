"""Normalizers that each remove one property of softmax, to show what that property is for."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax._core.normalizers.rows import compiled, count_visible, masked_logits, visible_logits
from attention_jax._core.normalizers.smooth import softmax


@compiled
def hardmax(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """Puts all the weight on the largest visible logit, or on the first of them in a tie.

    Args:
        logits: The scores. They get no gradient.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        One-hot weights.
    """
    masked = masked_logits(logits, mask)
    if masked.shape[-1] == 0:
        return masked
    one_hot = jax.nn.one_hot(jnp.argmax(masked, axis=-1), masked.shape[-1], dtype=masked.dtype)
    return jnp.where(masked != -jnp.inf, one_hot, 0)


@compiled
def straight_through(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """Gives the weights of `hardmax` with the gradient of `softmax`.

    Args:
        logits: The scores.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        One-hot weights.

    References:
        Bengio et al. 2013, https://arxiv.org/abs/1308.3432
    """
    soft = softmax(logits, mask)
    return hardmax(logits, mask) + (soft - jax.lax.stop_gradient(soft))


@compiled
def uniform(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """Weighs all visible keys equally.

        p = 1/n,    for n visible keys

    Args:
        logits: The scores. They matter only where they are -inf, which hides a key.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        The weights.
    """
    logits, visible = visible_logits(logits, mask)
    return visible / count_visible(visible, logits.dtype)


@compiled
def identity(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """Uses the logits as the weights, with no normalization. Its name in a config is "none".

    Args:
        logits: The scores.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        The logits, with 0 at hidden keys. They may be negative.
    """
    return visible_logits(logits, mask)[0]
