"""α-entmax for any α, which has no closed form.

A search that carries no gradient finds the one unknown of each row. Two Newton steps that leave its value alone
then make its slope and its curvature exact, so autodiff works in either mode and beyond the first derivative.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from attention_jax._core.conventions import check_mask, is_concrete, widen
from attention_jax._core.numerics import divide_or_zero, is_top
from attention_jax.normalizers.rows import count_visible, per_row, shifted_logits, sum_where


def entmax(logits: ArrayLike, mask: ArrayLike | None = None, *, alpha: ArrayLike) -> Array:
    """max(1 + (α - 1)(z - τ), 0) ** (1 / (α - 1)), with τ such that the row sums to one (Peters et al. 2019).

    α >= 1 is a scalar or [N, 1, 1], and is differentiable (Correia et al. 2019). α = 1 is softmax, 2 is sparsemax.
    A smaller α raises, or gives NaN if it is traced.
    """
    if is_concrete(alpha) and not np.all(np.asarray(alpha) >= 1):
        raise ValueError(f"alpha is {alpha} but must be at least 1")
    logits = widen(logits)
    may_be_steep = not is_concrete(alpha) or bool(np.any(np.asarray(alpha) > 2))
    return _entmax(logits, check_mask(mask, logits.shape), per_row("alpha", alpha, logits) - 1, may_be_steep)


@jax.jit(static_argnames="may_be_steep")
def _entmax(logits: Array, mask: Array | None, excess: Array, may_be_steep: bool) -> Array:
    """`excess` is ε = α - 1."""
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.where(visible, shifted, 0)
    weights = _from_threshold(shifted, visible, jnp.where(excess > 1, 1, excess))
    if may_be_steep:

        def with_steep_rows(gentle: Array) -> Array:
            steep = _from_lightest_key(shifted, visible, jnp.where(excess > 1, excess, 2))
            return jnp.where((excess > 1) & ~jnp.isnan(gentle), steep, gentle)

        weights = jax.lax.cond(jnp.any(excess > 1), with_steep_rows, lambda gentle: gentle, weights)
    return jnp.where(excess >= 0, divide_or_zero(weights, sum_where(weights, visible)), jnp.nan)


def _from_threshold(shifted: Array, visible: Array, excess: Array) -> Array:
    """For α <= 2. τ lies in [0, ln n]: at 0 the top key alone weighs 1, and at ln n no key weighs over 1/n."""

    def weights_and_slopes(threshold: Array) -> tuple[Array, Array]:
        weights, slopes = _deformed_exp(shifted - threshold, visible, excess)
        return weights, -slopes

    lightest_at = jnp.log(count_visible(visible, shifted.dtype))
    return _summing_to_one(weights_and_slopes, heavy_at=jnp.zeros_like(lightest_at), light_at=lightest_at)


def _from_lightest_key(shifted: Array, visible: Array, excess: Array) -> Array:
    """For α > 2, where a change in τ far below its rounding error can move a weight from 0 to 0.1.

    The unknown is therefore the smallest weight m in the support. A key whose logit is g above that key's weighs
    (εg + m^ε) ** (1/ε), which never moves faster than m.
    """
    support = visible & (-shifted <= _reach(jax.lax.stop_gradient(shifted), visible, jax.lax.stop_gradient(excess)))
    lightest = is_top(jnp.where(support, -jax.lax.stop_gradient(shifted), -1))
    gaps = jnp.where(support & ~lightest, shifted - sum_where(shifted, lightest), 0)
    is_tied = gaps == 0

    def weights_and_slopes(least: Array) -> tuple[Array, Array]:
        power = least**excess
        above = jnp.where(is_tied, 1, excess * gaps + power) ** (1 / excess)
        # The same formula with m factored out, since m^ε may underflow.
        tied = least * (1 + excess * jnp.where(is_tied, gaps, 0) / jnp.maximum(power, 1e-18)) ** (1 / excess)
        weights = jnp.where(is_tied, tied, above)
        return jnp.where(support, weights, 0), jnp.where(support, (least / weights) ** (excess - 1), 0)

    one = jnp.ones_like(sum_where(gaps, support))
    return _summing_to_one(weights_and_slopes, heavy_at=one, light_at=0 * one)


def _reach(shifted: Array, visible: Array, excess: Array) -> Array:
    """How far below the top logit the support ends, to the last bit. Positive floats are ordered as their bits are."""
    bits = jnp.finfo(shifted.dtype).bits

    def as_float(integer: Array) -> Array:
        return jax.lax.bitcast_convert_type(integer, shifted.dtype)

    def set_bit(index: Array, found: Array) -> Array:
        trial = found + (1 << (bits - 3 - index)).astype(found.dtype)
        mass = sum_where(jnp.maximum(excess * (shifted + as_float(trial)), 0) ** (1 / excess), visible)
        return jnp.where(mass < 1, trial, found)

    # The reach is under 1, so its two highest bits are zero.
    zero = jnp.zeros_like(sum_where(shifted * excess, visible), f"int{bits}")
    return as_float(jax.lax.fori_loop(0, bits - 2, set_bit, zero))


def _summing_to_one(
    weights_and_slopes: Callable[[Array], tuple[Array, Array]], *, heavy_at: Array, light_at: Array
) -> Array:
    """The weights at the unknown that makes each row sum to one, which lies between `heavy_at` and `light_at`."""

    def total(x: Array) -> Array:
        return jnp.sum(x, axis=-1, keepdims=True)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        heavy, light = bounds
        middle = (heavy + light) / 2
        too_heavy = jax.lax.stop_gradient(total(weights_and_slopes(middle)[0])) >= 1
        return jnp.where(too_heavy, middle, heavy), jnp.where(too_heavy, light, middle)

    # On a mesh, the loop's state must start with the type of its results.
    zero = jnp.zeros_like(total(weights_and_slopes(heavy_at)[0]))
    unknown, _ = jax.lax.fori_loop(0, jnp.finfo(zero.dtype).nmant + 6, halve, (heavy_at + zero, light_at + zero))
    for _ in range(2):
        weights, slopes = weights_and_slopes(unknown)
        step = divide_or_zero(1 - total(weights), total(slopes))
        unknown += step - jax.lax.stop_gradient(step)
    return weights_and_slopes(unknown)[0]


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
