import os
import signal

import jax
import pytest
from numpy.testing import assert_allclose

from attention_jax import normalizers, training
from attention_jax._lab.training.learner import Learner
from attention_jax.errors import InputError
from attention_jax.loading import load
from tests.commands import assert_same_run, before_step, stored


@pytest.mark.parametrize(("signal_number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 5)])
def test_a_signal_saves_and_the_run_resumes_exactly(tiny_config, tiny_run, tmp_path, monkeypatch, signal_number, step):
    monkeypatch.chdir(tmp_path)
    before_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal_number))
    with pytest.raises(training.Interrupted, match=f"stopped at step {step}"):
        training.train(tiny_config(), "relative")
    training.train(tiny_config(), "relative")
    assert_same_run(tmp_path / "relative", tiny_run)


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
