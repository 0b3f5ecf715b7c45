import errno
import os
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import training
from attention_jax._lab.runs import checkpoints
from attention_jax.errors import InputError
from attention_jax.loading import load
from tests.commands import assert_same_run, before_step, stored, tree_of


def save(store, step, *, best_step=None, keep=2):
    """Saves a model whose one parameter is its step. Every tenth step is a regular checkpoint."""
    config = training.TrainingConfig(checkpoint_every=10, keep_checkpoints=keep)
    arrays = {"x": np.full(1, step, np.float32)}
    store.save(checkpoints.Progress(step=step, best_step=best_step), arrays, arrays, config)


def test_the_newest_the_best_and_the_last_regular_checkpoints_are_kept(tmp_path):
    store = checkpoints.Checkpoints(tmp_path)
    expected = {5: [5], 10: [5, 10], 13: [5, 10, 13], 20: [5, 10, 20], 30: [5, 20, 30]}
    for step, kept in expected.items():
        save(store, step, best_step=5)
        assert sorted(int(path.name) for path in (tmp_path / "checkpoints").iterdir()) == kept
    config = training.TrainingConfig(checkpoint_every=10, keep_checkpoints=2)
    for choice, value in {"best": 5, "last": 30, "average": 25, 20: 20}.items():
        assert store.restore_model(choice, {"x": np.zeros(1)}, config)["x"] == value


def test_a_checkpoint_is_flushed_before_it_is_listed(tmp_path, monkeypatch):
    store = checkpoints.Checkpoints(tmp_path)
    flushed = []
    monkeypatch.setattr(checkpoints, "sync", lambda path: store.steps() or flushed.append(path.name))
    save(store, 10)
    assert sorted(flushed) == sorted(path.name for path in (tmp_path / "checkpoints" / "10").rglob("*"))


def test_a_half_deleted_checkpoint_is_not_listed(tmp_path, monkeypatch):
    def stop_deleting(path, ignore_errors=False):
        if list(path.glob("progress.json")):
            raise KeyboardInterrupt

    store = checkpoints.Checkpoints(tmp_path)
    save(store, 10)
    monkeypatch.setattr(shutil, "rmtree", stop_deleting)
    with pytest.raises(KeyboardInterrupt):
        save(store, 20, keep=1)
    assert store.steps() == [20]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_config, tiny_run, tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_step(monkeypatch, 4, lambda _: monkeypatch.setattr(checkpoints, "sync", full))
    with pytest.raises(OSError, match="could not save step 6: the disk is full"):
        training.train(tiny_config(), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["3"]
    monkeypatch.undo()
    training.train(tiny_config(), tmp_path)
    assert_same_run(tmp_path, tiny_run)


def test_a_checkpoint_that_cannot_fit_is_not_begun(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=4096))
    monkeypatch.setattr(checkpoints, "_checkpointer", None)
    with pytest.raises(OSError, match="could not save step 5: the disk is full"):
        save(checkpoints.Checkpoints(tmp_path), 5)
    assert not list((tmp_path / "checkpoints").iterdir())


def test_a_moved_run_loads_without_pickle_and_averages(run_copy, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    moved = shutil.move(run_copy, tmp_path / "elsewhere")
    expected = (stored(moved, 3, "model")["embedding"] + stored(moved, 6, "model")["embedding"]) / 2
    assert_allclose(load(moved, checkpoint="average").model.embedding[...], expected, rtol=1e-6)


def test_loading_changes_nothing_even_beside_a_save_in_progress(run_copy):
    shutil.copytree(run_copy / "checkpoints" / "6", run_copy / "checkpoints" / ".partial")
    before = tree_of(run_copy)
    load(run_copy)
    assert tree_of(run_copy) == before


def test_a_damaged_checkpoint_is_named(run_copy):
    shutil.rmtree(run_copy / "checkpoints" / "6" / "model")
    with pytest.raises(InputError, match="6 is damaged"):
        load(run_copy)


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"step": 6, "best_step": "x"}'])
def test_one_damaged_progress_file_blocks_no_checkpoint(tiny_config, run_copy, caplog, content):
    (run_copy / "checkpoints/6/progress.json").write_text(content)
    for choice, step in {3: 3, "last": 6, "best": 6}.items():
        assert_allclose(
            load(run_copy, checkpoint=choice).model.embedding[...], stored(run_copy, step, "model")["embedding"]
        )
    assert caplog.text.count("is damaged") == 1
    with pytest.raises(InputError, match=r"6 is damaged.*move it away"):
        training.train(tiny_config(), run_copy)
