"""The folders of both studies, as format 1 wrote them, keep opening.

fixtures/studies_1 was written once, by commit 719de0a, and is kept without its figures. Never write it again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from attention_jax import training
from attention_jax._cli.main import main
from tests.commands import forbid_training, results_of

STORED = Path(__file__).parent / "fixtures/studies_1"


@pytest.mark.long
def test_a_scaling_study_keeps_its_settings_seeds_and_results(tmp_path, monkeypatch):
    study = shutil.copytree(STORED / "scaling", tmp_path / "study")
    forbid_training(monkeypatch)
    (study / "results.json").unlink()
    assert main(["study", "scaling", f"--workdir={study}"]) == 0
    for arm, then in results_of(STORED / "scaling")["arms"].items():
        now = results_of(study)["arms"][arm]
        assert [run["seed"] for run in now["runs"]] == [0, 1]
        for run, stored in zip(now["runs"], then["runs"], strict=True):
            assert {name: run["curves"][name] for name in stored["curves"]} == stored["curves"]
        assert (now["loss"], now["loss_std"]) == pytest.approx((then["loss"], then["loss_std"]))
        np.testing.assert_allclose(now["example"]["cross_attention"], then["example"]["cross_attention"], atol=1e-4)


@pytest.mark.long
def test_a_scaling_study_trains_on(tmp_path):
    study = shutil.copytree(STORED / "scaling", tmp_path / "study")
    assert main(["study", "scaling", f"--workdir={study}", "--seeds=1", "--set=training.steps=30"]) == 0
    for arm in ("scaled", "unscaled"):
        then = training.read_metrics(STORED / "scaling" / arm / "seed0")
        now = training.read_metrics(study / arm / "seed0")
        assert now[: len(then)] == then
        assert now[-1]["step"] == 30
        assert now[-1]["validation_loss"] < then[-1]["validation_loss"]


@pytest.mark.long
def test_a_saturation_studys_files_are_still_its_own_to_replace(tmp_path):
    study = shutil.copytree(STORED / "saturation", tmp_path / "study")
    assert main(["study", "saturation", f"--workdir={study}"]) == 0
    for name in ("results.json", "report.html"):
        assert (study / name).read_bytes() != (STORED / "saturation" / name).read_bytes()
