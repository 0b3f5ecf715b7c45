"""Pictures of results. A panel is a function that draws on one `Axes`, and `save` lays several out in a file."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from experiments.harness.table import Table

Panel = Callable[[Axes], None]
_COLUMNS = 3
_STYLE: Any = [
    "petroff10",
    {"font.size": 8.5, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False},
    {"text.parse_math": False, "axes.titlesize": 9.5},
]


def lines(table: Table, x: str, y: str, by: str | None = None, *, legend: bool = True, **settings: Any) -> Panel:
    """Returns a panel with the mean of y at each x, a line for each level of `by`, and the range over seeds shaded."""

    def draw(axes: Axes) -> None:
        groups = table.groups(by) if by else {"": table}
        for (level, group), marker in zip(groups.items(), itertools.cycle("os^Dv"), strict=False):
            points = {at: rows[y] for at, rows in group.groups(x).items()}
            mean, low, high = ([reduce(values) for values in points.values()] for reduce in (np.mean, np.min, np.max))
            (line,) = axes.plot(list(points), mean, marker=marker, markersize=3 * (len(points) < 10), label=str(level))
            axes.fill_between(list(points), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        _label(axes, x, settings)
        if settings.get("xscale") == "log":
            axes.set_xticks(list(table.groups(x)), [f"{at:g}" for at in table.groups(x)])
            axes.set_xticks([], minor=True)
        if by and legend:
            axes.legend(fontsize=7.5)

    return draw


def dots(table: Table, category: str, x: str, **settings: Any) -> Panel:
    """Returns a panel with a bar at each category's mean, and a dot for each of its rows."""

    def draw(axes: Axes) -> None:
        groups = [group[x] for group in table.groups(category).values()]
        axes.barh(range(len(groups)), [np.mean(values) for values in groups], alpha=0.35)
        for index, values in enumerate(groups):
            axes.plot(values, [index] * len(values), "o", color="C0", markersize=3, clip_on=False)
        axes.set_yticks(range(len(groups)), [str(level) for level in table.groups(category)])
        axes.invert_yaxis()
        _label(axes, "", settings)

    return draw


def heatmap(weights: Any, rows: Sequence[str], columns: Sequence[str], **settings: Any) -> Panel:
    def draw(axes: Axes) -> None:
        axes.figure.colorbar(axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto"))
        axes.set_xticks(range(len(columns)), columns, rotation=90, fontsize=6.5)
        axes.set_yticks(range(len(rows)), rows, fontsize=6.5)
        axes.set(**settings)

    return draw


def save(panels: Sequence[Panel], path: Path) -> None:
    columns = 2 if len(panels) == 4 else min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    with matplotlib.style.context(_STYLE):
        figure = Figure(figsize=(min(4.4 * columns, 10), 2.8 * rows), layout="constrained")
        for index, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, columns, index))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100, metadata={"Software": None})


def _label(axes: Axes, x: str, settings: dict[str, Any]) -> None:
    axes.set(**{"xlabel": x.replace("_", " ").capitalize()} | settings)
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,), numticks=7))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
