"""A run's metrics, rearranged as curves over its steps."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax.probes.names import in_layer_order, site_kind
from attention_jax.runs.workdir import Workdir, read_metrics
from attention_jax.stats.reducers import histogram_edges


def summarize_runs(workdirs: Sequence[str | os.PathLike]) -> list[dict[str, Any]]:
    """Returns each run's name, record and `curves`. A study's folder stands for all the runs in it."""
    runs = [run for folder in map(Workdir, workdirs) for run in folder.study_runs() or [folder]]
    return [{"name": str(run.path), **run.record(), **curves(run.path)} for run in runs]


def curves(workdir: Path) -> dict[str, Any]:
    """Returns {"curves": {metric: {"steps", "values"}}, "probes": ..., "divergence": ...}.

    In "probes", a statistic is [probed step, head], and NaN at a step that was stored without it.
    """
    lines = read_metrics(workdir)
    result: dict[str, Any] = {"curves": {}}
    for name in ("loss", "validation_loss", "gradient_norm"):
        present = [line for line in lines if name in line]
        result["curves"][name] = {
            "steps": [line["step"] for line in present],
            "values": [line[name] for line in present],
        }
    probed = [line for line in lines if "attention" in line]
    result["probes"] = _probes(probed) if probed else None
    divergence = Workdir(workdir).divergence()
    # A run that was resumed may have passed the step at which it once diverged.
    is_past = divergence and lines and lines[-1]["step"] >= divergence["step"]
    return result | {"divergence": None if is_past else divergence}


def _probes(lines: list[dict[str, Any]]) -> dict[str, Any]:
    sites = {}
    for site in in_layer_order(lines[0]["attention"]):
        series = _series([line["attention"][site] for line in lines])
        medians = [name for name in ("logit_gradient", "transmission") if f"{name}_quantiles" in series]
        sites[site] = {name: x for name, x in series.items() if x.ndim == 2} | {
            "kind": site_kind(site),
            **{f"median_{name}": series[f"{name}_quantiles"][..., 2] for name in medians},
            "histograms": series["logit_gradient_histogram"][[0, -1]].sum(axis=1),
        }
    return {
        "steps": [line["step"] for line in lines],
        "sites": sites,
        "overall": _over_sites(list(sites.values())),
        "histogram_edges": histogram_edges(),
        "first_nonfinite": _first_nonfinite(lines),
        # A line without transmission holds the older measure of `starved`.
        "older_starved_steps": [
            line["step"] for line in lines if "transmission_quantiles" not in next(iter(line["attention"].values()))
        ],
    }


def _series(steps: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Stacks each of a site's statistics over the steps, with NaN where a step lacks it."""
    shapes = {name: np.shape(x) for step in steps for name, x in step.items()}
    return {
        name: np.array([step.get(name, np.full(shape, np.nan)) for step in steps], float)
        for name, shape in shapes.items()
    }


def _first_nonfinite(lines: list[dict[str, Any]]) -> dict[str, Any] | None:
    for line in lines:
        for site in in_layer_order(line["attention"]):
            if any(line["attention"][site].get("nonfinite", ())):
                return {"step": line["step"], "site": site}
    return None


def _over_sites(sites: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Combines all heads of all layers: by their mean, by the median for transmission, and by the norm for W_Q."""
    means = ("logit_std", "entropy", "saturated", "starved", "concentration")
    overall = {name: np.mean([site[name] for site in sites], axis=(0, 2)) for name in means}
    if "median_transmission" in sites[0]:
        overall["median_transmission"] = np.median([site["median_transmission"] for site in sites], axis=(0, 2))
    if "query_gradient" in sites[0]:
        overall["query_gradient"] = np.sqrt(np.sum([site["query_gradient"] ** 2 for site in sites], axis=(0, 2)))
    return overall | {"histograms": np.sum([site["histograms"] for site in sites], axis=0)}
