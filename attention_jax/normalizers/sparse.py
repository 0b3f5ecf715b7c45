"""Normalizers that give exact zeros.

Each finds its threshold by a search that carries no gradient, then states the threshold again as a smooth function
of the logits. Autodiff therefore gives exact derivatives, in either mode and beyond the first.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from attention_jax.conventions import is_concrete
from attention_jax.normalizers.rows import count_visible, masked_logits, per_row, row_shift
from attention_jax.numerics import divide_or_zero, minus_top

# Both closed forms give zero to anything over 1 below the row's top, so lower values can be raised to this.
_FLOOR = -2.0


def sparsemax(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """max(z - τ, 0), with τ such that the row sums to one: the nearest distribution (Martins and Astudillo 2016)."""
    shifted, visible = _shift(logits, mask)
    shifted = jnp.maximum(shifted, _FLOOR)
    ordered, ranks = _descending(shifted)
    support = visible & _at_least_last(shifted, ordered, ranks * ordered > jnp.cumsum(ordered, axis=-1) - 1)
    threshold = (_sum(shifted, support) - 1) / count_visible(support, shifted.dtype)
    return _positive_part(shifted - threshold, support)


def entmax15(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """max(z/2 - τ, 0)², with τ such that the row sums to one (Peters et al. 2019)."""
    shifted, visible = _shift(logits, mask)
    shifted = jnp.maximum(shifted / 2, _FLOOR)
    ordered, ranks = _descending(shifted)
    # A key is in the support if the keys above it would sum to less than one with the threshold at that key.
    mass = jnp.cumsum(ordered**2, axis=-1) - 2 * ordered * jnp.cumsum(ordered, axis=-1) + ranks * ordered**2
    support = visible & _at_least_last(shifted, ordered, mass < 1)
    size = count_visible(support, shifted.dtype)
    mean = _sum(shifted, support) / size
    threshold = mean - jnp.sqrt((1 - _sum((shifted - mean) ** 2, support)) / size)
    return _positive_part(shifted - threshold, support) ** 2


def entmax(logits: ArrayLike, mask: ArrayLike | None = None, *, alpha: ArrayLike) -> Array:
    """max(1 + (α - 1)(z - τ), 0) ** (1 / (α - 1)), with τ such that the row sums to one (Peters et al. 2019).

    α >= 1 is a scalar or [N, 1, 1], and is differentiable (Correia et al. 2019). α = 1 is softmax, 2 is sparsemax.
    """
    if is_concrete(alpha) and not np.all(np.asarray(alpha) >= 1):
        raise ValueError(f"alpha is {alpha} but must be at least 1")
    shifted, visible = _shift(logits, mask)
    shifted = jnp.where(visible, shifted, 0)
    excess = per_row("alpha", alpha, shifted) - 1
    threshold = _bisect(jax.lax.stop_gradient(shifted), visible, jax.lax.stop_gradient(excess))
    # Newton steps that leave the value alone: the first makes the slope exact, the second the curvature.
    for _ in range(2):
        weights, slopes = _deformed_exp(shifted - threshold, visible, excess)
        step = divide_or_zero(_sum(weights, visible) - 1, _sum(slopes, visible))
        threshold += step - jax.lax.stop_gradient(step)
    weights, _ = _deformed_exp(shifted - threshold, visible, excess)
    return divide_or_zero(weights, _sum(weights, visible))


def _shift(logits: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    masked = masked_logits(logits, mask)
    return minus_top(masked, row_shift(masked)), masked != -jnp.inf


def _sum(x: Array, where: Array) -> Array:
    return jnp.sum(jnp.where(where, x, 0), axis=-1, keepdims=True)


def _positive_part(x: Array, support: Array) -> Array:
    # A NaN logit must show in the result, not pass for a key outside the support.
    return jnp.where((support & (x > 0)) | jnp.isnan(x), x, 0)


def _descending(x: Array) -> tuple[Array, Array]:
    ordered = -jnp.sort(-jax.lax.stop_gradient(x), axis=-1)
    return ordered, jnp.cumsum(jnp.ones_like(ordered), axis=-1)


def _at_least_last(x: Array, ordered: Array, kept: Array) -> Array:
    return ~(x < jnp.min(ordered, axis=-1, keepdims=True, where=kept, initial=0))


def _bisect(shifted: Array, visible: Array, excess: Array) -> Array:
    """τ lies in [0, ln n]: at 0 the top key alone weighs 1, and at ln n no key weighs over 1/n."""

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        too_heavy = _sum(_deformed_exp(shifted - middle, visible, excess)[0], visible) >= 1
        return jnp.where(too_heavy, middle, low), jnp.where(too_heavy, high, middle)

    high = jnp.log(count_visible(visible, shifted.dtype))
    return jax.lax.fori_loop(0, jnp.finfo(shifted.dtype).nmant + 6, halve, (jnp.zeros_like(high), high))[0]


def _deformed_exp(x: Array, visible: Array, excess: Array) -> tuple[Array, Array]:
    """(1 + εx) ** (1/ε) and its slope in x, smooth through ε = 0, where it is exp(x)."""
    support = visible & ~(excess * x <= -1)
    x = jnp.where(support, x, 0)
    product = excess * x
    near_zero = jnp.abs(product) < 1e-2
    small, large = jnp.where(near_zero, product, 0), jnp.where(near_zero, 1, product)
    series = jnp.zeros_like(x)
    for order in range(8, 0, -1):
        series = 1 / order - small * series
    weights = jnp.where(support, jnp.exp(x * jnp.where(near_zero, series, jnp.log1p(large) / large)), 0)
    return weights, weights / (1 + product)
