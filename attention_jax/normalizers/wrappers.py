"""Functions that turn one normalizer into another."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax import masks
from attention_jax._core.conventions import Normalizer
from attention_jax.normalizers.rows import per_row


def with_dropout(normalizer: Normalizer, *, rate: float, rng: Array | None) -> Normalizer:
    """Zeroes each weight independently with probability `rate`, and divides the rest by 1 - rate.

    With `rng=None`, as at evaluation, nothing is dropped (Srivastava et al. 2014).
    """
    if not 0 <= rate < 1:
        raise ValueError(f"rate is {rate} but must be at least 0 and below 1")
    if rng is None or rate == 0:
        return normalizer

    def dropped(logits: Array, mask: Array | None = None) -> Array:
        weights = normalizer(logits, mask)
        return jnp.where(jax.random.bernoulli(rng, 1 - rate, weights.shape), weights / (1 - rate), 0)

    return dropped


def local(normalizer: Normalizer, *, centers: ArrayLike, half_width: float) -> Normalizer:
    """Luong's local attention (Luong et al. 2015): normalize over the keys j within D = `half_width` of a center p,
    then multiply by exp(-(j - p)² / 2σ²), σ = D/2. `centers` is [*B, N, T], with size-1 axes allowed.
    """
    if not half_width > 0:
        raise ValueError(f"half_width is {half_width} but must be positive")

    def windowed(logits: Array, mask: Array | None = None) -> Array:
        logits = jnp.asarray(logits)
        center = per_row("centers", jnp.asarray(centers)[..., None], logits.astype(float))
        window = masks.local(center[..., 0], logits.shape[-1], half_width=half_width)
        weights = normalizer(logits, masks.combine(mask, window))
        keys = jax.lax.broadcasted_iota(weights.dtype, weights.shape, weights.ndim - 1)
        return weights * local_gaussian(keys - center.astype(weights.dtype), half_width)

    return windowed


def local_gaussian(distance: Array, half_width: float) -> Array:
    return jnp.exp(-2 * (distance / half_width) ** 2)
