"""α-entmax for any α, which has no closed form.

Each row has one unknown, which a bisection finds without a gradient. Two Newton steps then leave its value unchanged
but make its first and second derivatives exact, so autodiff works in forward and reverse mode and to second order.

Throughout, `epsilon` is ε = α - 1, and `shifted` is the logits minus their row's largest.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax._core import meshes
from attention_jax._core.conventions import check_mask, is_concrete, widen
from attention_jax._core.normalizers.rows import count_visible, per_row, shifted_logits, sum_where
from attention_jax._core.numerics import divide_or_zero, is_top


def entmax(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None, *, alpha: Real[ArrayLike, "..."]
) -> Float[Array, "*rows S"]:
    """The family that is softmax at α = 1 and sparsemax at α = 2, and grows sparser with α.

        p = max(1 + (α - 1)(z - τ), 0)^(1 / (α - 1)),    with τ such that the row sums to one

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.
        alpha: α >= 1, which is differentiable. It is a scalar, or broadcasts to [*rows, 1], such as [N,1,1] for one
            per head. A smaller value raises, or gives NaN if it is traced.

    Returns:
        The weights. For α > 1 they can be exactly zero.

    References:
        Peters et al. 2019, https://arxiv.org/abs/1905.05702
        Correia et al. 2019, https://arxiv.org/abs/1909.00015

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import normalizers
        >>> alphas = jnp.array([[1.0], [1.5], [2.0]])
        >>> print(np.array(normalizers.entmax(jnp.array([[1.0, 0.5, -1.0]] * 3), alpha=alphas)).round(2))
        [[0.57 0.35 0.08]
         [0.67 0.33 0.  ]
         [0.75 0.25 0.  ]]
    """
    if is_concrete(alpha) and not np.all(np.asarray(alpha) >= 1):
        raise ValueError(f"alpha is {alpha} but must be at least 1")
    logits = widen(logits)
    may_exceed_two = not is_concrete(alpha) or bool(np.any(np.asarray(alpha) > 2))
    return _entmax(logits, check_mask(mask, logits.shape), per_row("alpha", alpha, logits) - 1, may_exceed_two)


@jax.jit(static_argnames="may_exceed_two")
def _entmax(logits: Array, mask: Array | None, epsilon: Array, may_exceed_two: bool) -> Array:
    """Solves for the threshold in rows with α <= 2, and for the smallest weight in rows with α > 2."""
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.where(visible, shifted, 0)
    weights = _solve_for_threshold(shifted, visible, jnp.where(epsilon > 1, 1, epsilon))
    if may_exceed_two:

        def replace_rows_above_two(up_to_two: Array) -> Array:
            above_two = _solve_for_smallest_weight(shifted, visible, jnp.where(epsilon > 1, epsilon, 2))
            return jnp.where((epsilon > 1) & ~jnp.isnan(up_to_two), above_two, up_to_two)

        weights = jax.lax.cond(jnp.any(epsilon > 1), replace_rows_above_two, lambda up_to_two: up_to_two, weights)
    return jnp.where(epsilon >= 0, divide_or_zero(weights, sum_where(weights, visible)), jnp.nan)


def _solve_for_threshold(shifted: Array, visible: Array, epsilon: Array) -> Array:
    """Returns the weights for α <= 2, with τ as the unknown.

    τ lies in [0, ln n]: at 0 the top key alone weighs 1, and at ln n no key weighs over 1/n.
    """

    def weights_and_slopes(threshold: Array) -> tuple[Array, Array]:
        weights, slopes = _generalized_exp(shifted - threshold, visible, epsilon)
        return weights, -slopes

    log_count = jnp.log(count_visible(visible, shifted.dtype))
    return _weights_summing_to_one(weights_and_slopes, over_one_at=meshes.zeros_like(log_count), under_one_at=log_count)


def _solve_for_smallest_weight(shifted: Array, visible: Array, epsilon: Array) -> Array:
    """Returns the weights for α > 2, with the smallest weight m in the support as the unknown.

    τ cannot be the unknown here, because a change far below its rounding error can move a weight from 0 to 0.1. A key
    whose logit is g above the lightest key's weighs (εg + m^ε)^(1/ε), which never changes faster than m.
    """
    stop_gradient = jax.lax.stop_gradient
    support = visible & (-shifted <= _support_depth(stop_gradient(shifted), visible, stop_gradient(epsilon)))
    is_lightest = is_top(jnp.where(support, -stop_gradient(shifted), -1))
    gaps = jnp.where(support & ~is_lightest, shifted - sum_where(shifted, is_lightest), 0)
    is_tied = gaps == 0

    def weights_and_slopes(smallest: Array) -> tuple[Array, Array]:
        power = smallest**epsilon
        above = jnp.where(is_tied, 1, epsilon * gaps + power) ** (1 / epsilon)
        # Keys that tie with the lightest use the same formula with m factored out, since m^ε may underflow.
        tied = smallest * (1 + epsilon * jnp.where(is_tied, gaps, 0) / jnp.maximum(power, 1e-18)) ** (1 / epsilon)
        weights = jnp.where(is_tied, tied, above)
        return jnp.where(support, weights, 0), jnp.where(support, (smallest / weights) ** (epsilon - 1), 0)

    one = jnp.ones_like(sum_where(gaps, support))
    return _weights_summing_to_one(weights_and_slopes, over_one_at=one, under_one_at=0 * one)


def _support_depth(shifted: Array, visible: Array, epsilon: Array) -> Array:
    """Finds how far below the top logit the support ends, to the last bit.

    Positive floats are ordered as their bit patterns are, so the search decides one bit at a time, from the highest.
    """
    bits = jnp.finfo(shifted.dtype).bits

    def from_bits(integer: Array) -> Array:
        return jax.lax.bitcast_convert_type(integer, shifted.dtype)

    def decide_bit(index: Array, found: Array) -> Array:
        trial = found + (1 << (bits - 3 - index)).astype(found.dtype)
        mass = sum_where(jnp.maximum(epsilon * (shifted + from_bits(trial)), 0) ** (1 / epsilon), visible)
        return jnp.where(mass < 1, trial, found)

    # The depth is under 1, so its two highest bits are zero.
    zero = meshes.zeros_like(sum_where(shifted * epsilon, visible), f"int{bits}")
    return from_bits(jax.lax.fori_loop(0, bits - 2, decide_bit, zero))


def _weights_summing_to_one(
    weights_and_slopes: Callable[[Array], tuple[Array, Array]], *, over_one_at: Array, under_one_at: Array
) -> Array:
    """Solves for the unknown at which each row sums to one, and returns the weights there.

    Args:
        weights_and_slopes: Takes the unknown [..., 1] to the weights and their derivatives with respect to it.
        over_one_at: A value of the unknown at which the row sums to at least one.
        under_one_at: A value at which it sums to at most one.
    """

    def total(x: Array) -> Array:
        return jnp.sum(x, axis=-1, keepdims=True)

    def bisect(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        over, under = bounds
        middle = (over + under) / 2
        is_over = jax.lax.stop_gradient(total(weights_and_slopes(middle)[0])) >= 1
        return jnp.where(is_over, middle, over), jnp.where(is_over, under, middle)

    # On a mesh, the loop's state must start with the type of its results. Adding this zero gives it that type.
    zero = meshes.zeros_like(total(weights_and_slopes(over_one_at)[0]))
    steps = jnp.finfo(zero.dtype).nmant + 6
    unknown, _ = jax.lax.fori_loop(0, steps, bisect, (over_one_at + zero, under_one_at + zero))
    for _ in range(2):
        weights, slopes = weights_and_slopes(unknown)
        newton_step = divide_or_zero(1 - total(weights), total(slopes))
        unknown += newton_step - jax.lax.stop_gradient(newton_step)
    return weights_and_slopes(unknown)[0]


def _generalized_exp(x: Array, visible: Array, epsilon: Array) -> tuple[Array, Array]:
    """Returns max(1 + εx, 0)^(1/ε) and its slope in x. It is smooth through ε = 0, where it is exp(x)."""
    support = visible & ~(epsilon * x <= -1)
    x = jnp.where(support, x, 0)
    product = epsilon * x
    # The result is exp(x · ln(1 + u) / u), for u = εx. Near u = 0, the quotient comes from its Taylor series.
    near_zero = jnp.abs(product) < 1e-2
    small = jnp.where(near_zero, product, 0)
    large = jnp.where(near_zero, 1, product)
    series = meshes.zeros_like(x)
    for order in range(8, 0, -1):
        series = 1 / order - small * series
    weights = jnp.where(support, jnp.exp(x * jnp.where(near_zero, series, jnp.log1p(large) / large)), 0)
    return weights, weights / (1 + product)
