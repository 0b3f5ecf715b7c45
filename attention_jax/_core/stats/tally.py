"""The definition of every statistic by head. To add one, add a line to the table `FORWARD` or `BACKWARD`.

A *tally* holds sums and maxima over rows. Merging two tallies pools their rows, across the steps of a scan, the parts
of a batch or devices. A *summary* is the statistics computed from a tally: {statistic: [heads, ...]}.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax._core.conventions import check_mask, widen
from attention_jax._core.numerics import divide_or_zero
from attention_jax._core.stats.reducers import (
    CONCENTRATION,
    HISTOGRAM,
    LARGEST,
    LOWEST,
    MEAN,
    QUANTILES,
    ROOT_MEAN_SQUARE,
    ROOT_OF_MEAN,
    Reducer,
    sum_by_head,
)
from attention_jax._core.stats.rows import RowGradients, Rows

Summary = dict[str, Array]


class Statistic(NamedTuple):
    """How to compute one statistic.

    Attributes:
        reducer: How the rows of a head are combined.
        value: Returns a number for each row. It takes the `Rows`, and in `BACKWARD` also their `RowGradients`.
        weight: Takes the same arguments, and returns how much each row counts.
    """

    reducer: Reducer
    value: Callable[..., Array]
    weight: Callable[..., Any] = lambda *_: 1


FORWARD = {
    # This is the root of the pooled variance, in which each row's variance is weighted by its degrees of freedom.
    "logit_std": Statistic(
        ROOT_OF_MEAN, lambda row: divide_or_zero(row.logit_squares, row.keys - 1), weight=lambda row: row.keys - 1
    ),
    "max_logit": Statistic(LARGEST, lambda row: row.max_logit),
    "entropy": Statistic(MEAN, lambda row: row.entropy),
    "effective_keys": Statistic(MEAN, lambda row: jnp.exp(row.entropy)),
    "max_weight": Statistic(MEAN, lambda row: row.max_weight),
    "saturated": Statistic(MEAN, lambda row: row.is_saturated),
    "jacobian_norm": Statistic(MEAN, lambda row: row.jacobian_norm),
    # This is 0 for a uniform row of any length, and 1 for a row that gives all its weight to its first visible key.
    "first_key_excess": Statistic(MEAN, lambda row: (row.keys * row.first_weight - 1) / jnp.maximum(row.keys - 1, 1)),
}
BACKWARD = {
    "weight_gradient": Statistic(ROOT_MEAN_SQUARE, lambda row, gradient: gradient.weights),
    "weight_gradient_quantiles": Statistic(QUANTILES, lambda row, gradient: gradient.weights),
    "logit_gradient": Statistic(ROOT_MEAN_SQUARE, lambda row, gradient: gradient.logits),
    "logit_gradient_quantiles": Statistic(QUANTILES, lambda row, gradient: gradient.logits),
    "logit_gradient_histogram": Statistic(HISTOGRAM, lambda row, gradient: gradient.logits),
    "concentration": Statistic(CONCENTRATION, lambda row, gradient: gradient.logits),
    "transmission_quantiles": Statistic(QUANTILES, lambda row, gradient: gradient.transmission(row.keys)),
    "starved": Statistic(MEAN, lambda row, gradient: gradient.is_starved(row.keys)),
}
# The sums of each table start with three counts: the rows that the pass met, those of them that qualify, and the
# finite ones among those. The statistics use only the last.
_NUM_COUNTS = 3


class Tally(NamedTuple):
    """What is kept of some rows. Each array is [..., N, width].

    Attributes:
        forward: The sums for `FORWARD`.
        largest: Its maxima.
        backward: The sums for `BACKWARD`, if gradients are measured.
    """

    forward: Array
    largest: Array
    backward: Array | None = None

    def merge(self, other: "Tally") -> "Tally":
        return self.combine(jnp.add, jnp.maximum, other)

    def combine(self, for_sums: Callable[..., Any], for_maxima: Callable[..., Any], *others: "Tally") -> "Tally":
        """Applies one function to the sums of these tallies, and the other to their maxima."""
        forward, largest, backward = zip(self, *others, strict=True)
        return Tally(for_sums(*forward), for_maxima(*largest), jax.tree.map(for_sums, *backward))

    def along_first_axis(self) -> "Tally":
        """Merges the tallies that a scan has stacked."""
        return self.combine(lambda x: x.sum(axis=0), lambda x: x.max(axis=0, initial=LOWEST))

    def over_devices(self, axes: Iterable[str]) -> "Tally":
        """Merges the tallies along these axes of a `shard_map`."""
        names = tuple(sorted(axes))
        return self.combine(lambda x: jax.lax.psum(x, names), lambda x: jax.lax.pmax(x, names)) if names else self

    def emptied(self) -> "Tally":
        """Returns a tally of this shape for no rows."""
        return self.combine(jnp.zeros_like, lambda x: jnp.full_like(x, LOWEST))


class HeadStats(NamedTuple):
    """Statistics of each head, over its rows.

    Attributes:
        entropy: The mean entropy, in nats.
        effective_keys: The mean of exp(entropy).
        max_weight: The mean of each row's largest weight.
        saturated: The share of rows whose largest weight exceeds 0.99.
        rows: How many rows were used.
    """

    entropy: Float[Array, " N"]
    effective_keys: Float[Array, " N"]
    max_weight: Float[Array, " N"]
    saturated: Float[Array, " N"]
    rows: Float[Array, " N"]


def per_head(weights: Real[ArrayLike, "*B N T S"], mask: Bool[ArrayLike, "*#B #N #T #S"] | None = None) -> HeadStats:
    """Summarizes attention weights by head.

    Three kinds of row are left out: rows of zeros, rows that are not finite, and rows with only one visible key, which
    would always count as saturated.

    Args:
        weights: The weights, as `attend` returns them.
        mask: The mask that they were computed with, which gives each row's number of visible keys. It has the weights'
            rank (size-1 axes allowed), or is [1,T,S].

    Returns:
        The statistics. They are NaN for a head that has no row to use.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import stats
        >>> weights = jnp.array([[[1.0, 0.0], [0.5, 0.5]]])
        >>> summary = stats.per_head(weights)
        >>> print(summary.max_weight, summary.saturated, summary.rows)
        [0.75] [0.5] [2.]
    """
    weights = widen(weights)
    if weights.ndim < 3:
        raise ValueError(f"weights has shape {weights.shape} but needs [*batch, heads, queries, keys]")
    return _per_head(weights, check_mask(mask, weights.shape))


@jax.jit
def _per_head(weights: Array, mask: Array | None) -> HeadStats:
    rows = Rows.from_weights(weights, mask)
    table = {name: FORWARD[name] for name in HeadStats._fields if name != "rows"}
    sums, largest = _gather(table, rows.is_counted, rows.is_finite, rows)
    return HeadStats(**_finish(table, sums, largest), rows=sums[:, 2])


def backward_width() -> int:
    """Returns the size of the last axis of `Tally.backward`."""
    return _NUM_COUNTS + sum(statistic.reducer.width for statistic in BACKWARD.values())


@jax.jit
def of(rows: Rows, gradients: RowGradients | None = None) -> Tally:
    """Returns the tally of these rows."""
    backward = None if gradients is None else backward_sums(rows, gradients)
    return Tally(*_gather(FORWARD, rows.is_counted, rows.is_finite, rows), backward)


@jax.jit
def backward_sums(rows: Rows, gradients: RowGradients) -> Array:
    """Returns `Tally.backward`. A row that no gradient reaches, such as a masked label's, is left out."""
    is_reached = rows.is_counted & (gradients.weights != 0)
    is_finite = rows.is_finite & jnp.isfinite(gradients.weights) & jnp.isfinite(gradients.logits)
    return _gather(BACKWARD, is_reached, is_finite, rows, gradients)[0]


