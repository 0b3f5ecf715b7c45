"""Per-head statistics as sums, which add up across the steps of a scan, a `vmap` and devices.

Quantiles and maxima are not sums, so they are read from counts in fixed bins.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import stats
from attention_jax.fused.row_sums import Moments
from attention_jax.numerics import divide_or_zero

QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
# Norms from 1e-30 to 1e6, in bins 15% wide. The first and last bins take all that lies beyond.
LOWEST_DECADE, HIGHEST_DECADE, BINS_PER_DECADE = -30, 6, 16
_NORM_BINS = (HIGHEST_DECADE - LOWEST_DECADE) * BINS_PER_DECADE
_LOGIT_BINS, _LOGIT_BINS_PER_NAT = 512, 16
_FORWARD_MEANS = ("entropy", "effective_keys", "max_weight", "saturated", "jacobian_norm")

Tally = dict[str, Array]
Statistics = dict[str, Array]


class Rows(NamedTuple):
    """What the forward pass knows of each row, each [*B,N,T]."""

    counted: Array
    entropy: Array
    max_weight: Array
    max_logit: Array
    jacobian_norm: Array
    moments: Moments


def empty(num_heads: int, *, gradients: bool) -> Tally:
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("rows", "logit_squares", "logit_freedom", *_FORWARD_MEANS), ())
    shapes |= dict.fromkeys(("peak_count", "peak_sum"), (_LOGIT_BINS,))
    if gradients:
        shapes |= dict.fromkeys(("starved", "weight_gradient_squares", "logit_gradient_squares"), ())
        shapes |= dict.fromkeys(("weight_gradient_count", "logit_gradient_count", "logit_gradient_mass"), (_NORM_BINS,))
    return {name: jnp.zeros((num_heads, *shape), jnp.float32) for name, shape in shapes.items()}


def forward(rows: Rows) -> Tally:
    by_row = {
        "rows": jnp.ones_like(rows.entropy),
        "entropy": rows.entropy,
        "effective_keys": jnp.exp(rows.entropy),
        "max_weight": rows.max_weight,
        "saturated": rows.max_weight > stats.SATURATED_ABOVE,
        "jacobian_norm": rows.jacobian_norm,
        "logit_squares": rows.moments.squares,
        "logit_freedom": rows.moments.count - 1,
    }
    tally = {name: stats.sum_by_head(x.astype(jnp.float32), rows.counted) for name, x in by_row.items()}
    # Each call adds its largest logit to one bin, so the top bin's mean is exact for a layer that is called once.
    other_axes = (*range(rows.counted.ndim - 2), -1)
    peak = jnp.max(jnp.where(rows.counted, rows.max_logit, -jnp.inf), other_axes).astype(jnp.float32)[:, None]
    index = jnp.clip(jnp.floor(jnp.arcsinh(peak) * _LOGIT_BINS_PER_NAT) + _LOGIT_BINS // 2, 0, _LOGIT_BINS - 1)
    hit = (index == jnp.arange(_LOGIT_BINS)[None]) & (peak != -jnp.inf)
    return tally | {"peak_count": hit.astype(jnp.float32), "peak_sum": jnp.where(hit, peak, 0)}


def backward(counted: Array, at_weights: Array, at_logits: Array) -> Tally:
    """From the norms of each row's gradients. A row that no gradient reaches, such as a masked label's, is left out."""
    counted &= at_weights > 0
    at_weights, at_logits = at_weights.astype(jnp.float32), at_logits.astype(jnp.float32)
    weight_bins, logit_bins = _norm_bin(at_weights), _norm_bin(at_logits)
    heads = jnp.broadcast_to(jnp.arange(counted.shape[-2])[:, None], counted.shape)

    def binned(bins: Array, amounts: Array | float) -> Array:
        zeros = jnp.zeros((counted.shape[-2], _NORM_BINS), jnp.float32)
        return zeros.at[heads, bins].add(jnp.where(counted, amounts, 0).astype(jnp.float32))

    return {
        "starved": stats.sum_by_head((at_logits < stats.STARVED_BELOW * at_weights).astype(jnp.float32), counted),
        "weight_gradient_squares": stats.sum_by_head(at_weights**2, counted),
        "logit_gradient_squares": stats.sum_by_head(at_logits**2, counted),
        "weight_gradient_count": binned(weight_bins, 1.0),
        "logit_gradient_count": binned(logit_bins, 1.0),
        # Relative to the bin's edge, since the square of a tiny norm underflows.
        "logit_gradient_mass": binned(logit_bins, (at_logits / _lower_edge(logit_bins)) ** 2),
    }


def summarize(tally: Tally) -> Statistics:
    peak = _last_nonzero(tally["peak_count"])
    summary = {
        "rows": tally["rows"],
        "logit_std": jnp.sqrt(divide_or_zero(tally["logit_squares"], tally["logit_freedom"])),
        "max_logit": jnp.where(
            tally["rows"] > 0, _pick(divide_or_zero(tally["peak_sum"], tally["peak_count"]), peak), -jnp.inf
        ),
    } | {name: divide_or_zero(tally[name], tally["rows"]) for name in _FORWARD_MEANS}
    if "starved" not in tally:
        return summary
    counts = tally["logit_gradient_count"]
    rows = jnp.sum(counts, axis=-1)
    for stage in ("weight_gradient", "logit_gradient"):
        summary[stage] = jnp.sqrt(divide_or_zero(tally[f"{stage}_squares"], rows))
        summary[f"{stage}_quantiles"] = _quantiles(tally[f"{stage}_count"])
    return summary | {
        "starved": divide_or_zero(tally["starved"], rows),
        "concentration": _concentration(counts, tally["logit_gradient_mass"]),
        "logit_gradient_histogram": counts.reshape(len(counts), -1, BINS_PER_DECADE // 2).sum(axis=-1),
    }


def histogram_edges() -> np.ndarray:
    """The edges of "logit_gradient_histogram", which has two bins to a decade."""
    return np.logspace(LOWEST_DECADE, HIGHEST_DECADE, 2 * (HIGHEST_DECADE - LOWEST_DECADE) + 1)


def _norm_bin(norms: Array) -> Array:
    position = (jnp.log10(jnp.maximum(norms, 10.0**LOWEST_DECADE)) - LOWEST_DECADE) * BINS_PER_DECADE
    return jnp.clip(position.astype(jnp.int32), 0, _NORM_BINS - 1)


def _lower_edge(position: Array) -> Array:
    return 10.0 ** (position.astype(jnp.float32) / BINS_PER_DECADE + LOWEST_DECADE)


def _last_nonzero(counts: Array) -> Array:
    return jnp.max(jnp.where(counts > 0, jnp.arange(counts.shape[-1])[None], 0), axis=-1, keepdims=True)


def _pick(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, axis=-1)[:, 0]


def _quantiles(counts: Array) -> Array:
    """Rows are taken to lie evenly within their bin. A quantile in the lowest bin is reported as 0."""
    cumulative = jnp.cumsum(counts, axis=-1)
    ranks = cumulative[:, -1:, None] * jnp.array(QUANTILES, jnp.float32)[None, :, None]
    below = jnp.clip(divide_or_zero(ranks - (cumulative - counts)[:, None], counts[:, None]), 0, 1)
    position = jnp.sum(jnp.where(counts[:, None] > 0, below, ranks > cumulative[:, None]), axis=-1)
    return jnp.where(position > 1, _lower_edge(position), 0)


def _concentration(counts: Array, mass: Array) -> Array:
    below_top = jnp.minimum(jnp.arange(_NORM_BINS)[None] - _last_nonzero(counts), 0)
    squares = mass * 10.0 ** (2 * below_top.astype(jnp.float32) / BINS_PER_DECADE)
    rows = jnp.sum(counts, axis=-1, keepdims=True)
    above = rows - jnp.cumsum(counts, axis=-1)
    parts = jnp.clip(divide_or_zero(stats.TOP_SHARE * rows - above, counts), 0, 1)
    return divide_or_zero(jnp.sum(parts * squares, axis=-1), jnp.sum(squares, axis=-1))
