"""From measurements to verdicts, by one rule for all claims."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from experiments.harness.table import spread


class Check(NamedTuple):
    """One thing that a claim predicts. `passed` is None if the seeds cannot tell."""

    prediction: str
    measured: str
    passed: bool | None
    is_control: bool = False


class Finding(NamedTuple):
    """`name` is a claim's number, or a word. `table` starts with its header, and each panel draws on one `Axes`."""

    name: int | str
    claim: str
    panels: Sequence[Callable[[Any], None]]
    checks: Sequence[Check] = ()
    text: str = ""
    table: Sequence[Sequence[object]] = ()
    published: str = ""
    given_verdict: str = ""

    @property
    def verdict(self) -> str:
        outcomes = {check.passed for check in self.checks if not (check.is_control and check.passed)}
        if not outcomes:
            return self.given_verdict
        if True in outcomes:
            return "holds" if len(outcomes) == 1 else "holds with conditions"
        return "fails" if False in outcomes else "not resolved at this scale"


def exceeds(first: Any, second: Any, by: float = 0.0) -> bool | None:
    """Whether Welch's 95% interval for the difference of means lies above `by`, below it, or around it.

    A single number has no error.
    """
    samples = [np.atleast_1d(x).astype(float) for x in (first, second)]
    errors = [(x.var(ddof=1) / len(x), len(x) - 1) for x in samples if len(x) > 1]
    gap, variance = samples[0].mean() - samples[1].mean() - by, sum(error for error, _ in errors)
    reach = 0.0
    if variance > 0:
        reach = stats.t.ppf(0.975, variance**2 / sum(error**2 / free for error, free in errors)) * variance**0.5
    return bool(gap > 0) if abs(gap) > reach else None


def above(prediction: str, first: Any, second: Any, style: str = ".1f", *, by: float = 0.0) -> Check:
    return Check(prediction, _against(first, second, style), exceeds(first, second, by))


def below(prediction: str, first: Any, second: Any, style: str = ".1f", *, within: float = 0.0) -> Check:
    """That `first` is under `second` + `within`."""
    return Check(prediction, _against(first, second, style), exceeds(second, first, -within))


def control(check: Check) -> Check:
    """A side condition, which can count against a claim but never for it."""
    return check._replace(is_control=True)


def similar(prediction: str, first: Any, second: Any, *, within: float) -> Check:
    sides = {exceeds(first, second, -within), exceeds(second, first, -within)}
    return Check(
        prediction, _against(first, second, ".1f"), False if False in sides else None if None in sides else True
    )


def _against(first: Any, second: Any, style: str) -> str:
    """A bare number is a threshold, which the prediction states."""
    return spread(first, style) + (f" against {spread(second, style)}" if np.ndim(second) else "")
