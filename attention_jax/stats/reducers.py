"""Ways to reduce one number per row to a statistic per head, through sums alone.

The probes return their measurements as gradients, which `scan`, `vmap` and a device mesh can only add up. Quantiles
and maxima are not sums, so they are read from counts in fixed bins.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.numerics import divide_or_zero
from attention_jax.stats.spread import TOP_SHARE

QUANTILE_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
# Norms from 1e-30 to 1e6 are counted in bins 15% wide. The first and last bins take all that lies beyond.
_LOWEST_DECADE = -30
_HIGHEST_DECADE = 6
_BINS_PER_DECADE = 16
_BINS = (_HIGHEST_DECADE - _LOWEST_DECADE) * _BINS_PER_DECADE
_BINS_PER_GROUP = 24
# A largest logit z is counted in bins that are equally wide in arcsinh(z), with z = 0 in the middle.
_LOGIT_BINS = 512
_LOGIT_BINS_PER_UNIT = 16


class Reducer(NamedTuple):
    """A statistic in two halves, between which sums from different calls may be added.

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
    return np.logspace(_LOWEST_DECADE, _HIGHEST_DECADE, 2 * (_HIGHEST_DECADE - _LOWEST_DECADE) + 1)


def _gather_mean(values: Array, weights: Array) -> Array:
    return jnp.stack([sum_by_head(jnp.where(weights > 0, values, 0) * weights), sum_by_head(weights)], axis=-1)


def _finish_mean(sums: Array) -> Array:
    return divide_or_zero(sums[:, 0], sums[:, 1])


def _gather_largest(values: Array, weights: Array) -> Array:
    """Adds each head's largest value to one bin. The highest bin's mean is exact for a layer that is called once."""
    peak = jnp.max(jnp.where(weights > 0, values, -jnp.inf), (*range(values.ndim - 2), -1), initial=-jnp.inf)[:, None]
    index = jnp.clip(jnp.floor(jnp.arcsinh(peak) * _LOGIT_BINS_PER_UNIT) + _LOGIT_BINS // 2, 0, _LOGIT_BINS - 1)
    in_bin = (index == jnp.arange(_LOGIT_BINS)[None]) & (peak != -jnp.inf)
    return jnp.concatenate([in_bin.astype(peak.dtype), jnp.where(in_bin, peak, 0)], axis=-1)


def _finish_largest(sums: Array) -> Array:
    counts, totals = jnp.split(sums, 2, axis=-1)
    return jnp.max(jnp.where(counts > 0, divide_or_zero(totals, counts), -jnp.inf), axis=-1)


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
    return counts.reshape(len(counts), -1, _BINS_PER_DECADE // 2).sum(axis=-1)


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
LARGEST = Reducer(2 * _LOGIT_BINS, _gather_largest, _finish_largest)
# These three are for values that are not negative.
HISTOGRAM = Reducer(_BINS, _gather_counts, _finish_histogram)
QUANTILES = Reducer(2 * _BINS, _gather_quantiles, _finish_quantiles)
CONCENTRATION = Reducer(2 * _BINS, _gather_concentration, _finish_concentration)
