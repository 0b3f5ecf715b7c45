"""Statistics of a softmax row from a few sums, which can be gathered block by block.

A method `of` measures one block of keys, and `merge` joins the measurements of two blocks of the same rows.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from attention_jax._core.numerics import Exponentials, divide_or_zero, exp_difference, finite_top, safe_sqrt
from attention_jax._core.reductions import row_sum
from attention_jax.jacobian import norm_from_sums

# Tiny numbers are multiplied by these before they are squared, so that the squares do not underflow.
_MAGNIFIER = 2.0**50
_GRADIENT_MAGNIFIER = 2.0**40


class RowStats(NamedTuple):
    """Statistics of each row of softmax attention.

    In an empty row, `max_logit` and `logsumexp` are -inf and the others are 0. All are NaN in a row with NaN or +inf
    in a visible logit.

    Attributes:
        entropy: -Σ p ln p in nats, for the keys' weights renormalized to sum to one.
        max_weight: The largest weight of a key.
        max_logit: The largest visible logit.
        logsumexp: ln Σ exp(z) over the visible logits, and a sink's logit if there is one.
        jacobian_norm: The Frobenius norm of diag(p) - ppᵀ.
    """

    entropy: Float[Array, "*B N T"]
    max_weight: Float[Array, "*B N T"]
    max_logit: Float[Array, "*B N T"]
    logsumexp: Float[Array, "*B N T"]
    jacobian_norm: Float[Array, "*B N T"]


class Moments(NamedTuple):
    """For each row: the number of visible keys, the mean of their logits, and the sum of squares about that mean.

    It also has the index and the logit of the row's first visible key, which mean nothing in an empty row.
    """

    count: Array  # type: ignore[assignment]
    mean: Array
    squares: Array
    first_index: Array
    first_logit: Array

    @classmethod
    def of(cls, logits: Array, start: Array | int = 0) -> "Moments":
        """Measures logits [..., S] that have -inf at hidden keys. `start` is the index of the block's first key."""
        visible = logits != -jnp.inf
        count = row_sum(visible.astype(logits.dtype))
        mean = divide_or_zero(row_sum(jnp.where(visible, logits, 0)), count)
        squares = row_sum(jnp.where(visible, logits - mean[..., None], 0) ** 2)
        first_index, first_logit = at_first_visible(logits, visible)
        return cls(count, mean, squares, first_index + start, first_logit)

    def merge(self, other: "Moments") -> "Moments":
        other_share = divide_or_zero(other.count, self.count + other.count)
        mean_gap = other.mean - self.mean
        squares = self.squares + other.squares + mean_gap**2 * self.count * other_share
        # Blocks are not visited in the order of their keys.
        other_is_first = (self.count == 0) | ((other.count > 0) & (other.first_index < self.first_index))
        return Moments(
            count=self.count + other.count,
            mean=self.mean + mean_gap * other_share,
            squares=squares,
            first_index=jnp.where(other_is_first, other.first_index, self.first_index),
            first_logit=jnp.where(other_is_first, other.first_logit, self.first_logit),
        )


def at_first_visible(x: Array, visible: Array) -> tuple[Array, Array]:
    """Returns the index of each row's first visible key, and the entry of x [..., S] there, or 0 in an empty row."""
    num_keys = x.shape[-1]
    key_index = jax.lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1)
    first = jnp.min(jnp.where(visible, key_index, num_keys), axis=-1, initial=num_keys)
    return first, row_sum(jnp.where(key_index == first[..., None], x, 0))


