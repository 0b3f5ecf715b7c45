"""A sweep's tables and sentences, from rows that are made by hand."""

import numpy as np
import pytest
from scipy import stats

from attention_jax._lab.sweeps import summary
from attention_jax._lab.sweeps.grid import RATE

# The losses of three seeds at each rate. Every run starts at 6, and None is a divergence.
LOSSES = {
    "base": {0.1: [3.0, 3.5, 4.0], 0.2: [2.0, 2.5, 3.0], 0.4: [7.0, None, 5.0]},
    "better": {0.1: [3.0, 3.5, 4.0], 0.2: [2.5, 3.0, 3.5], 0.4: [1.8, 2.31, 2.79]},
    "alike": {0.1: [2.4, 2.0, 3.0], 0.2: [3.0, 3.0, 3.0], 0.4: [4.0, 4.0, 4.0]},
}


def rows():
    return [
        {"arm": arm, RATE: rate, "seed": seed, "validation_loss": loss, "initial_loss": 6.0, "folder": ""}
        | {"status": "finished" if loss else "diverged", "details": {"tokens_digest": "a"}, "error": None}
        for arm, by_rate in LOSSES.items()
        for rate, losses in reversed(by_rate.items())
        for seed, loss in enumerate(losses)
    ]


def arms_of(rows):
    return summary.summarize_arms(rows, ["arm", RATE], [])


def test_intervals_are_those_of_scipy():
    base, better, _ = arms_of(rows())
    for found, test in (
        (base["loss"], stats.ttest_1samp(LOSSES["base"][0.2], 0)),
        (better["difference"], stats.ttest_rel(LOSSES["better"][0.4], LOSSES["base"][0.2])),
    ):
        interval = (found["mean"] - found["margin"], found["mean"] + found["margin"])
        assert interval == pytest.approx(tuple(test.confidence_interval()))


def test_a_divergence_counts_at_its_initial_loss_and_sensitivity_caps_every_loss():
    base, *_ = arms_of(rows())
    assert base["rates"][-1]["losses"] == [7, 6, 5]
    assert base["sensitivity"]["mean"] == pytest.approx(np.mean([11 / 3 - 2, 12 / 3 - 2.5, 12 / 3 - 3]))


def test_the_sentences():
    arms = arms_of(rows())
    assert [(arm["best_rate"], arm["edge"]) for arm in arms] == [(0.2, None), (0.4, "highest"), (0.1, "lowest")]
    first, second, third = summary.findings(arms)
    assert first == "The baseline, arm=base, has a validation loss of 2.500 ± 1.242 at its best rate, 0.2."
    assert second.startswith("arm=better is better than the baseline")
    assert third.startswith("arm=alike is not clearly different")
    lowest, highest, diverged = summary.warnings(arms, rows())
    assert "the lowest, for arm=alike." in lowest
    assert "the highest, for arm=better." in highest
    assert diverged.startswith("1 of 27 runs diverged")


def test_a_failed_run_counts_in_no_mean_and_leaves_an_edge():
    failed = {"status": "failed", "validation_loss": None, "initial_loss": None, "details": None, "error": "why"}
    changed = [
        row | failed if row["arm"] == "base" and (row[RATE] == 0.4 or row["seed"] == 0) else row for row in rows()
    ]
    base, better, _ = arms_of(changed)
    assert (base["loss"]["mean"], base["edge"], base["sensitivity"]) == (2.75, "highest", None)
    assert better["difference"]["seeds"] == 2
    assert better["difference"]["mean"] == pytest.approx(-0.2)


def test_losses_over_other_tokens_are_not_compared():
    changed = [row | {"details": {"tokens_digest": "b"}} if row["arm"] == "better" else row for row in rows()]
    arms = arms_of(changed)
    assert [arm["difference"] is None for arm in arms] == [True, True, False]
    assert any("cannot all be compared" in sentence for sentence in summary.warnings(arms, changed))
