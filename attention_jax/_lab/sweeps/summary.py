"""Compares a sweep's arms: their means over seeds with 95% intervals, and what those show, in sentences.

An arm is a combination of everything that is varied but the rate.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from attention_jax._lab.sweeps.grid import RATE, SEED, describe

Row = dict[str, Any]
Arm = dict[str, Any]
_MOST_NAMED = 8


def summarize_arms(rows: Sequence[Row], factors: Iterable[str], columns: Sequence[str]) -> list[Arm]:
    """Returns each arm at its best rate, with the means of `columns` there. The first arm is the baseline."""
    names = [name for name in factors if name not in (RATE, SEED)]
    groups = collections.defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in names)].append(row)
    arms = []
    baseline: list[Row] | None = None
    for levels, own in groups.items():
        labels = dict(zip(names, levels, strict=True))
        by_rate = _by_rate(own)
        points = [_point(rate, runs) for rate, runs in by_rate.items()]
        best = min(points, key=lambda point: (point["loss"] or {"mean": np.inf})["mean"])
        at_best = [row for row in by_rate[best["rate"]] if row["status"] != "failed"]
        arms.append(
            {
                "name": describe(labels) or "all runs",
                "labels": labels,
                "best_rate": best["rate"],
                "edge": _edge(points, best),
                "loss": best["loss"],
                "difference": None if baseline is None else _difference(at_best, baseline),
                "sensitivity": _sensitivity(by_rate),
                "means": {name: estimate([row[name] for row in at_best]) for name in columns},
                "rates": points,
                "folders": [row["folder"] for row in at_best],
            }
        )
        baseline = at_best if baseline is None else baseline
    return arms


def findings(arms: Sequence[Arm]) -> list[str]:
    """Returns a sentence on the baseline, and one on each of the best other arms."""
    baseline, *others = arms
    if baseline["loss"] is None:
        return []
    subject = f"The baseline, {baseline['name']}," if others else "The model"
    sentences = [f"{subject} has a validation loss of {_loss(baseline)}."]
    compared = sorted((arm for arm in others if arm["difference"]), key=lambda arm: arm["difference"]["mean"])
    sentences += [_comparison(arm) for arm in compared[:_MOST_NAMED]]
    if compared[_MOST_NAMED:]:
        sentences.append(f"The table has {len(compared) - _MOST_NAMED} more arms, whose loss is higher than these.")
    return sentences


def warnings(arms: Sequence[Arm], rows: Sequence[Row]) -> list[str]:
    sentences = []
    for edge, direction in (("lowest", "lower"), ("highest", "higher")):
        if names := [arm["name"] for arm in arms if arm["edge"] == edge]:
            sentences.append(
                f"The best rate is at the grid's edge, the {edge}, for {_listed(names)}. "
                f"A {direction} one may be better and change the comparison, so add one."
            )
    if len({row["seed"] for row in rows}) == 1:
        sentences.append("With one seed there are no intervals, and any gap may be noise. Use three or more.")
    if len({row["details"]["tokens_digest"] for row in rows if row["details"]}) > 1:
        sentences.append(
            "The arms differ in their text or their vocabulary, so their losses per token cannot all be compared."
        )
    if diverged := sum(row["status"] == "diverged" for row in rows):
        sentences.append(f"{diverged} of {len(rows)} runs diverged. Each counts in the means at its initial loss.")
    if failed := [row for row in rows if row["status"] == "failed"]:
        sentences.append(
            f"{len(failed)} of {len(rows)} runs failed and count in no mean. Running the sweep again retries them. "
            f"The first: {failed[0]['error']}"
        )
    return sentences


def margin_of_error(standard_error: float, seeds: int) -> float:
    """Returns the half-width of Student's 95% interval, on seeds - 1 degrees of freedom."""
    from scipy.special import stdtrit  # It is slow to import, and one seed does not need it.

    return float(stdtrit(seeds - 1, 0.975) * standard_error)


