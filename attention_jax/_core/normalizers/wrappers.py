"""Functions that turn one normalizer into another."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, PRNGKeyArray, Real

from attention_jax import masks
from attention_jax._core.conventions import Normalizer
from attention_jax._core.normalizers.rows import per_row


def with_dropout(normalizer: Normalizer, *, rate: float, rng: PRNGKeyArray | None) -> Normalizer:
    """Adds dropout to a normalizer: each weight is either zeroed or divided by 1 - rate, independently.

    Args:
        normalizer: The normalizer whose weights are dropped.
        rate: The probability of dropping a weight, at least 0 and below 1.
        rng: The random key. With None, as at evaluation, nothing is dropped.

    Returns:
        The normalizer with dropout. It uses the same key in every call.

    References:
        Srivastava et al. 2014, https://jmlr.org/papers/v15/srivastava14a.html
    """
    if not 0 <= rate < 1:
        raise ValueError(f"rate is {rate} but must be at least 0 and below 1")
    if rng is None or rate == 0:
        return normalizer

    def dropped(logits: Array, mask: Array | None = None) -> Array:
        weights = normalizer(logits, mask)
        is_kept = jax.random.bernoulli(rng, 1 - rate, weights.shape)
        return jnp.where(is_kept, weights / (1 - rate), 0)

    return dropped


def local(normalizer: Normalizer, *, centers: Real[ArrayLike, "..."], half_width: float) -> Normalizer:
    """Luong's local attention: normalizes over the keys j within D of a center p, then favors those near it.

        weights = normalizer(logits in the window) · exp(-(j - p)² / 2σ²),    with σ = D/2

    Args:
        normalizer: The normalizer to apply inside the window.
        centers: p, for each row. It broadcasts to [*B,N,T], and gets a gradient through the Gaussian.
        half_width: D, which must be positive.

    Returns:
        The windowed normalizer. Its weights are not normalized again after the Gaussian.

    References:
        Luong et al. 2015, https://arxiv.org/abs/1508.04025
    """
    if not half_width > 0:
        raise ValueError(f"half_width is {half_width} but must be positive")

    def windowed(logits: Array, mask: Array | None = None) -> Array:
        logits = jnp.asarray(logits)
        center = per_row("centers", jnp.asarray(centers)[..., None], logits.astype(float))
        window = masks.local(center[..., 0], logits.shape[-1], half_width=half_width)
        weights = normalizer(logits, masks.combine(mask, window))
        key_positions = jax.lax.broadcasted_iota(weights.dtype, weights.shape, weights.ndim - 1)
        return weights * local_gaussian(key_positions - center.astype(weights.dtype), half_width)

    return windowed


def local_gaussian(distance: Array, half_width: float) -> Array:
    """Returns exp(-distance² / 2σ²), with σ = half_width / 2."""
    return jnp.exp(-2 * (distance / half_width) ** 2)
