"""Ways to reduce one number per row to a statistic per head, in parts that can be merged.

A backward pass returns its measurements as gradients, which `scan`, `vmap` and a device mesh can only add up. So all
parts but those of `LARGEST` are sums, and quantiles are read from counts in fixed bins.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.numerics import divide_or_zero
from attention_jax._core.stats.spread import TOP_SHARE

QUANTILE_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
# Norms are counted in bins 15% wide, up to the largest float32. The first bin takes all that lies under 1e-30.
_LOWEST_DECADE = -30
_HIGHEST_DECADE = 39
_BINS_PER_DECADE = 16
_BINS = (_HIGHEST_DECADE - _LOWEST_DECADE) * _BINS_PER_DECADE
_BINS_PER_GROUP = 24
# The histogram's last bin takes all that lies beyond this decade.
_HISTOGRAM_DECADE = 6
# Very small and very large norms are multiplied or divided by this before they are squared, to stay within float32.
_MAGNIFIER = 2.0**80
_SMALL = 2.0**-40
# The largest of no rows. It is finite, since `jax.debug_infs` would report -inf.
LOWEST = float(np.finfo(np.float32).min)


class Reducer(NamedTuple):
    """A statistic in two halves, between which the parts from different calls may be merged.

    Attributes:
        width: How many sums it keeps for each head.
        gather: Takes each row's value and weight, both [*B,N,T], to sums [N, width]. A row that is left out has a
            weight of 0, and may have any value.
        finish: Takes the sums to the statistic, [N, ...].
    """

    width: int
    gather: Callable[[Array, Array], Array]
    finish: Callable[[Array], Array]


def sum_by_head(x: Array) -> Array:
    """Sums [*B,N,T] to [N]."""
    return jnp.sum(x, axis=(*range(x.ndim - 2), -1))


def histogram_edges() -> np.ndarray:
    """Returns the edges of `HISTOGRAM`'s bins, of which there are two to a decade."""
    return np.logspace(_LOWEST_DECADE, _HISTOGRAM_DECADE, 2 * (_HISTOGRAM_DECADE - _LOWEST_DECADE) + 1)


def _gather_mean(values: Array, weights: Array) -> Array:
    return jnp.stack([sum_by_head(jnp.where(weights > 0, values, 0) * weights), sum_by_head(weights)], axis=-1)


def _finish_mean(sums: Array) -> Array:
    return divide_or_zero(sums[:, 0], sums[:, 1])


def _gather_largest(values: Array, weights: Array) -> Array:
    return jnp.max(jnp.where(weights > 0, values, LOWEST), (*range(values.ndim - 2), -1), initial=LOWEST)[:, None]


def _gather_squares(norms: Array, weights: Array) -> Array:
    """Sums the squares of small, ordinary and large norms apart."""
    norms = jnp.where(weights > 0, norms, 0)
    is_small = norms < _SMALL
    is_large = norms > 1 / _SMALL
    small = jnp.where(is_small, norms, 0) * _MAGNIFIER
    large = jnp.where(is_large, norms, 0) / _MAGNIFIER
    ordinary = jnp.where(is_small | is_large, 0, norms)
    return jnp.stack([*(sum_by_head(x**2 * weights) for x in (small, ordinary, large)), sum_by_head(weights)], axis=-1)


def _finish_root_mean_square(sums: Array) -> Array:
    small, ordinary, large = jnp.sqrt(divide_or_zero(sums[:, :3], sums[:, 3:])).T
    return jnp.hypot(jnp.hypot(small / _MAGNIFIER, ordinary), large * _MAGNIFIER)


def _bins_and_offsets(norms: Array, weights: Array) -> tuple[Array, Array]:
    """Returns each norm's bin, and how far into that bin it lies, in bin widths."""
    decades = jnp.log10(jnp.maximum(jnp.where(weights > 0, norms, 0), 10.0**_LOWEST_DECADE)) - _LOWEST_DECADE
    bins = jnp.clip((decades * _BINS_PER_DECADE).astype(jnp.int32), 0, _BINS - 1)
    return bins, decades * _BINS_PER_DECADE - bins


