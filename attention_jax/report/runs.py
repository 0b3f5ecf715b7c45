"""The report that shows any runs side by side."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from attention_jax.report import figures, notes
from attention_jax.report.page import Section, Table, write_page

Run = dict[str, Any]
_TRAINING = ("loss", "validation_loss", "gradient_norm")
_ATTENTION = ("logit_std", "entropy", "saturated", "median_transmission", "starved", "concentration", "query_gradient")


def write_runs_report(runs: Sequence[Run], output: str | os.PathLike) -> None:
    """Writes one page for what `runs.curves.summarize_runs` returned: curves, and the settings that differ."""
    keys = sorted({key for run in runs for key in run["config"]})
    settings = [[key, *(run["config"].get(key) for run in runs)] for key in keys]
    header = ["Setting", *(run["name"] for run in runs)]
    differing = [row for row in settings if len(set(row[1:])) > 1]
    probed = [_probe_curves(run) for run in runs]
    with figures.style():
        sections = [
            Section("Runs", notes.warnings({run["name"]: run for run in runs}), _summary(runs)),
            Section("Training", figure=_panels(runs, [run["curves"] for run in runs], _TRAINING)),
        ]
        if any(probed):
            note = ["Over all heads of all layers, for the runs that set training.probe_every.", notes.TRANSMISSION]
            sections.append(Section("Attention", note, figure=_panels(runs, probed, _ATTENTION)))
        if differing:
            sections.append(Section("Settings that differ", table=[header, *differing]))
        sections.append(Section("All settings", table=[header, *settings], folded=True))
        write_page(Path(output), "Runs side by side", sections)


def _summary(runs: Sequence[Run]) -> Table:
    rows = [["Run", "Corpus", "Steps", "Last training loss", "Best validation loss"]]
    for run in runs:
        loss = run["curves"]["loss"]
        validation = run["curves"]["validation_loss"]["values"]
        last = [loss["steps"][-1], f"{loss['values'][-1]:.3f}"] if loss["steps"] else [0, "-"]
        rows.append([run["name"], run["corpus"]["description"], *last, f"{min(validation):.3f}" if validation else "-"])
    return rows


def _probe_curves(run: Run) -> dict[str, Any]:
    probes = run["probes"]
    return {name: {"steps": probes["steps"], "values": x} for name, x in probes["overall"].items()} if probes else {}


def _panels(runs: Sequence[Run], curves: Sequence[dict[str, Any]], names: Sequence[str]) -> Figure:
    figure, axes = figures.grid(math.ceil(len(names) / 3), 3, height=2.9, sharex=True)
    palette = figures.PALETTE
    styles: list[dict[str, Any]] = [
        {"color": palette[i % len(palette)], "linestyle": figures.LINE_STYLES[i // len(palette) % 4]}
        for i in range(len(runs))
    ]
    for unused in axes.flat[len(names) :]:
        unused.remove()
    for panel, name in zip(axes.flat, names, strict=False):
        for curve, style in zip(curves, styles, strict=True):
            if name in curve:
                figures.plot(panel, curve[name]["steps"], curve[name]["values"], **style)
        panel.set(title=figures.STATISTICS[name][0].replace("\n", " "), xlabel="Step")
        panel.tick_params(labelbottom=True)
        figures.set_scale(panel, figures.STATISTICS[name][1])
    labels = [figures.printable(run["name"][-45:]) for run in runs]
    figure.set_figheight(figure.get_figheight() + 0.07 * len(runs))
    figure.legend([Line2D([], [], **style) for style in styles], labels, loc="outside lower center", ncols=3)
    return figure
