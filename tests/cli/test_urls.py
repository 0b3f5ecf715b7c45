"""A URL in place of a path is refused by name, and no local folder such as `gs:` appears."""

import shutil
from pathlib import Path

import pytest

from attention_jax import analysis, runs, studies, training
from attention_jax._cli.main import main
from attention_jax._cli.report.viewer import Viewer
from attention_jax._core.io.storage import cache_folder
from attention_jax.errors import InputError
from attention_jax.loading import load


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        "train --workdir=gs://bucket/run",
        "study scaling --workdir=s3://bucket/run",
        "study saturation --workdir=gs://bucket/run",
        "report run --output=gs://bucket/a.html",
        "report gs://bucket/run --output=a.html",
        "inspect --model=m --text=a --output=gs://bucket/a.html",
        "inspect --model=m --text=a --output=a.html --arrays=gs://bucket/a.npz",
        "inspect --model=m --text=a --output=a.html --figure=file:///bucket/a.pdf",
        "translate --model=gs://bucket/run",
        "translate --model=m --input=gs://bucket/a.txt",
        "train --workdir=w --data=gs://bucket/corpus --source=en --target=fr",
    ],
)
def test_a_flag(line, capsys, tmp_path):
    assert main(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "bucket" in message
    assert "is a URL" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [str, Path])
def test_a_function(kind, tiny_config, tiny_run, tmp_path):
    viewer = Viewer(analysis.trace(load(tiny_run), ["the dog"], ["the dog"])[0])
    for write in (
        lambda path: training.train(tiny_config(), path),
        lambda path: studies.scaling_study(tiny_config(), path),
        runs.Recorder,
        viewer.save,
        viewer.save_arrays,
        viewer.save_figure,
    ):
        with pytest.raises(InputError, match=r"bucket/a\.svg is a URL"):
            write(kind("gs://bucket/a.svg"))
    assert not list(tmp_path.iterdir())


def test_a_run_in_a_local_folder_of_such_a_name_still_opens(tiny_run, tmp_path):
    shutil.copytree(tiny_run, tmp_path / "gs:" / "run")
    assert training.read_metrics("./gs:/run") == training.read_metrics(tiny_run)


def test_the_cache_stays_local(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "gs://bucket/cache")
    assert cache_folder("compiled") == Path.home() / ".cache/attention_jax/compiled"
