"""The scaling study's guards, its findings and its handling of divergence. tests/cli runs a whole study."""

import numpy as np
import pytest
from scipy import stats

from attention_jax import report, studies
from attention_jax._lab.studies.scaling import scaling_findings
from attention_jax.errors import InputError


def quality_finding(scaled, unscaled, score="bleu", task="translation"):
    """The finding for arms with these scores, one for each seed."""

    def arm(scores):
        runs = [{"seed": seed, "diverged_at": None, "probes": None} for seed in range(len(scores))]
        spread = np.std(scores, ddof=1) if len(scores) > 1 else None
        return {score: np.mean(scores), f"{score}_std": spread, "runs": runs}

    arms = {"scaled": arm(scaled), "unscaled": arm(unscaled)}
    (finding,) = scaling_findings({"arms": arms, "corpus": {"description": "a corpus"}, "head_dim": 8, "task": task})
    return finding


@pytest.mark.parametrize(
    ("scaled", "unscaled", "verdict"),
    [
        ([30], [28.1], "makes no clear difference"),
        ([30], [27.9], "costs 2.1 BLEU"),
        ([30], [32.1], "gains 2.1 BLEU"),
        # The margin is 4.303 · √((1² + 2²) / 3) = 5.555.
        ([29, 30, 31], [22.5, 24.5, 26.5], "makes no clear difference"),
        ([29, 30, 31], [22.4, 24.4, 26.4], "costs 5.6 BLEU"),
    ],
)
def test_a_gap_counts_only_beyond_the_margin(scaled, unscaled, verdict):
    assert f"removing the scale {verdict}:" in quality_finding(scaled, unscaled)


@pytest.mark.parametrize(
    ("scaled", "unscaled", "verdict"),
    [
        ([3.0], [3.04], "makes no clear difference"),
        ([3.0], [3.06], "costs 0.060 nats per token"),
        ([3.0], [2.9], "gains 0.100 nats per token"),
        # The margin is 4.303 · √((0.1² + 0.1²) / 3) = 0.351.
        ([2.9, 3.0, 3.1], [3.2, 3.3, 3.4], "makes no clear difference"),
    ],
)
def test_for_a_language_model_a_higher_loss_is_a_cost(scaled, unscaled, verdict):
    assert f"removing the scale {verdict}:" in quality_finding(scaled, unscaled, "loss", task="language_modeling")


def test_the_margin_is_wider_than_welchs():
    scaled = [29, 30, 31]
    unscaled = [26, 27, 28]
    assert stats.ttest_ind(scaled, unscaled, equal_var=False).pvalue < 0.05
    assert "no clear difference" in quality_finding(scaled, unscaled)


@pytest.mark.parametrize(
    ("changes", "seeds", "message"),
    [
        ({}, 0, "seeds must be from 1 to 100"),
        ({}, 101, "seeds must be from 1 to 100"),
        ({"model__attention__scorer": "dot"}, 1, "leave it at 'scaled_dot'"),
        ({"model__architecture": "rnn_none"}, 1, "no attention to scale"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(tiny_config, tmp_path, changes, seeds, message):
    with pytest.raises(InputError, match=message):
        studies.scaling_study(tiny_config(**changes), tmp_path / "study", seeds=seeds)
    assert not (tmp_path / "study").exists()


def test_a_single_runs_folder_is_refused(tiny_config, run_copy):
    with pytest.raises(InputError, match="holds a training run"):
        studies.scaling_study(tiny_config(), run_copy)


@pytest.mark.long
def test_a_run_that_diverges_is_reported(tiny_config, tmp_path):
    results = studies.scaling_study(tiny_config(training__learning_rate=1e30), tmp_path)
    report.write_scaling_report(results, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for name, arm in results["arms"].items():
        assert arm["loss"] is None
        assert f"The {name} arm diverged at step {arm['runs'][0]['diverged_at']} with seed 0" in page
