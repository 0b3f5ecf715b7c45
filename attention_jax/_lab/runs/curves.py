"""Reads a run's metrics.jsonl as curves over its steps, which is the form that reports draw."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax._core.stats.reducers import histogram_edges
from attention_jax._lab.runs import migrations
from attention_jax._lab.runs.metrics_log import read_log
from attention_jax._lab.runs.workdir import Workdir
from attention_jax._probe.history import BySite, stack, to_host
from attention_jax._probe.names import site_kind
from attention_jax.errors import InputError

STANDARD_CURVES = ("loss", "validation_loss", "gradient_norm")
# How the heads of all layers, [steps, heads], are combined.
_OVER_HEADS: dict[str, Any] = {
    **dict.fromkeys(("logit_std", "entropy", "saturated", "starved", "concentration", "first_key_excess"), np.nanmean),
    "max_logit": np.nanmax,
    "median_transmission": np.nanmedian,
    "query_gradient": lambda x, axis: np.sqrt(np.nanmean(x**2, axis) * np.isfinite(x).sum(axis)),
}


def summarize_runs(workdirs: Sequence[str | os.PathLike]) -> list[dict[str, Any]]:
    """Returns each run's name, record and `curves`. The folder of a study or a sweep stands for all its runs.

    A recording's record has no "config" and no "corpus".
    """
    runs = [run for folder in map(Workdir, workdirs) for run in folder.study_runs() or folder.sweep_runs() or [folder]]
    records = [run.recording.record() if run.recording.exists() else run.record() for run in runs]
    return [{**record, "name": str(run.path), **curves(run.path)} for run, record in zip(runs, records, strict=True)]


def curves(workdir: Path) -> dict[str, Any]:
    """Returns {"curves": {metric: {"steps", "values"}}, "probes": ..., "divergence": ...}.

    A curve has None for a value that was not finite. In "probes", a statistic is [probed step, head], and NaN at a step
    that was stored without it.
    """
    directory = Workdir(workdir)
    scalars, attention = _read(directory.metrics)
    result: dict[str, Any] = {"curves": {}}
    for name, by_step in scalars.items():
        steps = sorted(by_step)
        result["curves"][name] = {"steps": steps, "values": [by_step[step] for step in steps]}
    result["probes"] = _probes(attention) if attention else None
    divergence = directory.divergence() if directory.holds_run() else None
    # A run that was resumed may have passed the step at which it once diverged.
    is_past = divergence and any(step >= divergence["step"] for step in scalars["loss"])
    return result | {"divergence": None if is_past else divergence}


def _read(path: Path) -> tuple[dict[str, dict[int, float | None]], dict[int, BySite]]:
    """Returns {scalar: {step: value}} and {step: statistics}. Lines with the same step add to each other."""
    scalars: dict[str, dict[int, float | None]] = {name: {} for name in STANDARD_CURVES}
    attention: dict[int, BySite] = {}
    for number, line in read_log(path):
        step = line.pop("step")
        try:
            for site, statistics in to_host(line.pop("attention", {})).items():
                attention.setdefault(step, {}).setdefault(site, {}).update(statistics)
            for name, value in line.items():
                if not isinstance(value, int | float | None):
                    raise InputError(f"{name} must be a number, but is {value!r:.60}")
                scalars.setdefault(name, {})[step] = value
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return scalars, attention


def _probes(attention: dict[int, BySite]) -> dict[str, Any]:
    steps = sorted(attention)
    sites: dict[str, dict[str, Any]] = {}
    for site, series in stack([attention[step] for step in steps]).items():
        sites[site] = {name: x for name, x in series.items() if x.ndim == 2} | {"kind": site_kind(site)}
        if "logit_gradient_histogram" in series:
            sites[site]["histograms"] = np.nansum(series["logit_gradient_histogram"][[0, -1]], axis=1)
    return {
        "steps": steps,
        "sites": sites,
        "overall": _over_sites(list(sites.values())),
        "histogram_edges": histogram_edges(),
        "first_nonfinite": _first_nonfinite(steps, sites),
        "older_starved_steps": [x for x in steps if any(map(migrations.has_older_starved, attention[x].values()))],
    }


def _first_nonfinite(steps: list[int], sites: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    for index, step in enumerate(steps):
        for site, series in sites.items():
            if "nonfinite" in series and (series["nonfinite"][index] > 0).any():
                return {"step": step, "site": site}
    return None


def _over_sites(sites: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Combines the heads of all layers that have a statistic."""
    overall = {}
    with warnings.catch_warnings():
        # A step at which no head has the statistic is meant to give NaN.
        warnings.simplefilter("ignore", RuntimeWarning)
        for name, combine in _OVER_HEADS.items():
            if series := [site[name] for site in sites if name in site]:
                overall[name] = combine(np.concatenate(series, axis=1), axis=1)
    if histograms := [site["histograms"] for site in sites if "histograms" in site]:
        overall["histograms"] = np.sum(histograms, axis=0)
    return overall