def estimate(values: Sequence[float | None]) -> dict[str, Any] | None:
    """Returns the "mean", its "margin" and the number of "seeds" of the values that there are. One has no margin."""
    known = np.array([x for x in values if x is not None], float)
    if not known.size:
        return None
    margin = margin_of_error(known.std(ddof=1) / np.sqrt(known.size), known.size) if known.size > 1 else None
    return {"mean": float(known.mean()), "margin": margin, "seeds": known.size}


def format_estimate(found: dict[str, Any] | None, style: str = ".3f") -> str:
    if found is None:
        return "-"
    margin = "" if found["margin"] is None else f" ± {found['margin']:{style.lstrip('+')}}"
    return f"{found['mean']:{style}}{margin}"


def _counted_loss(row: Row) -> float | None:
    """A run that diverged counts at its initial loss. Leaving it out would flatter the arm."""
    return row["initial_loss"] if row["status"] == "diverged" else row["validation_loss"]


def _by_rate(rows: Sequence[Row]) -> dict[float | None, list[Row]]:
    """The one key is None if the rate is not varied."""
    groups = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: row.get(RATE, 0)):
        groups[row.get(RATE)].append(row)
    return groups


def _point(rate: float | None, rows: Sequence[Row]) -> dict[str, Any]:
    statuses = collections.Counter(row["status"] for row in rows)
    losses = [loss for row in rows if (loss := _counted_loss(row)) is not None]
    counts = {status: statuses[status] for status in ("finished", "diverged", "failed")}
    return {"rate": rate, "loss": estimate(losses), "losses": losses, **counts}


def _edge(points: Sequence[dict[str, Any]], best: dict[str, Any]) -> str | None:
    """Returns "lowest" or "highest" if no rate beyond the best one has a result."""
    known = [point for point in points if point["loss"]]
    if len(points) < 2 or not known:
        return None
    return "lowest" if best is known[0] else "highest" if best is known[-1] else None


def _difference(rows: Sequence[Row], baseline: Sequence[Row]) -> dict[str, Any] | None:
    """Pairs the runs by seed, which decides the batches. Losses over other tokens cannot be compared."""
    if len({row["details"]["tokens_digest"] for row in (*rows, *baseline)}) > 1:
        return None
    theirs = {row["seed"]: _counted_loss(row) for row in baseline}
    pairs = [(_counted_loss(row), theirs.get(row["seed"])) for row in rows]
    return estimate([own - other for own, other in pairs if own is not None and other is not None])


def _sensitivity(by_rate: dict[float | None, list[Row]]) -> dict[str, Any] | None:
    """Returns the mean over rates of min(final loss, initial loss) - the best, for the seeds that have every rate.

    References:
        Wortsman et al. 2023, https://arxiv.org/abs/2309.14322
    """
    by_seed = collections.defaultdict(list)
    for rows in by_rate.values():
        for row in rows:
            if (loss := _counted_loss(row)) is not None:
                by_seed[row["seed"]].append(min(loss, row["initial_loss"]))
    whole = [losses for losses in by_seed.values() if len(losses) == len(by_rate) > 1]
    return estimate([float(np.mean(losses) - min(losses)) for losses in whole])


def _loss(arm: Arm) -> str:
    rate = "" if arm["best_rate"] is None else f" at its best rate, {arm['best_rate']:g}"
    return format_estimate(arm["loss"]) + rate


def _comparison(arm: Arm) -> str:
    difference = arm["difference"]
    if difference["margin"] is None:
        verdict = "cannot be judged from one seed"
    elif abs(difference["mean"]) <= difference["margin"]:
        verdict = "is not clearly different from the baseline"
    else:
        verdict = f"is {'better' if difference['mean'] < 0 else 'worse'} than the baseline"
    return f"{arm['name']} {verdict}: {_loss(arm)}. The difference is {format_estimate(difference, '+.3f')}."


def _listed(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return "; ".join(names[:_MOST_NAMED]) + more
