"""Draws one run's statistics as heat maps of layers by heads and by steps, for any number of layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from attention_jax._cli.report import figures, terms
from attention_jax._cli.report.labels import short_labels

CAPTION = (
    "Each row is a layer. A cell is one head at the last recorded step, or the mean of a layer's heads at one step. "
    "The colors mean the same in every run, and gray is what was not measured."
)
_SHOWN = ("logit_std", "saturated", "starved", "first_key_excess")
_SPREADS = (0.1, 1, 10, 100)
_ROW_INCHES = 0.15
_LONGEST_LABEL = 40


def by_layer(probes: Mapping[str, Any]) -> Figure:
    """Draws a column for each statistic: by head, and below that by step if there are several."""
    sites = probes["sites"]
    steps = probes["steps"]
    names = [name for name in _SHOWN if any(name in site for site in sites.values())]
    num_rows = 1 if len(steps) == 1 else 2
    figure, axes = figures.grid(num_rows, len(names), sharey=True)
    figure.set_figheight(0.9 + num_rows * (0.55 + max(_ROW_INCHES * len(sites), 0.7)))
    for column, name in zip(axes.T, names, strict=True):
        values = _gather(sites, name, len(steps))
        recorded = max(np.flatnonzero(values.count(axis=(0, 2))), default=-1)
        image = _draw(column[0], values[:, recorded], name, range(values.shape[2]))
        column[0].set(title=terms.STATISTICS[name].title, xlabel=f"Head, at step {steps[recorded]}")
        if num_rows > 1:
            _draw(column[1], values.mean(axis=2), name, steps)
            column[1].set_xlabel("Step")
        bar = figure.colorbar(image, ax=column[-1], location="bottom", aspect=18, fraction=0.2, pad=0.02)
        if name == "logit_std":
            bar.set_ticks(_SPREADS, labels=[f"{x:g}" for x in _SPREADS])
            bar.minorticks_off()
        else:
            bar.set_ticks([0, 0.5, 1])
            bar.ax.xaxis.set_major_formatter(PercentFormatter(1))
    axes[0, 0].set_yticks(range(len(sites)), short_labels(list(sites), _LONGEST_LABEL))
    return figure


def _gather(sites: Mapping[str, Any], name: str, num_steps: int) -> np.ma.MaskedArray:
    """Returns [layers, steps, heads], masked where a layer has no such head or no finite value."""
    num_heads = max(site[name].shape[1] for site in sites.values() if name in site)
    values = np.full((len(sites), num_steps, num_heads), np.nan)
    for layer, site in zip(values, sites.values(), strict=True):
        if name in site:
            layer[:, : site[name].shape[1]] = site[name]
    return np.ma.masked_invalid(values)


def _draw(axes: Axes, values: np.ma.MaskedArray, name: str, columns: Sequence[int]) -> Any:
    norm = LogNorm(_SPREADS[0], _SPREADS[-1]) if name == "logit_std" else Normalize(0, 1)
    colors = matplotlib.colormaps["YlGnBu"].with_extremes(bad="#b8b8b8")
    clipped = np.ma.clip(values, norm.vmin, norm.vmax)
    image = axes.imshow(clipped, aspect="auto", interpolation="nearest", cmap=colors, norm=norm)
    most_ticks = 12 // len(str(columns[-1]) + " ")
    places = MaxNLocator(most_ticks, integer=True, min_n_ticks=1).tick_values(0, len(columns) - 1)
    ticks = sorted({round(place) for place in places if 0 <= place < len(columns)})
    axes.set_xticks(ticks, [str(columns[tick]) for tick in ticks])
    axes.tick_params(axis="y", length=0, labelsize=8)
    axes.spines[:].set(visible=True, color="#b8b8b8")
    return image