def _sum_by_bin(bins: Array, amounts: Array) -> Array:
    """Sums [*B,N,T] by head and bin, to [N, bins].

    It is a product of two small one-hot matrices, which unlike a scatter is deterministic and fast on accelerators.
    """
    group = jax.nn.one_hot(bins // _BINS_PER_GROUP, _BINS // _BINS_PER_GROUP, dtype=amounts.dtype)
    within = jax.nn.one_hot(bins % _BINS_PER_GROUP, _BINS_PER_GROUP, dtype=amounts.dtype) * amounts[..., None]
    by_head = meshes.out_sharding(within, meshes.explicit_axes(within)[-3], None, None)
    sums = jnp.einsum("...ntg,...ntw->ngw", group, within, precision="default", out_sharding=by_head)
    return sums.reshape(len(sums), _BINS)


def _gather_counts(norms: Array, weights: Array) -> Array:
    bins, _ = _bins_and_offsets(norms, weights)
    return _sum_by_bin(bins, weights)


def _finish_histogram(counts: Array) -> Array:
    halves = counts.reshape(len(counts), -1, _BINS_PER_DECADE // 2).sum(axis=-1)
    below, beyond = jnp.split(halves, [len(histogram_edges()) - 2], axis=-1)
    return jnp.concatenate([below, beyond.sum(axis=-1, keepdims=True)], axis=-1)


def _gather_quantiles(norms: Array, weights: Array) -> Array:
    bins, offsets = _bins_and_offsets(norms, weights)
    return jnp.concatenate([_sum_by_bin(bins, weights), _sum_by_bin(bins, weights * jnp.clip(offsets, 0, 1))], axis=-1)


def _finish_quantiles(sums: Array) -> Array:
    """Assumes that the rows in a bin lie evenly about their mean. A quantile in the lowest bin is reported as 0."""
    counts, offsets = jnp.split(sums[:, None], 2, axis=-1)
    cumulative = jnp.cumsum(counts, axis=-1)
    ranks = cumulative[..., -1:] * jnp.array(QUANTILE_LEVELS, sums.dtype)[None, :, None]
    holds_rank = (cumulative - counts < ranks) & (ranks <= cumulative)
    mean = divide_or_zero(offsets, counts)
    # This runs from -1 at a bin's first row to 1 at its last.
    from_middle = 1 - 2 * divide_or_zero(cumulative - ranks, counts)
    positions = jnp.arange(_BINS)[None, None] + mean + from_middle * jnp.minimum(mean, 1 - mean)
    position = jnp.max(jnp.where(holds_rank, positions, 0), axis=-1)
    return jnp.where(position > 1, 10.0 ** (position / _BINS_PER_DECADE + _LOWEST_DECADE), 0)


def _gather_concentration(norms: Array, weights: Array) -> Array:
    bins, offsets = _bins_and_offsets(norms, weights)
    # Each square is relative to its bin's lower edge, since the square of a tiny norm would underflow.
    squares = 10.0 ** (2 * offsets / _BINS_PER_DECADE) * (norms > 0)
    return jnp.concatenate([_sum_by_bin(bins, weights), _sum_by_bin(bins, weights * squares)], axis=-1)


def _finish_concentration(sums: Array) -> Array:
    counts, relative_squares = jnp.split(sums, 2, axis=-1)
    bins = jnp.arange(_BINS, dtype=sums.dtype)[None]
    top_bin = jnp.max(jnp.where(counts > 0, bins, 0), axis=-1, keepdims=True)
    squares = relative_squares * 10.0 ** (2 * jnp.minimum(bins - top_bin, 0) / _BINS_PER_DECADE)
    rows = jnp.sum(counts, axis=-1, keepdims=True)
    rows_above = rows - jnp.cumsum(counts, axis=-1)
    share_in_top = jnp.clip(divide_or_zero(TOP_SHARE * rows - rows_above, counts), 0, 1)
    return divide_or_zero(jnp.sum(share_in_top * squares, axis=-1), jnp.sum(squares, axis=-1))


MEAN = Reducer(2, _gather_mean, _finish_mean)
ROOT_OF_MEAN = Reducer(2, _gather_mean, lambda sums: jnp.sqrt(_finish_mean(sums)))
LARGEST = Reducer(1, _gather_largest, lambda largest: largest[:, 0])
# These four are for values that are not negative.
ROOT_MEAN_SQUARE = Reducer(4, _gather_squares, _finish_root_mean_square)
HISTOGRAM = Reducer(_BINS, _gather_counts, _finish_histogram)
QUANTILES = Reducer(2 * _BINS, _gather_quantiles, _finish_quantiles)
CONCENTRATION = Reducer(2 * _BINS, _gather_concentration, _finish_concentration)
