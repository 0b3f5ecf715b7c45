import errno
import json
import os
import pickle
import re
import shutil
import signal

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import normalizers, training
from attention_jax._io.storage import exclusive
from attention_jax.errors import InputError
from attention_jax.loading import load
from attention_jax.runs import checkpoints
from attention_jax.training import divergence
from attention_jax.training.learner import Learner
from attention_jax.training.step import Examination
from tests.commands import assert_same_run, report_of, stored, tree_of


def before_step(monkeypatch, number, action):
    take_step = Learner.step

    def step(learner, batch, step, **options):
        if step == number:
            action(learner)
        return take_step(learner, batch, step, **options)

    monkeypatch.setattr(Learner, "step", step)


@pytest.mark.parametrize(("signal_number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 5)])
def test_a_signal_saves_and_the_run_resumes_exactly(tiny_config, tiny_run, tmp_path, monkeypatch, signal_number, step):
    monkeypatch.chdir(tmp_path)
    before_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal_number))
    with pytest.raises(training.Interrupted, match=f"stopped at step {step}"):
        training.train(tiny_config(), "relative")
    training.train(tiny_config(), "relative")
    assert_same_run(tmp_path / "relative", tiny_run)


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


def test_a_loss_that_is_not_finite_stops_the_run(tiny_config, tmp_path, monkeypatch):
    def poison(learner):
        learner.state = learner.state._replace(model=jax.tree.map(lambda x: x * 1e30, learner.state.model))

    before_step(monkeypatch, 5, poison)
    with pytest.raises(training.Diverged, match=r"not finite at step 5; .*largest logit.*step 3 is kept"):
        training.train(tiny_config(), tmp_path)
    assert len(json.loads((tmp_path / "divergence.json").read_text())["attention"]) == 3
    assert all(np.abs(x).max() < 10 for x in jax.tree.leaves(load(tmp_path).model))


def overflow_the_first_mlp(model):
    for layer in (model.encoder.blocks[0].mlp.up, model.encoder.blocks[0].mlp.down):
        layer.kernel[...] *= 1e30


def poison_one_head(model):
    model.decoder.blocks[0].cross_attention.key.kernel.get_value()[0, -1] = np.nan


def overflow_the_last_mlp(model):
    for layer in (model.decoder.blocks[0].mlp.up, model.decoder.blocks[0].mlp.down):
        layer.kernel[...] *= 1e30


@pytest.mark.parametrize(
    ("damage", "origin"),
    [
        (overflow_the_first_mlp, r"after the logits of decoder\S*self_attention and by the logits of \S*cross_att"),
        (poison_one_head, r"parameter \S*cross_attention.key.kernel is not finite;.* in 100% of the rows of head 1;"),
        (overflow_the_last_mlp, r"forward pass, after the logits of decoder.blocks.0.cross_attention"),
    ],
)
def test_a_run_and_its_report_say_where_it_stopped_being_finite(tiny_config, tmp_path, monkeypatch, damage, origin):
    def poison(learner):
        state = learner.state
        damage(state.model)
        learner.state = state

    before_step(monkeypatch, 5, poison)
    with pytest.raises(training.Diverged, match=origin):
        training.train(tiny_config(), tmp_path)
    assert re.search(f"stopped being finite at step 5: .*{origin}", report_of(tmp_path))
    monkeypatch.undo()
    training.train(tiny_config(), tmp_path)
    assert "stopped being finite" not in report_of(tmp_path)


