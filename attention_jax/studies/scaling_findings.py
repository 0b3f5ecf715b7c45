"""The scaling study's results, in sentences."""

from typing import Any, NamedTuple

import numpy as np

from attention_jax.sweeps import intervals


class _Quality(NamedTuple):
    """How the findings compare the arms on one task."""

    score: str
    unit: str
    preface: str
    digits: int
    higher_is_better: bool
    # With one seed, a gap of at most this is not called a difference.
    one_seed_margin: float
    after_divergence: str


_TRANSLATION = _Quality(
    score="bleu",
    unit="BLEU",
    preface="",
    digits=1,
    higher_is_better=True,
    one_seed_margin=2.0,
    after_divergence="is scored as it was before",
)
_LANGUAGE_MODELING = _Quality(
    score="loss",
    unit="nats per token",
    preface="the held-out loss is ",
    digits=3,
    higher_is_better=False,
    one_seed_margin=0.05,
    after_divergence="has no held-out loss",
)


def scaling_findings(results: dict[str, Any]) -> list[str]:
    """Returns sentences on the arms' quality, on any run that diverged, and on what the probes saw."""
    arms = results["arms"]
    quality = _LANGUAGE_MODELING if results["task"] == "language_modeling" else _TRANSLATION
    findings = [
        f"The {arm} arm diverged at step {run['diverged_at']} with seed {run['seed']}, and {quality.after_divergence}."
        for arm in arms
        for run in arms[arm]["runs"]
        if run["diverged_at"]
    ]
    if all(arm[quality.score] is not None for arm in arms.values()):
        findings.insert(0, _quality_finding(results, quality))
    if all(run["probes"] for arm in arms.values() for run in arm["runs"]):
        findings += _attention_findings(arms["scaled"], arms["unscaled"])
    return findings


def _quality_finding(results: dict[str, Any], quality: _Quality) -> str:
    arms = [results["arms"][arm] for arm in ("scaled", "unscaled")]
    scaled, unscaled = (arm[quality.score] for arm in arms)
    seeds = len(arms[0]["runs"])
    style = f".{quality.digits}f"
    if seeds == 1:
        margin = quality.one_seed_margin
        caveat = "That is one seed, so its spread is unknown."
    else:
        scaled_std, unscaled_std = (arm[f"{quality.score}_std"] for arm in arms)
        margin = _margin_of_error(scaled_std, unscaled_std, seeds)
        spreads = f"{scaled_std:{style}} and {unscaled_std:{style}}"
        caveat = f"Those are means of {seeds} seeds, with standard deviations {spreads}."
    cost = scaled - unscaled if quality.higher_is_better else unscaled - scaled
    if abs(cost) <= margin:
        verdict = "makes no clear difference"
    else:
        verdict = f"{'costs' if cost > 0 else 'gains'} {abs(cost):{style}} {quality.unit}"
    return (
        f"On {results['corpus']['description']}, with heads of size {results['head_dim']}, removing the scale "
        f"{verdict}: {quality.preface}{scaled:{style}} with it and {unscaled:{style}} without. {caveat}"
    )


def _margin_of_error(first_std: float, second_std: float, seeds: int) -> float:
    """Returns the half-width of a 95% interval for the difference of two means, each over `seeds` runs.

    This is deliberately wider than Welch's interval, so `scipy.stats.ttest_ind` cannot replace it. It has Welch's
    standard error, but always seeds - 1 degrees of freedom, the fewest that Welch's can have. Welch's estimate of them
    comes from the two variances, which two or three seeds give poorly.
    """
    return intervals.margin_of_error(np.hypot(first_std, second_std) / np.sqrt(seeds), seeds)


def _attention_findings(scaled: dict[str, Any], unscaled: dict[str, Any]) -> list[str]:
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
