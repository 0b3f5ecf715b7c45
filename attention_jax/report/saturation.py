"""The saturation study's report."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from attention_jax.report import figures, notes
from attention_jax.report.page import Section, Table, provenance, write_page

_FORWARD = {
    "logit_std": ("Standard deviation of logits", "log"),
    "median_effective_keys": ("Effective keys of 64, median", "linear"),
    "wide_entropy": ("Entropy among 4,096 keys", "linear"),
    "median_jacobian_norm": ("Jacobian norm, median", "log"),
}
_BACKWARD = {
    "kernel_gradient": ("Total gradient of W_Q", "log"),
    "median_query_gradient": ("One row's query gradient", "log"),
    "starved": ("Starved rows", "share"),
    "concentration": ("Concentration", "share"),
}


def write_saturation_report(results: dict[str, Any], workdir: str | os.PathLike) -> None:
    """Writes workdir/report.html, and its figures in workdir/figures, from what `saturation_study` returned."""
    config = results["config"]
    folder = Path(workdir)
    method = (
        f"At each head size d: {config['rows']:,} queries, each among {config['keys']} keys, with standard normal "
        "components, and a standard normal gradient at the weights. Nothing is trained."
    )
    backward = (
        "One row's gradient is the median over rows, with the middle half shaded. Concentration is the share of the "
        "squared gradient in the top tenth of rows."
    )
    claims = [["", "Claim", "Verdict", "Measured"], *(list(claim.values()) for claim in results["claims"])]
    with figures.style():
        sections = [
            Section("Seven claims", [method], claims),
            Section("Forward", figure=_against_size(results, _FORWARD), name="saturation_forward"),
            Section(
                "Backward",
                [backward, notes.TRANSMISSION],
                figure=_against_size(results, _BACKWARD),
                name="saturation_backward",
            ),
            *provenance(results),
        ]
        write_page(
            folder / "report.html", "What 1/√d does at initialization", sections, figures_folder=folder / "figures"
        )


def summary_table(results: dict[str, Any]) -> Table:
    return [
        ["", "Verdict", "Claim"],
        *([claim["number"], claim["verdict"], claim["claim"]] for claim in results["claims"]),
    ]


def _against_size(results: dict[str, Any], panels: dict[str, tuple[str, str]]) -> Figure:
    figure, (axes,) = figures.grid(1, len(panels))
    dims = results["head_dims"]
    for panel, (name, (title, scale)) in zip(axes, panels.items(), strict=True):
        for arm, color in figures.ARM_COLORS.items():
            figures.plot(panel, dims, results["arms"][arm][name], color=color, label=arm)
            if name == "median_query_gradient":
                quantiles = np.array(results["arms"][arm]["query_gradient_quantiles"])
                panel.fill_between(dims, quantiles[:, 1], quantiles[:, 3], color=color, alpha=0.15, linewidth=0)
        panel.set(title=title, xlabel="Head size d", xscale="log")
        panel.set_xticks(dims, map(str, dims))
        figures.set_scale(panel, scale)
        panel.minorticks_off()
    axes[0].legend()
    return figure
