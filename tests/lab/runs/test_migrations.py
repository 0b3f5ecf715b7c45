"""What a release stored keeps its meaning, whatever later becomes of the defaults and the statistics."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from attention_jax import models, nn, probes, stats, sweeps, training
from attention_jax._cli.main import main
from attention_jax._lab.config.settings import from_settings
from attention_jax._lab.runs import fingerprints, migrations
from attention_jax._lab.runs.workdir import Workdir
from attention_jax._lab.sweeps import files
from attention_jax.loading import load
from attention_jax.models import ModelConfig
from tests.commands import forbid_training, report_of, results_of

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def later_defaults(monkeypatch):
    """Two keys that the first release lacked, and one that it had, get other defaults."""
    monkeypatch.setitem(training.TrainingConfig.__init__.__kwdefaults__, "z_loss", 0.5)
    monkeypatch.setitem(training.TrainingConfig.__init__.__kwdefaults__, "beta2", 0.5)
    monkeypatch.setitem(ModelConfig.__init__.__kwdefaults__, "parallel_residual", True)
    assert training.Config().model.parallel_residual


@pytest.mark.usefixtures("later_defaults")
def test_a_run_takes_no_later_default_for_a_key_that_it_lacks():
    run = FIXTURES / "format_1/transformer"
    assert "model.parallel_residual" not in json.loads((run / "run.json").read_bytes())["config"]
    assert not load(run).model.config.parallel_residual
    assert Workdir(run).settings()["training.z_loss"] == 0


@pytest.mark.usefixtures("later_defaults")
def test_a_stored_sweep_keeps_its_runs_under_later_defaults(tmp_path, monkeypatch):
    sweep = shutil.copytree(FIXTURES / "folders_1/sweep", tmp_path / "sweep")
    forbid_training(monkeypatch)
    assert main(["sweep", f"--workdir={sweep}", "--workers=0", "--vary=model.attention.scorer=scaled_dot"]) == 0
    assert results_of(sweep)["runs"][0]["folder"] == results_of(FIXTURES / "folders_1/sweep")["runs"][0]["folder"]


def test_a_later_default_is_another_run_but_changes_no_plan(tmp_path, request):
    before = files.run_folder(tmp_path, training.Config(), "text")
    files.write_plan(tmp_path, {"model.width": 64}, {}, 1)
    request.getfixturevalue("later_defaults")
    assert files.run_folder(tmp_path, training.Config(), "text") != before
    assert from_settings(files.read_plan(tmp_path)["config"]).training.beta2 == 0.98

    files.write_plan(tmp_path, {"model.width": 64}, {}, 1)
    assert files.read_plan(tmp_path)["config"]["training.beta2"] == 0.5


def as_format_1_had_it(site, heads, *, rows):
    """Gives these heads no gradient, and without `rows` no row either."""
    for name, values in site.items():
        is_backward = "gradient" in name or name in ("starved", "concentration", "transmission_quantiles")
        if is_backward or not rows:
            for head in heads:
                values[head] = np.zeros_like(values[head]).tolist()


def test_zeros_that_stood_for_not_measured_are_read_as_that(tmp_path):
    recording = shutil.copytree(FIXTURES / "folders_1/recording", tmp_path / "recording")
    stored = [json.loads(text) for text in (recording / "metrics.jsonl").read_text().splitlines()]
    for line in stored:
        site = line["attention"]["scaled"]
        line["attention"] = {name: json.loads(json.dumps(site)) for name in ("whole", "hidden", "empty")}
        as_format_1_had_it(line["attention"]["hidden"], range(len(site["rows"])), rows=True)
        as_format_1_had_it(line["attention"]["empty"], [0], rows=False)
    (recording / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in stored))

    lines = training.read_metrics(recording)
    whole, hidden, empty = lines[0]["attention"].values()
    assert whole == stored[0]["attention"]["whole"]
    assert (hidden["entropy"], hidden["starved"][0], hidden["gradient_rows"][0]) == (whole["entropy"], None, None)
    assert (empty["rows"][0], empty["entropy"], empty["transmission_quantiles"][0]) == (
        0,
        [None, *whole["entropy"][1:]],
        [None] * 5,
    )
    assert [migrations.metrics_line(line) for line in lines] == lines
    assert probes.diagnose({line["step"]: line["attention"] for line in lines}).alarms == []
    assert "No alarm" in report_of(recording)


def test_a_dead_head_among_others_stays_one():
    site = {"rows": [9, 9], "gradient_rows": [0, 9], "nonfinite_gradient": [0, 0], "starved": [0, 0]}
    assert migrations.sites({"a": site})["a"] == site | {"nonfinite_gradient": [None, 0], "starved": [None, 0]}


def test_a_study_of_the_first_release_is_completed():
    stored = results_of(FIXTURES / "studies_1/scaling")
    series = stored["arms"]["scaled"]["runs"][0]["probes"]["sites"]["encoder.blocks.0.self_attention"]
    series["rows"][-1][0] = 0
    results = migrations.study_results(stored)
    probed = results["arms"]["scaled"]["runs"][0]["probes"]
    assert (results["task"], probed["older_starved_steps"]) == ("translation", probed["steps"])
    entropy = probed["sites"]["encoder.blocks.0.self_attention"]["entropy"]
    assert entropy == [*series["entropy"][:-1], [None, *series["entropy"][-1][1:]]]


@pytest.mark.long
def test_a_sweep_measures_a_run_again_whose_means_held_such_zeros(tiny_config, tmp_path, monkeypatch):
    config = tiny_config(model__attention__window=0, training__probe_every=6)
    (row,) = sweeps.sweep(config, tmp_path, {}, scores=False)["runs"]
    (tmp_path / row["folder"] / "outcome.json").write_text('{"values": {"entropy": 0.1}, "seconds": 1}')
    forbid_training(monkeypatch)
    (again,) = sweeps.sweep(config, tmp_path, {}, scores=False)["runs"]
    cross = training.read_metrics(tmp_path / row["folder"])[-1]["attention"]["decoder.blocks.0.cross_attention"]
    assert again["entropy"] == pytest.approx(np.mean(cross["entropy"]))


@pytest.mark.parametrize(
    ("ours", "module"),
    [(nn.AttentionSpec, "nn.spec"), (stats.RowStats, "stats.row_sums"), (models.ModelConfig, "models.config")],
)
def test_a_class_of_ours_has_the_digest_that_it_had_before_it_moved(ours, module):
    released = ["2 items", repr(f"attention_jax.{module}"), repr(ours.__name__)]
    digest = hashlib.sha256("\n".join(released).encode()).hexdigest()[:16]
    assert fingerprints.of_code(ours).endswith(digest)