def test_a_backward_pass_is_read_from_its_end():
    def site(*nonfinite_gradient):
        ones = dict.fromkeys(("finite_rows", "max_logit", "saturated"), np.ones(2))
        return ones | {"nonfinite": np.zeros(2), "nonfinite_gradient": np.array(nonfinite_gradient)}

    sites = {"blocks.10": site(0, 0), "blocks.2": site(1, 1), "blocks.9": site(0, 0.25)}
    failure = divergence.first_failure([Examination(1, 1, {}), Examination(1, np.nan, sites), Examination(1, 1, {})])
    origin = divergence.describe_origin({}, failure)
    assert origin.startswith("it began in the backward pass, and first shows at blocks.9, in 25% of the rows of head 1")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model__width": 64}, "model.width was 32 and is now 64"),
        ({"data__path": "copy"}, "sentences of the generated copy task"),
        ({"training__steps": 4}, "has taken 6 steps"),
    ],
)
def test_resuming_something_else_is_refused(tiny_config, run_copy, change, cause):
    before = tree_of(run_copy)
    with pytest.raises(InputError, match=cause):
        training.train(tiny_config(**change), run_copy)
    assert tree_of(run_copy) == before


def test_another_tokenizer_is_refused(tiny_config, run_copy):
    (run_copy / "tokenizer.model").write_bytes(b"other")
    with pytest.raises(InputError, match=r"tokenizer\.model differs"):
        training.train(tiny_config(), run_copy)


def test_more_steps_are_allowed_with_a_note(tiny_config, run_copy, caplog):
    training.train(tiny_config(training__steps=8), run_copy)
    assert "schedule changes" in caplog.text
    assert [line["step"] for line in training.read_metrics(run_copy)] == [1, 2, 4, 6, 8]


def test_a_directory_in_use_is_refused(tiny_config, tmp_path):
    with exclusive(tmp_path), pytest.raises(InputError, match="in use by another run"):
        training.train(tiny_config(), tmp_path)


@pytest.mark.parametrize(("split", "words"), [("train", 300), ("val", 300), ("train", 10**6)])
def test_a_long_line_is_found_before_training(tiny_config, tmp_path, split, words):
    for name in ("train.a", "train.b", "val.a", "val.b"):
        (tmp_path / name).write_text("x y\n" + "x " * (words if name == f"{split}.b" else 1))
    with pytest.raises(InputError, match=rf"{split}\.b, line 2: .*limit of 256"):
        training.train(tiny_config(data__path=str(tmp_path), data__source="a", data__target="b"), tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


def test_early_stopping_keeps_the_best_checkpoint(tiny_config, tmp_path, monkeypatch):
    losses = iter([3.0, 2.0, 2.5, 2.1])
    monkeypatch.setattr(Learner, "mean_loss", lambda *_: next(losses))
    config = tiny_config(training__validate_every=1, training__patience=2, training__tensorboard=True)
    training.train(config, tmp_path)
    assert training.read_metrics(tmp_path)[-1]["step"] == 4
    assert_allclose(load(tmp_path).model.embedding[...], stored(tmp_path, 2, "model")["embedding"], rtol=0)
    assert b"validation_loss" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


def test_a_moved_run_loads_without_pickle_and_averages(run_copy, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    moved = shutil.move(run_copy, tmp_path / "elsewhere")
    expected = (stored(moved, 3, "model")["embedding"] + stored(moved, 6, "model")["embedding"]) / 2
    assert_allclose(load(moved, checkpoint="average").model.embedding[...], expected, rtol=1e-6)


def test_a_newer_format_or_a_damaged_checkpoint_is_named(run_copy):
    shutil.rmtree(run_copy / "checkpoints" / "6" / "model")
    with pytest.raises(InputError, match="6 is damaged"):
        load(run_copy)
    record = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        load(run_copy)


def squared_softmax(logits, mask=None):
    return normalizers.softmax(logits, mask) ** 2


def test_a_users_normalizer_trains_is_probed_and_loads(tiny_config, tmp_path):
    own = {"model.attention.normalizer": squared_softmax}
    config = tiny_config(**own, model__architecture="rnn_luong", training__probe_every=1, training__batch_shapes=1)
    trained = training.train(config, tmp_path)
    assert 0 < training.read_metrics(tmp_path)[-1]["attention"]["cross_attention"]["jacobian_norm"][0] < 1
    with pytest.raises(InputError, match="'squared_softmax', which is stored by name only"):
        load(tmp_path)
    jax.tree.map(assert_allclose, load(tmp_path, own).model, trained.model)