@jax.jit
def summarize(tally: Tally) -> Summary:
    """Returns the summary for each head. A statistic that no row gave is NaN, never 0."""
    _, rows, finite_rows = tally.forward[:, :_NUM_COUNTS].T
    summary = {"rows": rows, "finite_rows": finite_rows, "nonfinite": _share(rows - finite_rows, rows)}
    summary |= _finish(FORWARD, tally.forward, tally.largest)
    if tally.backward is not None:
        met, reached, finite = tally.backward[:, :_NUM_COUNTS].T
        # A gradient of zero is a measurement. Behind a `stop_gradient` or a custom derivative there is none at all.
        summary["gradient_rows"] = jnp.where((met == 0) & (rows > 0), jnp.nan, finite)
        summary["nonfinite_gradient"] = _share(reached - finite, reached)
        summary |= _finish(BACKWARD, tally.backward, tally.largest)
    return summary


def _gather(
    table: Mapping[str, Statistic], is_chosen: Array, is_finite: Array, rows: Rows, *gradients: RowGradients
) -> tuple[Array, Array]:
    """Returns the counts followed by the sums of the table's statistics, and their maxima."""
    dtype = rows.keys.dtype
    is_used = is_chosen & is_finite
    sums = [sum_by_head(flags.astype(dtype))[:, None] for flags in (rows.is_counted, is_chosen, is_used)]
    largest = [sums[0][:, :0]]
    for reducer, value, weight in table.values():
        weights = jnp.where(is_used, weight(rows, *gradients), 0).astype(dtype)
        parts = largest if reducer is LARGEST else sums
        parts.append(reducer.gather(value(rows, *gradients).astype(dtype), weights))
    return jnp.concatenate(sums, axis=-1), jnp.concatenate(largest, axis=-1)


def _finish(table: Mapping[str, Statistic], sums: Array, largest: Array) -> Summary:
    """Turns the results of `_gather` into the table's statistics."""
    has_rows = sums[:, _NUM_COUNTS - 1] > 0
    sums = sums[:, _NUM_COUNTS:]
    summary = {}
    for name, (reducer, _, _) in table.items():
        if reducer is LARGEST:
            own, largest = jnp.split(largest, [reducer.width], axis=-1)
        else:
            own, sums = jnp.split(sums, [reducer.width], axis=-1)
        result = reducer.finish(own)
        summary[name] = jnp.where(jnp.expand_dims(has_rows, range(1, result.ndim)), result, jnp.nan)
    return summary


def _share(part: Array, whole: Array) -> Array:
    return jnp.where(whole > 0, divide_or_zero(part, whole), jnp.nan)
