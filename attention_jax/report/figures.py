"""What all figures share: their style, their axes, and how they are saved."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from attention_jax.report.labels import token_labels

# Okabe and Ito's palette, which readers with color blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
ARM_COLORS = {"scaled": PALETTE[0], "unscaled": PALETTE[1]}
LINE_STYLES: Any = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1.2, 1, 1.2, 1, 1.2)))
# Each statistic's label, and whether its axis is "linear", "log" or a "share".
STATISTICS = {
    "loss": ("Training loss (nats per token)", "linear"),
    "validation_loss": ("Validation loss (nats per token)", "linear"),
    "gradient_norm": ("Gradient norm", "log"),
    "logit_std": ("Logit spread", "log"),
    "max_logit": ("Largest logit", "log"),
    "first_key_excess": ("First key's excess", "share"),
    "entropy": ("Entropy (nats)", "linear"),
    "saturated": ("Saturated rows", "share"),
    "query_gradient": ("W_Q gradient norm", "log"),
    "query_update": ("W_Q update norm", "log"),
    "median_logit_gradient": ("Median row's\nlogit gradient", "log"),
    "median_transmission": ("Median row's\ntransmission", "log"),
    "starved": ("Starved rows", "share"),
    "concentration": ("Concentration", "share"),
}
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    # A user's dollar signs are text, not mathematics.
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
    # The browser's fonts cover more scripts than Matplotlib's.
    "svg.fonttype": "none",
}
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def style() -> Iterator[None]:
    """The context in which to build and save a figure. It restores the user's own Matplotlib settings afterwards."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # `render` reports these, for the formats in which they matter.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def grid(rows: int, columns: int, *, height: float = 2.6, **options: Any) -> tuple[Figure, Any]:
    """Returns a figure as wide as the page, and its axes as [rows, columns]. `height` is one row's, in inches."""
    figure = Figure(figsize=(9.6, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def line_style(place: int) -> dict[str, Any]:
    """Returns the color and the dashes of a figure's nth line. The first 42 all differ."""
    return {"color": PALETTE[place % len(PALETTE)], "linestyle": LINE_STYLES[place // len(PALETTE) % len(LINE_STYLES)]}


def layer_style(color: str, layer: int, depth: int) -> dict[str, Any]:
    """Deeper layers are darker, and neighbors differ in their dashes."""
    lightness = 0.35 - 0.85 * layer / (depth - 1) if depth > 2 else 0
    shade = np.array(to_rgb(color)) * (1 - abs(lightness)) + max(lightness, 0)
    return {"color": tuple(shade), "linestyle": LINE_STYLES[layer % len(LINE_STYLES)]}


def set_scale(axes: Axes, scale: str, axis: str = "y") -> None:
    """Makes an axis "linear", "log" or a "share". Call it after plotting, since the ticks depend on the data."""
    target = getattr(axes, f"{axis}axis")
    if scale == "share":
        target.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(min(target.get_data_interval()[0], 0) - 0.03, 1.03)
    elif scale == "log" and target.get_data_interval()[1] > 0:
        getattr(axes, f"set_{axis}scale")("log", nonpositive="mask")
        target.set_major_formatter(lambda value, _: _tick(value))
        low, high = target.get_view_interval()
        # A short axis has too few powers of ten to be read by them alone.
        digits = "123456789" if high < 6 * low else "25" if high < 100 * low else ""
        target.set_minor_formatter(lambda value, _: _tick(value) if f"{value:e}"[0] in digits else "")


def _tick(value: float) -> str:
    """Writes a large or small number as a paper would, such as 2×10⁻⁵, in plain text since mathtext is off."""
    if 1e-3 <= value < 1e4:
        return f"{value:.4g}"
    digits, exponent = f"{value:.3e}".split("e")
    return f"{float(digits):g}×10".removeprefix("1×") + str(int(exponent)).translate(_SUPERSCRIPTS)


def plot(axes: Axes, steps: Sequence[float], values: Any, **options: Any) -> None:
    """Draws a curve, with markers if it has few points."""
    axes.plot(steps, np.asarray(values, float), marker="o" if len(steps) < 6 else None, markersize=3, **options)


def heatmap(axes: Axes, weights: Any, rows: Sequence[str], columns: Sequence[str], top: float | None = None) -> Any:
    """Draws a map and returns its image. `top` is the darkest weight, unless some weights are negative."""
    weights = np.asarray(weights, float)
    colors: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": top}
    if weights.min() < 0:
        colors = {"cmap": "RdBu", "vmin": -abs(weights).max(), "vmax": abs(weights).max()}
    image = axes.imshow(weights, aspect="auto", interpolation="nearest", **colors)
    axes.set_xticks(range(len(columns)), token_labels(columns), rotation=90, fontsize=8)
    axes.set_yticks(range(len(rows)), token_labels(rows), fontsize=8)
    axes.tick_params(length=0)
    return image


def render(figure: Figure, kind: str) -> bytes:
    """Returns the figure as the contents of an "svg", "pdf" or "png" file."""
    buffer = io.BytesIO()
    # These entries are cleared, so that the file holds no date and no link.
    metadata: Any = {"svg": dict.fromkeys(("Date", "Creator", "Type", "Format")), "pdf": {"CreationDate": None}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=200, metadata=metadata.get(kind))
    missing = _missing_glyphs(caught)
    if missing and kind != "svg":
        _logger.warning(
            "The figure's font lacks %r, so the %s shows boxes for them. An SVG file uses its viewer's fonts; or name "
            "others in Matplotlib's font.family",
            missing[:20],
            kind.upper(),
        )
    # Laying out takes longer than drawing, and the first format's layout serves the others.
    figure.set_layout_engine(None)
    return buffer.getvalue()


def _missing_glyphs(caught: Sequence[warnings.WarningMessage]) -> str:
    """Returns the characters that these warnings say are missing, and issues the other warnings again."""
    characters = []
    for warning in caught:
        if glyph := re.match(r"Glyph (\d+) ", str(warning.message)):
            characters.append(chr(int(glyph[1])))
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return "".join(dict.fromkeys(characters))
