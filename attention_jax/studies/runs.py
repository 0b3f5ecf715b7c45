"""What a run's metrics say, as curves over its steps."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax.probes.names import in_layer_order, site_kind
from attention_jax.stats.reducers import histogram_edges
from attention_jax.training import read_metrics
from attention_jax.training.workdir import Workdir


def summarize_runs(workdirs: Sequence[str | os.PathLike]) -> list[dict[str, Any]]:
    """Each run's name, config, corpus, versions and `curves`. A study's folder stands for all the runs in it."""
    runs = [run for folder in map(Workdir, workdirs) for run in folder.study_runs() or [folder]]
    return [{"name": str(run.path), **run.record(), **curves(run.path)} for run in runs]


def curves(workdir: Path) -> dict[str, Any]:
    """{"curves": {metric: {"steps", "values"}}, "probes": ...}. In "probes", a statistic is [probed step, head]."""
    lines = read_metrics(workdir)
    result: dict[str, Any] = {"curves": {}, "probes": None}
    for name in ("loss", "validation_loss", "gradient_norm"):
        present = [line for line in lines if name in line]
        result["curves"][name] = {
            "steps": [line["step"] for line in present],
            "values": [line[name] for line in present],
        }
    if not (probed := [line for line in lines if "attention" in line]):
        return result
    sites = {}
    for site in in_layer_order(probed[0]["attention"]):
        series = {
            name: np.array([line["attention"][site][name] for line in probed], float)
            for name in probed[0]["attention"][site]
        }
        sites[site] = {name: x for name, x in series.items() if x.ndim == 2} | {
            "kind": site_kind(site),
            "median_logit_gradient": series["logit_gradient_quantiles"][..., 2],
            "histograms": series["logit_gradient_histogram"][[0, -1]].sum(axis=1),
        }
    result["probes"] = {
        "steps": [line["step"] for line in probed],
        "sites": sites,
        "overall": _over_sites(list(sites.values())),
        "histogram_edges": histogram_edges(),
    }
    return result


def _over_sites(sites: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Means over all heads of all layers, but for the gradient of all the W_Q together."""
    means = ("logit_std", "entropy", "saturated", "starved", "concentration")
    overall = {name: np.mean([site[name] for site in sites], axis=(0, 2)) for name in means}
    if "query_gradient" in sites[0]:
        overall["query_gradient"] = np.sqrt(np.sum([site["query_gradient"] ** 2 for site in sites], axis=(0, 2)))
    return overall | {"histograms": np.sum([site["histograms"] for site in sites], axis=0)}
