"""The Jacobian of a normalizer, J = ∂weights/∂logits, accurate in float32 deep into saturation.

Every built-in normalizer has J = diag(s) - c·ssᵀ. The textbook formulas subtract nearly equal numbers once one key
holds nearly all the weight, so here 1 - p_max is always computed as the sum of the other weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax import normalizers
from attention_jax._core.conventions import Normalizer, check_mask, unwrap_partial, widen
from attention_jax._core.normalizers import rows, smooth
from attention_jax._core.numerics import divide_or_zero, is_top, safe_norm, safe_sqrt

__all__ = ["matrix", "norm", "softmax_jacobian", "softmax_jacobian_norm", "softmax_vjp", "vjp"]

# These are compiled so that `jax.debug_infs` does not see the -inf of hidden keys.
_visible_logits = jax.jit(rows.visible_logits)
_weights_and_sink = jax.jit(smooth.weights_and_sink)


def softmax_jacobian(weights: Real[ArrayLike, "*rows S"]) -> Float[Array, "*rows S S"]:
    """The Jacobian of softmax, from its weights.

        J = diag(p) - ppᵀ

    Args:
        weights: The result p of a softmax.

    Returns:
        J for each row.

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import jacobian
        >>> print(np.array(jacobian.softmax_jacobian(jnp.array([0.8, 0.2]))).round(2))
        [[ 0.16 -0.16]
         [-0.16  0.16]]
    """
    return _Factors(widen(weights)).matrix()


def softmax_vjp(weights: Real[ArrayLike, "*rows S"], cotangent: Real[ArrayLike, "*rows S"]) -> Float[Array, "*rows S"]:
    """Carries a gradient back through softmax, in O(S) for each row.

        Jᵀg = p ⊙ (g - p·g)

    Args:
        weights: The result p of a softmax.
        cotangent: The gradient g at the weights.

    Returns:
        The gradient at the logits.
    """
    return _Factors(widen(weights)).vjp(widen(cotangent))


def softmax_jacobian_norm(weights: Real[ArrayLike, "*rows S"]) -> Float[Array, "*rows"]:
    """The Frobenius norm of softmax's Jacobian, in O(S) for each row.

        ‖diag(p) - ppᵀ‖

    It is 0 for a one-hot row, but also only about 1/√S for a uniform one.

    Args:
        weights: The result p of a softmax.

    Returns:
        The norm for each row.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import jacobian, normalizers
        >>> saturated = normalizers.softmax(jnp.array([20.0, 0.0, -1.0]))
        >>> print(f"{jacobian.softmax_jacobian_norm(saturated):.1e}")
        4.7e-09
    """
    return _Factors(widen(weights)).norm()


def matrix(
    normalizer: Normalizer, logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S S"]:
    """The Jacobian of any normalizer.

        J[..., i, j] = ∂weights[..., i] / ∂logits[..., j]

    Args:
        normalizer: A built-in one, also inside `functools.partial`, uses its closed form. Any other uses autodiff.
        logits: The point at which to differentiate.
        mask: True = attend. It has the logits' rank (size-1 axes allowed), or is [1,T,S].

    Returns:
        J for each row.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import jacobian, normalizers
        >>> print(jacobian.matrix(normalizers.sparsemax, jnp.array([1.0, 0.5])))
        [[ 0.5 -0.5]
         [-0.5  0.5]]
    """
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.matrix()
    return jnp.moveaxis(_map_jacobian_rows(lambda row: row, normalizer, logits, mask), 0, -2)


def vjp(
    normalizer: Normalizer,
    logits: Real[ArrayLike, "*rows S"],
    cotangent: Real[ArrayLike, "*rows S"],
    mask: Bool[ArrayLike, "... #S"] | None = None,
) -> Float[Array, "*rows S"]:
    """Carries a gradient back through any normalizer, without forming its Jacobian.

    Args:
        normalizer: As in `matrix`.
        logits: The point at which to differentiate.
        cotangent: The gradient g at the weights.
        mask: As in `matrix`.

    Returns:
        Jᵀg, the gradient at the logits.
    """
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.vjp(widen(cotangent))
    weights, pull_back = jax.vjp(lambda z: normalizer(z, check_mask(mask, logits.shape)), logits)
    return pull_back(jnp.asarray(cotangent, weights.dtype))[0]


def norm(
    normalizer: Normalizer, logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows"]:
    """The Frobenius norm of any normalizer's Jacobian, in O(S) memory for each row.

    Args:
        normalizer: A built-in one takes O(S) time for each row, and any other O(S²).
        logits: The point at which to differentiate.
        mask: As in `matrix`.

    Returns:
        The norm for each row.
    """
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.norm()
    return safe_norm(jnp.moveaxis(_map_jacobian_rows(safe_norm, normalizer, logits, mask), 0, -1))


def _row_sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


class _Factors(NamedTuple):
    """A Jacobian in closed form, from its slopes s [..., S]. For softmax, the slopes are the weights.

    J = gain · (diag(s) - ssᵀ / (Σs + sink)), or gain · diag(s) if the keys do not compete for weight.
    """

    slopes: Array
    sink: Array | float = 0.0
    gain: Array | float = 1.0
    keys_compete: bool = True

    def matrix(self) -> Array:
        slopes = self.slopes
        eye = jnp.eye(slopes.shape[-1], dtype=bool).reshape((1,) * (slopes.ndim - 1) + slopes.shape[-1:] * 2)
        if not self.keys_compete:
            return jnp.where(eye, (self.gain * slopes)[..., None], 0)
        at_top = is_top(slopes)
        shares = self._share(slopes)
        complements = jnp.where(at_top, self._share(_row_sum(jnp.where(at_top, 0, slopes)) + self.sink), 1 - shares)
        return (self.gain * slopes)[..., None] * jnp.where(eye, complements[..., None], -shares[..., None, :])

    def vjp(self, cotangent: Array) -> Array:
        if cotangent.shape != self.slopes.shape:
            raise ValueError(f"cotangent has shape {cotangent.shape} but needs the weights' {self.slopes.shape}")
        cotangent = jnp.where(self.slopes == 0, 0, cotangent)
        if not self.keys_compete:
            return self.gain * self.slopes * cotangent
        # Subtracting the top key's cotangent makes the large terms exactly zero, so that they cannot cancel.
        top_cotangent = _row_sum(jnp.where(is_top(self.slopes), cotangent, 0))
        relative = cotangent - top_cotangent
        mean = self._share(_row_sum(self.slopes * relative) - self.sink * top_cotangent)
        return self.gain * self.slopes * (relative - mean)

    def norm(self) -> Array:
        if not self.keys_compete:
            return safe_norm(self.gain * self.slopes)
        others = jnp.where(is_top(self.slopes), 0, self.slopes)
        largest = jnp.max(self.slopes, axis=-1, keepdims=True, initial=0)
        rest = _row_sum(others) + self.sink
        total = largest + rest
        ratios = divide_or_zero(others, rest)
        top_share = divide_or_zero(largest, total)
        rest_share = divide_or_zero(rest, total)
        scale = jnp.abs(self.gain) * total
        return (scale * norm_from_sums(top_share, rest_share, _row_sum(ratios**2), _row_sum(ratios**3)))[..., 0]

    def _share(self, x: Array) -> Array:
        """Returns x / (Σs + sink)."""
        return divide_or_zero(x, _row_sum(self.slopes) + self.sink)


def norm_from_sums(top: Array, rest: Array, squares: Array, cubes: Array) -> Array:
    """Returns ‖diag(p) - ppᵀ‖ from p_max, r = 1 - p_max, and the sums of (p/r)² and (p/r)³ over the other keys.

    The norm is proportional to r, which is factored out before squaring so that it cannot underflow.
    """
    return rest * safe_sqrt(top**2 * (1 + 2 * squares) + squares - 2 * rest * cubes + (rest * squares) ** 2)


def _factorize(normalizer: Callable[..., Array], logits: Array, mask: ArrayLike | None) -> _Factors | None:
    """Returns the closed form of a built-in normalizer's Jacobian, and None for any other normalizer."""
    function, options = unwrap_partial(normalizer)
    zero_filled, visible = _visible_logits(logits, check_mask(mask, logits.shape))
    match function:
        case normalizers.softmax | normalizers.straight_through:
            return _Factors(normalizers.softmax(logits, mask))
        case normalizers.softmax_with_sink:
            return _Factors(*_weights_and_sink(logits, visible, options.get("sink_logit", 0.0)))
        case normalizers.scalable_softmax:
            gain = smooth.length_gain(zero_filled, visible, options.get("strength", 1.0))
            return _Factors(normalizer(logits, mask), gain=gain)
        case normalizers.sparsemax | normalizers.entmax15 | normalizers.entmax:
            alpha = options.get("alpha", 2.0 if function is normalizers.sparsemax else 1.5)
            weights = normalizer(logits, mask)
            powers = jnp.where(weights == 0, 1, weights) ** (2 - rows.per_row("alpha", alpha, logits))
            # Above α = 2 the lightest key's slope can overflow, though J is only as large as the next slope.
            return _Factors(jnp.where(weights == 0, 0, jnp.minimum(powers, jnp.finfo(powers.dtype).max * 1e-6)))
        case normalizers.sigmoid:
            centered = zero_filled - jnp.log(rows.count_visible(visible, logits.dtype))
            return _Factors(visible * jax.nn.sigmoid(centered) * jax.nn.sigmoid(-centered), keys_compete=False)
        case normalizers.identity:
            return _Factors(visible.astype(logits.dtype), keys_compete=False)
        case normalizers.hardmax | normalizers.uniform:
            return _Factors(jnp.zeros_like(logits), keys_compete=False)
    return None


def _map_jacobian_rows(
    summarize: Callable[[Array], Array], normalizer: Normalizer, logits: Array, mask: ArrayLike | None
) -> Array:
    """Finds each row of J by autodiff, one at a time, and stacks `summarize` of it on a new first axis."""
    # Queries are independent, so one cotangent gives the same row of every query's J.
    weights, pull_back = jax.vjp(lambda z: normalizer(z, check_mask(mask, logits.shape)), logits)
    key_index = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)

    def summarize_row(index: Array) -> Array:
        one_hot = jnp.zeros_like(weights) + (key_index == index)
        return summarize(pull_back(one_hot)[0])

    return jax.lax.map(summarize_row, jnp.arange(logits.shape[-1]))
