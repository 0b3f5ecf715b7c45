"""The main job: the same model trained with and without 1/√d, from the same seed and batches."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax import analysis
from attention_jax.data.corpus import Corpus, is_generated, load_corpus
from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from attention_jax.storage import exclusive
from attention_jax.studies.findings import scaling_findings
from attention_jax.studies.runs import curves
from attention_jax.training import Config, Diverged, train
from attention_jax.training.evaluation import score_validation
from attention_jax.training.provenance import FORMAT_VERSION, versions
from attention_jax.training.settings import to_settings
from attention_jax.training.workdir import Workdir

ARMS = {"scaled": "scaled_dot", "unscaled": "dot"}
MAX_SEEDS = 100
_EXAMPLE_WORDS = 10
_logger = logging.getLogger(__name__)


def scaling_study(config: Config, workdir: str | os.PathLike, *, seeds: int = 1) -> dict[str, Any]:
    """Trains both arms for `seeds` seeds, from `training.seed` up, in workdir/ARM/seedN. Run it again to resume.

    Each of the result's "arms" has "bleu" (greedy, on held-out sentences) and "loss" (on the same, in nats per token)
    as means over seeds, their standard deviations, each seed's run, and one example with its attention. A run that
    diverges is a result: it is scored as it was just before, and has no loss.
    """
    _check(config, seeds)
    folder, corpus = Path(workdir), load_corpus(config.data)
    if Workdir(folder).holds_run():
        raise InputError(f"{folder} holds a single run; choose another work directory")
    plan = {
        (arm, seed): (_arm_config(config, scorer, seed), Workdir(folder).study_run(arm, seed).path)
        for seed in range(config.training.seed, config.training.seed + seeds)
        for arm, scorer in ARMS.items()
    }
    arms: dict[str, Any] = {arm: {"runs": []} for arm in ARMS}
    with exclusive(folder):
        for (arm, seed), (arm_config, path) in plan.items():
            run, translator = _train_and_score(arm_config, path, corpus, f"{arm}, seed {seed}")
            arms[arm]["runs"].append(run)
            if "example" not in arms[arm]:
                arms[arm]["example"] = None if run["bleu"] is None else _example(translator, corpus)
    for arm in ARMS:
        arms[arm] = _mean_and_spread(arms[arm]["runs"]) | arms[arm]
    results = {
        "study": "scaling",
        "format_version": FORMAT_VERSION,
        "corpus": {"description": corpus.description, "generated": is_generated(config.data)},
        "head_dim": config.model.head_size,
        "arms": arms,
        "config": to_settings(config),
        "versions": versions(),
    }
    return {"findings": scaling_findings(results)} | results


def _check(config: Config, seeds: int) -> None:
    if not 1 <= seeds <= MAX_SEEDS:
        raise InputError(f"seeds must be from 1 to {MAX_SEEDS}, got {seeds}")
    if config.model.attention.scorer != "scaled_dot":
        raise InputError("the study sets model.attention.scorer itself, so leave it at 'scaled_dot'")
    if not config.model.has_attention:
        raise InputError("model.architecture 'rnn_none' has no attention to scale")


def _arm_config(config: Config, scorer: str, seed: int) -> Config:
    model = dataclasses.replace(config.model, attention=dataclasses.replace(config.model.attention, scorer=scorer))
    training = dataclasses.replace(config.training, seed=seed, probe_every=config.training.probe_every or 25)
    return dataclasses.replace(config, model=model, training=training)


def _train_and_score(config: Config, path: Path, corpus: Corpus, label: str) -> tuple[dict[str, Any], Translator]:
    run: dict[str, Any] = {"seed": config.training.seed, "diverged_at": None, "bleu": None, "chrf": None}
    try:
        translator = train(config, path, label=label)
    except Diverged as error:
        _logger.warning("%s: %s", label, error)
        translator, run["diverged_at"] = error.translator, error.step
    try:
        run |= score_validation(translator, corpus)
    except FloatingPointError as error:
        _logger.warning("%s: %s", label, error)
    run |= curves(path)
    run["loss"] = None if run["diverged_at"] else run["curves"]["validation_loss"]["values"][-1]
    return run, translator


def _mean_and_spread(runs: list[dict[str, Any]]) -> dict[str, float | None]:
    summary: dict[str, float | None] = {}
    for name in ("bleu", "loss", "chrf"):
        values = [run[name] for run in runs]
        summary[name] = None if None in values else float(np.mean(values))
        summary[f"{name}_std"] = None if None in values or len(values) < 2 else float(np.std(values, ddof=1))
    return summary


def _example(translator: Translator, corpus: Corpus) -> dict[str, Any]:
    """The first held-out sentence of a readable length. Both arms read its reference, so their maps share axes."""
    pairs = zip(corpus.validation.sources, corpus.validation.targets, strict=True)
    source, reference = min(pairs, key=lambda pair: abs(len(pair[0].split()) - _EXAMPLE_WORDS))
    (trace,) = analysis.trace(translator, [source], [reference])
    return {
        "source": source,
        "reference": reference,
        "translation": translator.translate([source], beam=1)[0],
        "source_tokens": trace.source,
        "target_tokens": trace.outputs,
        "cross_attention": trace.maps["cross"].mean(axis=1),
    }
