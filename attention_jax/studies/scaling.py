"""The main job: the same model trained with and without 1/√d, from the same seed and batches."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax import analysis
from attention_jax._io.storage import exclusive
from attention_jax.config.settings import to_settings
from attention_jax.data.corpus import Corpus, is_generated, load_corpus
from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from attention_jax.runs.curves import curves
from attention_jax.runs.workdir import FORMAT_VERSION, Workdir, versions
from attention_jax.training import Config, Diverged, train
from attention_jax.training.evaluation import score_validation

ARMS = {"scaled": "scaled_dot", "unscaled": "dot"}
MAX_SEEDS = 100
_EXAMPLE_WORDS = 10
_logger = logging.getLogger(__name__)
# With one seed, a gap smaller than this is not called a difference.
_SMALLEST_BLEU_GAP = 2.0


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


def scaling_findings(results: dict[str, Any]) -> list[str]:
    arms = results["arms"]
    findings = [
        f"The {arm} arm diverged at step {run['diverged_at']} with seed {run['seed']}, and is scored as it was before."
        for arm in arms
        for run in arms[arm]["runs"]
        if run["diverged_at"]
    ]
    if all(arm["bleu"] is not None for arm in arms.values()):
        findings.insert(0, _quality(arms["scaled"], arms["unscaled"], results))
    if all(run["probes"] for arm in arms.values() for run in arm["runs"]):
        findings += _attention(arms["scaled"], arms["unscaled"])
    return findings


def _quality(scaled: dict[str, Any], unscaled: dict[str, Any], results: dict[str, Any]) -> str:
    gap, seeds = scaled["bleu"] - unscaled["bleu"], len(scaled["runs"])
    if seeds == 1:
        noise, caveat = _SMALLEST_BLEU_GAP, "That is one seed, so its spread is unknown."
    else:
        from scipy.special import stdtrit  # Slow to import, and one seed does not need it.

        # The fewest degrees of freedom that Welch's interval can have, so that three seeds are not over-read.
        noise = stdtrit(seeds - 1, 0.975) * np.hypot(scaled["bleu_std"], unscaled["bleu_std"]) / np.sqrt(seeds)
        spreads = f"{scaled['bleu_std']:.1f} and {unscaled['bleu_std']:.1f}"
        caveat = f"Those are means of {seeds} seeds, with standard deviations {spreads}."
    verdict = (
        "makes no clear difference" if abs(gap) <= noise else f"{'costs' if gap > 0 else 'gains'} {abs(gap):.1f} BLEU"
    )
    return (
        f"On {results['corpus']['description']}, with heads of size {results['head_dim']}, removing the scale "
        f"{verdict}: {scaled['bleu']:.1f} with it and {unscaled['bleu']:.1f} without. {caveat}"
    )


def _attention(scaled: dict[str, Any], unscaled: dict[str, Any]) -> list[str]:
    def mean(arm: dict[str, Any], name: str, index: int) -> float:
        return float(np.mean([run["probes"]["overall"][name][index] for run in arm["runs"]]))

    def both(name: str, index: int, style: str) -> str:
        return (
            f"{mean(unscaled, name, index):{style}} without the scale and {mean(scaled, name, index):{style}} with it"
        )

    gradient = (
        f"The share of starved rows is {both('starved', 0, '.1%')}. The top tenth of rows' share of the squared "
        f"gradient at the logits is {both('concentration', 0, '.0%')}."
    )
    if "query_gradient" in scaled["runs"][0]["probes"]["overall"] and mean(scaled, "query_gradient", 0) > 0:
        ratio = mean(unscaled, "query_gradient", 0) / mean(scaled, "query_gradient", 0)
        verdict = "is larger without the scale, not smaller" if ratio > 1 else "is no larger without the scale"
        gradient = f"At that step the total gradient of W_Q {verdict}: {ratio:.3g} times the scaled arm's. {gradient}"
    transmission = []
    if not any(run["probes"]["older_starved_steps"] for arm in (scaled, unscaled) for run in arm["runs"]):
        transmission.append(
            "The median row's transmission of the gradient, which is 1 for a uniform row, starts at "
            f"{both('median_transmission', 0, '.2g')}, and ends at {both('median_transmission', -1, '.2g')}."
        )
    return [
        f"At the first step, a row's logits have a standard deviation of {both('logit_std', 0, '.3g')}. "
        f"The share of saturated rows is {both('saturated', 0, '.1%')}.",
        gradient,
        f"At the last probed step, the share of saturated rows is {both('saturated', -1, '.1%')}, and that of "
        f"starved rows {both('starved', -1, '.1%')}.",
        *transmission,
    ]
