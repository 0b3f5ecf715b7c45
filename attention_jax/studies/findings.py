"""The scaling study's result in words, computed from its numbers."""

from typing import Any

import numpy as np

# With one seed, a gap smaller than this is not called a difference.
_SMALLEST_BLEU_GAP = 2.0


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