class RowSums(NamedTuple):
    """For each row: its top logit, and sums of e = exp(z - top) over all keys but the top one.

    The top key stays out of the sums, where the other keys would be lost in its rounding error. The squares and cubes
    are relative to `rest`, so that they cannot underflow however saturated the row is. A `rest` of NaN marks a row
    that is not finite.
    """

    top: Array
    rest: Array  # Σ e
    squares: Array  # Σ (e / rest)²
    cubes: Array  # Σ (e / rest)³
    entropy_sum: Array  # Σ -e ln e

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: jnp.dtype) -> "RowSums":
        """Returns the sums of rows that have no keys yet."""
        return cls(jnp.full(shape, -jnp.inf, dtype), *[jnp.zeros(shape, dtype)] * 4)

    @classmethod
    def of(cls, logits: Array, row: Exponentials) -> "RowSums":
        """Measures logits [..., S] that have -inf at hidden keys, given their exponentials."""
        # The top key cannot be found by e == 1, because a compiler may round z - top differently here than in the
        # maximum. Where the rest is small, the top key is the only one with e >= 0.5, and is left out. Where the rest
        # is large, the top key is summed with it and then subtracted.
        includes_top = row.total > 1.25
        # With the magnifier, a square underflows only where e itself is under 1e-34.
        terms = jnp.where(row.values < jnp.where(includes_top, 2, 0.5)[..., None], row.values * _MAGNIFIER, 0)
        magnified_rest = row_sum(terms) - includes_top * _MAGNIFIER
        inverse = jnp.where(magnified_rest > 1e-18, 1 / jnp.maximum(magnified_rest, 1e-18), 0)
        # These are Σ e² / rest² and Σ e³ / rest². The cubes get their third division below.
        squares, cubes = (
            (row_sum(factor * terms) - includes_top * _MAGNIFIER**2) * inverse * inverse
            for factor in (terms, terms * row.values)
        )
        top = finite_top(row.top)[..., None]
        entropy_sum = 0 - row_sum(terms * (jnp.maximum(logits, top - 1000) - top)) / _MAGNIFIER
        # A compiled maximum may skip a NaN, so the total is checked as well.
        rest = jnp.where((row.top < jnp.inf) & ~jnp.isnan(row.total), magnified_rest / _MAGNIFIER, jnp.nan)
        # Where even the magnified squares underflow, the second-largest key is assumed to be all of the rest.
        return cls(row.top, rest, jnp.where(inverse > 0, squares, 1), divide_or_zero(cubes, rest), entropy_sum)

    def merge(self, other: "RowSums") -> "RowSums":
        """Keeps the higher top. The other block's top key and its rest both join the rest."""
        is_higher = self.top >= other.top
        high = RowSums(*(jnp.where(is_higher, mine, theirs) for mine, theirs in zip(self, other, strict=True)))
        low = RowSums(*(jnp.where(is_higher, theirs, mine) for mine, theirs in zip(self, other, strict=True)))
        ratio = exp_difference(low.top, high.top)
        top_gap = jnp.where(ratio > 0, finite_top(high.top) - finite_top(low.top), 0)
        rest = high.rest + ratio * (1 + low.rest)
        # These are the three parts of the new rest, as shares of it.
        high_rest, low_top, low_rest = (divide_or_zero(part, rest) for part in (high.rest, ratio, ratio * low.rest))
        return RowSums(
            top=high.top,
            rest=rest,
            squares=high_rest**2 * high.squares + low_top**2 + low_rest**2 * low.squares,
            cubes=high_rest**3 * high.cubes + low_top**3 + low_rest**3 * low.cubes,
            entropy_sum=high.entropy_sum + ratio * (low.entropy_sum + top_gap * (1 + low.rest)),
        )

    def statistics(self, sink_logits: Array | None) -> RowStats:
        """Returns the statistics of the whole rows. `sink_logits` broadcasts against the rows."""
        entropy = jnp.log1p(self.rest) + self.entropy_sum / (1 + self.rest)
        sink = jnp.full_like(self.top, -jnp.inf) if sink_logits is None else sink_logits
        # A mass is exp(z - shift), or a sum of those.
        shift = jnp.maximum(self.top, sink)
        top_mass = exp_difference(self.top, shift)
        sink_mass = exp_difference(sink, shift)
        others_mass = top_mass * self.rest
        total = top_mass + others_mass + sink_mass
        # For the Jacobian, the rest is all but the top key, so it includes the sink.
        keys_share = divide_or_zero(others_mass, others_mass + sink_mass)
        max_weight = divide_or_zero(top_mass, total)
        rest_weight = divide_or_zero(others_mass + sink_mass, total)
        norm = norm_from_sums(max_weight, rest_weight, keys_share**2 * self.squares, keys_share**3 * self.cubes)
        logsumexp = jnp.where(
            self.top == -jnp.inf, -jnp.inf, shift + jnp.log1p(others_mass + jnp.minimum(top_mass, sink_mass))
        )
        stats = RowStats(entropy, max_weight, self.top, logsumexp, norm)
        return RowStats(*(jnp.where(jnp.isnan(self.rest) | jnp.isnan(sink), jnp.nan, x) for x in stats))


