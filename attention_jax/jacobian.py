"""The Jacobian of a normalizer, ∂weights/∂logits, accurate in float32 deep into saturation.

Every built-in normalizer has J = diag(s) - c·ssᵀ. The textbook formulas subtract nearly equal numbers once one key
holds nearly all the weight, so here 1 - p_max is always the sum of the other weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax import normalizers
from attention_jax._core.conventions import Normalizer, check_mask, unwrap_partial, widen
from attention_jax._core.numerics import divide_or_zero, is_top, safe_norm, safe_sqrt
from attention_jax.normalizers import rows, smooth

__all__ = ["matrix", "norm", "softmax_jacobian", "softmax_jacobian_norm", "softmax_vjp", "vjp"]

# Compiled, so that `jax.debug_infs` does not see the -inf of hidden keys.
_visible_logits = jax.jit(rows.visible_logits)
_weights_and_sink = jax.jit(smooth.weights_and_sink)


def softmax_jacobian(weights: ArrayLike) -> Array:
    """diag(p) - ppᵀ for softmax weights p. [..., S] -> [..., S, S]."""
    return _Factors(widen(weights)).matrix()


def softmax_vjp(weights: ArrayLike, cotangent: ArrayLike) -> Array:
    """p ⊙ (g - p·g): the gradient at the logits, given the gradient g at the weights. [..., S], in O(S)."""
    return _Factors(widen(weights)).vjp(widen(cotangent))


def softmax_jacobian_norm(weights: ArrayLike) -> Array:
    """The Frobenius norm of diag(p) - ppᵀ. [..., S] -> [...], in O(S).

    It vanishes for a one-hot row, but is also only about 1/√S for a uniform one.
    """
    return _Factors(widen(weights)).norm()


def matrix(normalizer: Normalizer, logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """J[..., i, j] = ∂weights[i]/∂logits[j] for any normalizer. [..., S] -> [..., S, S].

    Built-in normalizers, also inside `functools.partial`, use their closed form. Others use autodiff.
    """
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.matrix()
    return jnp.moveaxis(_map_rows(lambda row: row, normalizer, logits, mask), 0, -2)


def vjp(normalizer: Normalizer, logits: ArrayLike, cotangent: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """Jᵀg: the gradient at the logits, given the gradient g at the weights. [..., S], in O(S)."""
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.vjp(widen(cotangent))
    weights, pull_back = jax.vjp(lambda z: normalizer(z, check_mask(mask, logits.shape)), logits)
    return pull_back(jnp.asarray(cotangent, weights.dtype))[0]


def norm(normalizer: Normalizer, logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """The Frobenius norm of J. [..., S] -> [...], in O(S) memory; O(S) time if built in, else O(S²)."""
    logits = widen(logits)
    if factors := _factorize(normalizer, logits, mask):
        return factors.norm()
    return safe_norm(jnp.moveaxis(_map_rows(safe_norm, normalizer, logits, mask), 0, -1))


def _sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


class _Factors(NamedTuple):
    """J = gain · (diag(s) - ssᵀ / (Σs + sink)), or gain · diag(s) if the keys do not compete."""

    slopes: Array
    sink: Array | float = 0.0
    gain: Array | float = 1.0
    competing: bool = True

    def matrix(self) -> Array:
        slopes = self.slopes
        eye = jnp.eye(slopes.shape[-1], dtype=bool).reshape((1,) * (slopes.ndim - 1) + slopes.shape[-1:] * 2)
        if not self.competing:
            return jnp.where(eye, (self.gain * slopes)[..., None], 0)
        top, shares = is_top(slopes), self._share(slopes)
        complements = jnp.where(top, self._share(_sum(jnp.where(top, 0, slopes)) + self.sink), 1 - shares)
        return (self.gain * slopes)[..., None] * jnp.where(eye, complements[..., None], -shares[..., None, :])

    def vjp(self, cotangent: Array) -> Array:
        if cotangent.shape != self.slopes.shape:
            raise ValueError(f"cotangent has shape {cotangent.shape} but needs the weights' {self.slopes.shape}")
        cotangent = jnp.where(self.slopes == 0, 0, cotangent)
        if not self.competing:
            return self.gain * self.slopes * cotangent
        # Measured from the top key's cotangent, the large terms are zero and so cannot cancel.
        anchor = _sum(jnp.where(is_top(self.slopes), cotangent, 0))
        relative = cotangent - anchor
        mean = self._share(_sum(self.slopes * relative) - self.sink * anchor)
        return self.gain * self.slopes * (relative - mean)

    def norm(self) -> Array:
        if not self.competing:
            return safe_norm(self.gain * self.slopes)
        others = jnp.where(is_top(self.slopes), 0, self.slopes)
        largest = jnp.max(self.slopes, axis=-1, keepdims=True, initial=0)
        rest = _sum(others) + self.sink
        total = largest + rest
        ratios = divide_or_zero(others, rest)
        shares = divide_or_zero(largest, total), divide_or_zero(rest, total)
        return (jnp.abs(self.gain) * total * norm_from_sums(*shares, _sum(ratios**2), _sum(ratios**3)))[..., 0]

    def _share(self, x: Array) -> Array:
        return divide_or_zero(x, _sum(self.slopes) + self.sink)


def norm_from_sums(top: Array, rest: Array, squares: Array, cubes: Array) -> Array:
    """|diag(p) - ppᵀ| from p_max, r = 1 - p_max, and the sums of (p/r)² and (p/r)³ over the other keys.

    The norm is proportional to r, which is factored out before squaring so that it cannot underflow.
    """
    return rest * safe_sqrt(top**2 * (1 + 2 * squares) + squares - 2 * rest * cubes + (rest * squares) ** 2)


def _factorize(normalizer: Callable[..., Array], logits: Array, mask: ArrayLike | None) -> _Factors | None:
    function, options = unwrap_partial(normalizer)
    finite, visible = _visible_logits(logits, check_mask(mask, logits.shape))
    match function:
        case normalizers.softmax | normalizers.straight_through:
            return _Factors(normalizers.softmax(logits, mask))
        case normalizers.softmax_with_sink:
            return _Factors(*_weights_and_sink(logits, visible, options.get("sink_logit", 0.0)))
        case normalizers.scalable_softmax:
            gain = smooth.length_gain(finite, visible, options.get("strength", 1.0))
            return _Factors(normalizer(logits, mask), gain=gain)
        case normalizers.sparsemax | normalizers.entmax15 | normalizers.entmax:
            alpha = options.get("alpha", 2.0 if function is normalizers.sparsemax else 1.5)
            weights = normalizer(logits, mask)
            powers = jnp.where(weights == 0, 1, weights) ** (2 - rows.per_row("alpha", alpha, logits))
            # Above α = 2 the lightest key's slope can overflow, though J is only as large as the next one.
            return _Factors(jnp.where(weights == 0, 0, jnp.minimum(powers, jnp.finfo(powers.dtype).max * 1e-6)))
        case normalizers.sigmoid:
            centered = finite - jnp.log(rows.count_visible(visible, logits.dtype))
            return _Factors(visible * jax.nn.sigmoid(centered) * jax.nn.sigmoid(-centered), competing=False)
        case normalizers.identity:
            return _Factors(visible.astype(logits.dtype), competing=False)
        case normalizers.hardmax | normalizers.uniform:
            return _Factors(jnp.zeros_like(logits), competing=False)
    return None


def _map_rows(
    summarize: Callable[[Array], Array], normalizer: Normalizer, logits: Array, mask: ArrayLike | None
) -> Array:
    # Queries are independent, so one cotangent gives the same row of every query's J.
    weights, pull_back = jax.vjp(lambda z: normalizer(z, check_mask(mask, logits.shape)), logits)
    keys = jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    indices = jnp.arange(logits.shape[-1])
    return jax.lax.map(lambda i: summarize(pull_back(jnp.zeros_like(weights) + (keys == i))[0]), indices)
