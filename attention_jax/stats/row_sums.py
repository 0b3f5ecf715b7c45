"""Statistics of a softmax row from a few sums, which can be gathered block by block."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core.numerics import Exponentials, divide_or_zero, lowest_for_empty, ratio_to, safe_sqrt
from attention_jax.jacobian import norm_from_sums

_MAGNIFIER = 2.0**50
_GRADIENT_MAGNIFIER = 2.0**40


class RowStats(NamedTuple):
    """Statistics of each row of attention, each [*B,N,T]. `logsumexp` includes a sink's logit.

    All are NaN for a row with NaN or +inf in a visible logit.
    """

    entropy: Array
    max_weight: Array
    max_logit: Array
    logsumexp: Array
    jacobian_norm: Array


class Moments(NamedTuple):
    """How many keys a row sees, and the mean of their logits and the sum of squares about it."""

    count: Array  # type: ignore[assignment]
    mean: Array
    squares: Array

    @classmethod
    def of(cls, logits: Array) -> "Moments":
        """`logits` is [..., S], with -inf at hidden keys."""
        visible = logits != -jnp.inf
        count = jnp.sum(visible, axis=-1, dtype=logits.dtype)
        mean = divide_or_zero(jnp.sum(jnp.where(visible, logits, 0), axis=-1), count)
        return cls(count, mean, jnp.sum(jnp.where(visible, logits - mean[..., None], 0) ** 2, axis=-1))

    def merge(self, other: "Moments") -> "Moments":
        share, step = divide_or_zero(other.count, self.count + other.count), other.mean - self.mean
        squares = self.squares + other.squares + step**2 * self.count * share
        return Moments(self.count + other.count, self.mean + step * share, squares)


class RowSums(NamedTuple):
    """A row as its top logit and sums over the other keys, of e = exp(z - top).

    The top key stays out of the sums, where it would swamp the rest. The powers are of shares of `rest`, so that
    they cannot underflow however saturated the row is. A `rest` of NaN marks a row that is not finite.
    """

    top: Array
    rest: Array  # Σ e
    squares: Array  # Σ (e / rest)²
    cubes: Array  # Σ (e / rest)³
    surprise: Array  # Σ -e ln e

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: jnp.dtype) -> "RowSums":
        return cls(jnp.full(shape, -jnp.inf, dtype), *[jnp.zeros(shape, dtype)] * 4)

    @classmethod
    def of(cls, logits: Array, row: Exponentials) -> "RowSums":
        # Where the rest is large, the top key is summed with it and then subtracted; elsewhere it is left out. It is
        # not found by e == 1, because a compiler may round z - top differently here than in the maximum.
        crowded = row.total > 1.25
        # Magnified, so that a square underflows only where e itself is under 1e-34.
        summed = jnp.where(row.values < jnp.where(crowded, 2, 0.5)[..., None], row.values * _MAGNIFIER, 0)
        magnified = jnp.sum(summed, axis=-1) - crowded * _MAGNIFIER
        inverse = jnp.where(magnified > 1e-18, 1 / jnp.maximum(magnified, 1e-18), 0)
        squares, cubes = (
            (jnp.sum(x * summed, axis=-1) - crowded * _MAGNIFIER**2) * inverse * inverse
            for x in (summed, summed * row.values)
        )
        top = lowest_for_empty(row.top)[..., None]
        surprise = 0 - jnp.sum(summed * (jnp.maximum(logits, top - 1000) - top), axis=-1) / _MAGNIFIER
        # A compiled maximum may skip a NaN, but the total cannot.
        rest = jnp.where((row.top < jnp.inf) & ~jnp.isnan(row.total), magnified / _MAGNIFIER, jnp.nan)
        # Past underflow, the runner-up is taken to be all of the rest.
        return cls(row.top, rest, jnp.where(inverse > 0, squares, 1), divide_or_zero(cubes, rest), surprise)

    def merge(self, other: "RowSums") -> "RowSums":
        wins = self.top >= other.top
        high = RowSums(*(jnp.where(wins, mine, theirs) for mine, theirs in zip(self, other, strict=True)))
        low = RowSums(*(jnp.where(wins, theirs, mine) for mine, theirs in zip(self, other, strict=True)))
        ratio = ratio_to(low.top, high.top)
        drop = jnp.where(ratio > 0, lowest_for_empty(high.top) - lowest_for_empty(low.top), 0)
        rest = high.rest + ratio * (1 + low.rest)
        kept, demoted, joined = (divide_or_zero(x, rest) for x in (high.rest, ratio, ratio * low.rest))
        return RowSums(
            top=high.top,
            rest=rest,
            squares=kept**2 * high.squares + demoted**2 + joined**2 * low.squares,
            cubes=kept**3 * high.cubes + demoted**3 + joined**3 * low.cubes,
            surprise=high.surprise + ratio * (low.surprise + drop * (1 + low.rest)),
        )

    def statistics(self, sink_logits: Array | None) -> RowStats:
        """`sink_logits` broadcasts against the rows."""
        entropy = jnp.log1p(self.rest) + self.surprise / (1 + self.rest)
        sink = jnp.full_like(self.top, -jnp.inf) if sink_logits is None else sink_logits
        level = jnp.maximum(self.top, sink)
        top_mass, sink_mass = ratio_to(self.top, level), ratio_to(sink, level)
        others = top_mass * self.rest
        total, unit = top_mass + others + sink_mass, divide_or_zero(others, others + sink_mass)
        max_weight, rest = divide_or_zero(top_mass, total), divide_or_zero(others + sink_mass, total)
        norm = norm_from_sums(max_weight, rest, unit**2 * self.squares, unit**3 * self.cubes)
        logsumexp = jnp.where(
            self.top == -jnp.inf, -jnp.inf, level + jnp.log1p(others + jnp.minimum(top_mass, sink_mass))
        )
        stats = RowStats(entropy, max_weight, self.top, logsumexp, norm)
        return RowStats(*(jnp.where(jnp.isnan(self.rest) | jnp.isnan(sink), jnp.nan, x) for x in stats))


class GradientSums(NamedTuple):
    """Sums over a row's visible keys that give the norms of its gradients. They add up across blocks.

    They are in the row's own `unit`, so that their squares stay within float32 at any scale of the loss.
    """

    weights: Array  # Σ of the gradient at the weights, less any constant near its mean.
    weight_squares: Array
    logit_squares: Array  # Magnified, since a starved row's is tiny.

    @staticmethod
    def unit(at_output: Array, output: Array) -> Array:
        """About the size of the gradient at one weight. [..., Hv] -> [...]."""
        return jnp.max(jnp.abs(at_output), axis=-1, initial=0) * jnp.max(jnp.abs(output), axis=-1, initial=1)

    @classmethod
    def of(cls, at_weights: Array, at_logits: Array, logits: Array, unit: Array) -> "GradientSums":
        """Arrays are [..., S], and `unit` is [..., 1]. `logits` has -inf at hidden keys."""
        inverse = divide_or_zero(jnp.ones_like(unit), unit)
        at_weights = jnp.where(logits != -jnp.inf, at_weights * inverse, 0)
        at_logits = at_logits * inverse * _GRADIENT_MAGNIFIER
        return cls(*(jnp.sum(x, axis=-1) for x in (at_weights, at_weights**2, at_logits**2)))

    def norms(self, at_other_logit: Array, keys: Array, unit: Array) -> tuple[Array, Array]:
        """The centered norm at the weights, and the norm at the logits together with one that was left out."""
        weights = safe_sqrt(self.weight_squares - divide_or_zero(self.weights**2, keys))
        logits = safe_sqrt(self.logit_squares) / _GRADIENT_MAGNIFIER
        return weights * unit, jnp.hypot(logits * unit, at_other_logit)


class Detail(enum.IntEnum):
    """How much to gather about rows. Each level includes the one before it."""

    NOTHING = 0
    SUMS = 1
    MOMENTS = 2


class Measured(NamedTuple):
    """What a back end gathers about rows besides their output. A part that nobody asked for is None."""

    sums: RowSums | None = None
    moments: Moments | None = None

    @classmethod
    def of(cls, logits: Array, row: Exponentials, detail: Detail) -> "Measured":
        logits, row = jax.lax.stop_gradient((logits, row))
        return cls(
            RowSums.of(logits, row) if detail else None, Moments.of(logits) if detail == Detail.MOMENTS else None
        )

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: jnp.dtype, detail: Detail) -> "Measured":
        moments = Moments(*[jnp.zeros(shape, dtype)] * 3)
        return cls(RowSums.empty(shape, dtype) if detail else None, moments if detail == Detail.MOMENTS else None)

    def merge(self, other: "Measured") -> "Measured":
        return Measured(
            self.sums and other.sums and self.sums.merge(other.sums),
            self.moments and other.moments and self.moments.merge(other.moments),
        )