class GradientSums(NamedTuple):
    """Sums over a row's visible keys that give the norms of its gradients. Those of different blocks are added.

    The gradients are divided by the row's own `unit`, so that their squares fit float32 at any scale of the loss.

    Attributes:
        weights: The sum of the gradient at the weights, which may be shifted by any constant near its mean.
        weight_squares: The sum of its squares.
        logit_squares: The sum of squares of the gradient at the logits. It is magnified, since a starved row's is tiny.
    """

    weights: Array
    weight_squares: Array
    logit_squares: Array

    @staticmethod
    def unit(grad_output: Array, output: Array) -> Array:
        """Estimates the size of the gradient at one weight of each row: [..., Hv] -> [...]."""
        return jnp.max(jnp.abs(grad_output), axis=-1, initial=0) * jnp.max(jnp.abs(output), axis=-1, initial=1)

    @classmethod
    def of(cls, grad_weights: Array, grad_logits: Array, logits: Array, unit: Array) -> "GradientSums":
        """Measures gradients [..., S]. `logits` has -inf at hidden keys, and `unit` is [..., 1]."""
        inverse = divide_or_zero(jnp.ones_like(unit), unit)
        grad_weights = jnp.where(logits != -jnp.inf, grad_weights * inverse, 0)
        grad_logits = grad_logits * inverse * _GRADIENT_MAGNIFIER
        return cls(*(row_sum(x) for x in (grad_weights, grad_weights**2, grad_logits**2)))

    def norms(self, grad_dominant: Array, term_size: Array, num_keys: Array, unit: Array) -> tuple[Array, Array]:
        """Returns the centered norm at the weights, and the norm at the logits.

        `grad_dominant` is the gradient at the dominant key's logit, which the sums leave out. `term_size` is Σ|G||O|,
        about the size of the terms that one weight's gradient adds up, which sets its rounding error.
        """
        offset = divide_or_zero(self.weights, num_keys)
        # `safe_sqrt` reads its argument twice, and a compiler may round this difference to both sides of zero.
        weights = jnp.sqrt(jnp.maximum(self.weight_squares - offset * self.weights, 0)) * unit
        weights = zero_if_noise(weights, term_size + jnp.abs(offset * unit), num_keys)
        logits = safe_sqrt(self.logit_squares) / _GRADIENT_MAGNIFIER
        return weights, jnp.hypot(logits * unit, grad_dominant)


def zero_if_noise(centered_norm: Array, entry_size: Array, num_keys: Array) -> Array:
    """Returns 0 for a row whose entries differ from their mean by no more than rounding error.

    That happens when all values are equal. No gradient then reaches the weights, and a ratio would be noise.
    """
    noise = 8 * jnp.finfo(entry_size.dtype).eps * jnp.abs(entry_size) * jnp.sqrt(num_keys)
    return jnp.where(centered_norm < noise, 0, centered_norm)


class Detail(enum.IntEnum):
    """How much a back end measures about rows. Each level includes the one before it."""

    NOTHING = 0
    SUMS = 1
    MOMENTS = 2


class Measured(NamedTuple):
    """What a back end measures about rows, besides their output. A part that `Detail` does not ask for is None."""

    sums: RowSums | None = None
    moments: Moments | None = None

    @classmethod
    def of(cls, logits: Array, row: Exponentials, detail: Detail, start: Array | int = 0) -> "Measured":
        logits, row = jax.lax.stop_gradient((logits, row))
        sums = RowSums.of(logits, row) if detail else None
        moments = Moments.of(logits, start) if detail == Detail.MOMENTS else None
        return cls(sums, moments)

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: jnp.dtype, detail: Detail) -> "Measured":
        moments = Moments(*[jnp.zeros(shape, dtype)] * len(Moments._fields))
        return cls(RowSums.empty(shape, dtype) if detail else None, moments if detail == Detail.MOMENTS else None)

    def merge(self, other: "Measured") -> "Measured":
        return Measured(
            self.sums and other.sums and self.sums.merge(other.sums),
            self.moments and other.moments and self.moments.merge(other.moments),
        )
