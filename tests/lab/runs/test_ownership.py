"""No command replaces a file that it did not write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from attention_jax import runs, training
from attention_jax._cli.main import main
from attention_jax._lab.runs import ownership
from attention_jax.errors import InputError
from tests.commands import results_of, tree_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
FINISHED = {"probe": "folders_1", "sweep": "folders_1", "scaling": "studies_1", "saturation": "studies_1"}
COMMANDS = {
    "train": ["train", "--config=transformer_tiny"],
    "scaling": ["study", "scaling"],
    "saturation": ["study", "saturation"],
    "sweep": ["sweep", "--config=transformer_tiny", "--seeds=2"],
}


@pytest.fixture(autouse=True)
def _no_global_settings(monkeypatch):
    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in ("tokenizer.model", "metrics.jsonl", "run.json", "checkpoints/5/weights")),
        *(
            (x, name)
            for x in ("scaling", "saturation", "sweep")
            for name in ("results.json", "report.html", "figures/a.png")
        ),
        ("sweep", "results.csv"),
        ("sweep", "sweep.json"),
        ("sweep", "runs/mine"),
    ],
)
def test_a_users_file_is_never_replaced(tmp_path, capsys, command, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    before = tree_of(tmp_path)
    assert main([*COMMANDS[command], f"--workdir={tmp_path}"]) == 2
    assert name.partition("/")[0] in capsys.readouterr().err
    assert tree_of(tmp_path) == before


@pytest.mark.parametrize("command", ["scaling", "saturation", "sweep"])
def test_a_run_is_closed_to_other_work(run_copy, capsys, command):
    assert main([*COMMANDS[command], f"--workdir={run_copy}"]) == 2
    assert "holds a training run" in capsys.readouterr().err
    with pytest.raises(InputError, match="holds a training run"):
        runs.Recorder(run_copy)


def test_nothing_is_written_through_a_link(tiny_config, run_copy, tmp_path):
    shutil.move(run_copy / "metrics.jsonl", tmp_path / "target")
    (run_copy / "metrics.jsonl").symlink_to(tmp_path / "target")
    with pytest.raises(InputError, match="is a link"):
        training.train(tiny_config(training__steps=8), run_copy)


def test_the_log_outlives_its_checkpoints(tiny_config, run_copy):
    log = (run_copy / "metrics.jsonl").read_bytes()
    shutil.rmtree(run_copy / "checkpoints")
    training.train(tiny_config(), run_copy)
    assert (run_copy / "replaced/1/metrics.jsonl").read_bytes() == log


def test_a_backslash_is_refused_before_training(tiny_config, tmp_path):
    with pytest.raises(InputError, match="backslash"):
        training.train(tiny_config(), tmp_path / "a\\b")
    assert not list(tmp_path.iterdir())


def test_a_run_that_failed_before_its_first_step_gives_way(tiny_config, tmp_path):
    with pytest.raises(InputError, match="implementation 'cudnn'"):
        training.train(tiny_config(model__attention__implementation="cudnn"), tmp_path)
    (tmp_path / "config.json").write_text("{}")
    training.train(tiny_config(), tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["config"]["model.attention.implementation"] is None
    assert main(["translate", f"--model={tmp_path}", "--text=the dog", "--beam=1"]) == 0


def test_a_page_replaces_only_a_page(run_copy, capsys):
    before = tree_of(run_copy)
    assert main(["report", str(run_copy), f"--output={run_copy / 'metrics.jsonl'}"]) == 2
    assert "would replace" in capsys.readouterr().err
    assert tree_of(run_copy) == before
    assert [main(["report", str(run_copy), f"--output={run_copy / 'page'}"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("flag", "name"), [("output", "notes.html"), ("arrays", "embeddings.npz"), ("figure", "paper.pdf")]
)
def test_a_users_file_with_the_right_suffix_is_not_replaced(tiny_run, tmp_path, capsys, flag, name):
    (tmp_path / "notes.html").write_text("<!doctype html><p>Mine")
    np.savez(tmp_path / "embeddings.npz", mine=np.ones(2))
    (tmp_path / "paper.pdf").write_text("%PDF-1.5")
    before = tree_of(tmp_path)
    command = ["inspect", f"--model={tiny_run}", "--text=a", f"--output={tmp_path / 'a.html'}"]
    assert main([*command, f"--{flag}={tmp_path / name}"]) == 2
    assert f"--{flag} would replace" in capsys.readouterr().err
    assert tree_of(tmp_path) == before


@pytest.mark.mostly_long
@pytest.mark.parametrize("suffix", ["svg", "pdf", "png"])
def test_inspect_replaces_its_own_files(tiny_run, tmp_path, suffix):
    names = {"output": "a.html", "arrays": "a.npz", "figure": f"a.{suffix}"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in names.items()]
    command = ["inspect", f"--model={tiny_run}", "--text=a", "--target=un", *flags]
    assert [main(command), main(command)] == [0, 0]


def finished(kind, tmp_path):
    return shutil.copytree(FIXTURES / FINISHED[kind] / kind, tmp_path / kind)


@pytest.mark.parametrize("kind", FINISHED)
@pytest.mark.parametrize(("name", "share"), [("results.json", 0.5), ("results.json", 0), ("report.html", 0)])
def test_a_file_of_ours_that_was_cut_short_may_be_rebuilt(tmp_path, kind, name, share):
    folder = finished(kind, tmp_path)
    (folder / "report.html").write_text('<meta name="generator" content="attention_jax">')
    whole = (folder / name).read_bytes()
    (folder / name).write_bytes(whole[: int(share * len(whole))])
    with ownership.claim(folder, kind):
        assert (folder / ".lock").exists()
    other = "probe" if kind == "saturation" else "saturation"
    if share:
        with pytest.raises(InputError):
            ownership.check(folder, other)


@pytest.mark.parametrize("kind", FINISHED)
def test_results_that_cannot_be_recognized_are_called_damaged_and_kept(tmp_path, kind):
    folder = finished(kind, tmp_path)
    (folder / "results.json").write_text('{"mine": 1}\n{"mine": 2}\n')
    with pytest.raises(InputError, match=r"results\.json is damaged, or .* move it away"):
        ownership.check(folder, kind)


def test_a_probe_rebuilds_its_damaged_files(tmp_path):
    folder = finished("probe", tmp_path)
    (folder / "results.json").write_bytes((folder / "results.json").read_bytes()[:500])
    (folder / "report.html").write_text("")
    (tmp_path / "lines").write_text("the cat\n")
    flags = [f"--input={tmp_path / 'lines'}", f"--workdir={folder}", "--nogradients"]
    assert main(["probe", f"--model={FIXTURES / 'format_1/transformer'}", *flags]) == 0
    assert results_of(folder)["text"]["lines"] == 1
    assert "Diagnosis" in (folder / "report.html").read_text(encoding="utf-8")
