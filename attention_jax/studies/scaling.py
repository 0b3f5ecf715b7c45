"""The scaling study: the same model trained with and without 1/√d, from the same seed and batches."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from attention_jax._io.storage import local_path, to_json, write_atomically
from attention_jax.config.settings import as_given, to_settings
from attention_jax.data.corpus import is_generated
from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from attention_jax.runs import migrations, ownership
from attention_jax.runs.curves import curves
from attention_jax.runs.workdir import Workdir, versions
from attention_jax.studies.examples import traced_example
from attention_jax.studies.scaling_findings import scaling_findings
from attention_jax.sweeps import grid, trials
from attention_jax.training import Config
from attention_jax.training.tasks import Task, load_task

ARMS = {"scaled": {"model.attention.scorer": "scaled_dot"}, "unscaled": {"model.attention.scorer": "dot"}}
MAX_SEEDS = 100
_DEFAULT_PROBE_EVERY = 25
_PLAN = "study.json"
_IDENTITY = {"study": "scaling", "format_version": migrations.FORMAT_VERSION}


def scaling_study(config: Config, workdir: str | os.PathLike, *, seeds: int = 1) -> dict[str, Any]:
    """Trains a model with the scores q·k/√d and again with q·k, and compares their quality and their attention.

    A run that diverges does not stop the study. It has no loss; a translator is scored as it was just before.

    Args:
        config: The settings of both arms. The model must have attention, and its scorer must be "scaled_dot". If
            `training.probe_every` is not set, every 25th step is probed.
        workdir: Each run goes to workdir/ARM/seedN. Call the function again to resume.
        seeds: How many seeds to train each arm with, from `training.seed` up; at most 100.

    Returns:
        What `attention-jax study scaling` writes to results.json. "findings" is the comparison in sentences. "arms"
        has, for "scaled" and "unscaled": the means over seeds of "bleu" and "chrf" (greedy, on held-out sentences) and
        of "loss" (on the same, in nats per token); their standard deviations, such as "bleu_std"; "runs", with each
        seed's curves and probes; and one "example" with its attention. For a language model, "task" is
        "language_modeling", and "perplexity", "nats_per_character" and "bits_per_byte" replace "bleu" and "chrf".

    References:
        Vaswani et al. 2017, https://arxiv.org/abs/1706.03762
    """
    _check_arguments(config, seeds)
    folder = local_path(workdir)
    task = load_task(config)
    probed = grid.with_training(config, probe_every=config.training.probe_every or _DEFAULT_PROBE_EVERY)
    vary = {grid.SEED: grid.read_seeds(seeds, config.training.seed), "arm": ARMS}
    cells = grid.expand(as_given(probed), grid.read_factors(vary))
    arms: dict[str, Any] = {arm: {"runs": []} for arm in ARMS}
    with ownership.claim(folder, "scaling", writes_results=False):
        for cell in cells:
            assert cell.config is not None
            seed, arm = cell.labels.values()
            directory = Workdir(folder).study_run(arm, seed)
            if cell is cells[0]:
                # A study that is refused must leave its number of seeds as it was.
                directory.check_resumable(cell.config, task.corpus)
                write_atomically(folder / _PLAN, to_json(_IDENTITY | {"seeds": seeds}))
            run, translator = _train_and_score(task, cell.config, directory, f"{arm}, seed {seed}")
            arms[arm]["runs"].append(run)
            if "example" not in arms[arm]:
                is_scored = all(run[name] is not None for name in task.score_names)
                arms[arm]["example"] = traced_example(translator, task.corpus) if is_scored else None
    for arm in ARMS:
        arms[arm] = _mean_and_spread(arms[arm]["runs"], ("loss", *task.score_names)) | arms[arm]
    results = {
        **_IDENTITY,
        "task": task.name,
        "corpus": {"description": task.corpus.description, "generated": is_generated(config.data)},
        "head_dim": config.model.head_size,
        "arms": arms,
        "config": to_settings(config),
        "versions": versions(),
    }
    return {"findings": scaling_findings(results)} | results


def stored_seeds(folder: Path) -> int:
    """Returns how many seeds the study in this folder was last run with, and 1 for a new one."""
    try:
        return int(json.loads((folder / _PLAN).read_bytes())["seeds"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return migrations.study_seeds(folder)


def _check_arguments(config: Config, seeds: int) -> None:
    if jax.process_count() > 1:
        raise InputError(f"a study runs in one process, but these devices belong to {jax.process_count()}")
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds must be from 1 to {MAX_SEEDS}, got {seeds}")
    if config.model.attention.scorer != "scaled_dot":
        raise InputError("the study sets model.attention.scorer itself, so leave it at 'scaled_dot'")
    if not config.model.has_attention:
        raise InputError("model.architecture 'rnn_none' has no attention to scale")


def _train_and_score(task: Task, config: Config, directory: Workdir, label: str) -> tuple[dict[str, Any], Translator]:
    run = trials.train_or_open(task, config, directory, label)
    outcome = {"seed": config.training.seed, "diverged_at": run.diverged_at, "loss": trials.final_loss(run)}
    return outcome | trials.task_scores(task, run) | curves(directory.path), run.translator


def _mean_and_spread(runs: list[dict[str, Any]], names: Sequence[str]) -> dict[str, float | None]:
    summary: dict[str, float | None] = {}
    for name in names:
        values = [run[name] for run in runs]
        summary[name] = None if None in values else float(np.mean(values))
        summary[f"{name}_std"] = None if None in values or len(values) < 2 else float(np.std(values, ddof=1))
    return summary
