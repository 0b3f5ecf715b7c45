"""A decoder alone, trained on a stream and on documents."""

import json
import math
import os
import shutil
import signal

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from attention_jax import studies, training
from attention_jax._cli import config_flags
from attention_jax._cli.main import main
from attention_jax._cli.report.runs import different_vocabularies
from attention_jax._lab.runs.curves import summarize_runs
from attention_jax._lab.training.tasks import load_task
from attention_jax.errors import InputError
from attention_jax.loading import load
from attention_jax.nn import Sequences
from attention_jax.report import write_scaling_report
from tests.commands import assert_same_run, before_step, finish, report_of, results_of, set_flags, start, stored

CONTEXT = 16
# An epoch is four batches.
TRAIN = "<b>é</b> cat,\n  the dog\n" * 9
VALIDATION = "<b>é</b> dog,\n  the cat, the ünseen one\n"
DOCUMENTS = [f"{number} " + "é\n" * (number % 11) for number in range(60)]
# Every step is probed, so that one compiled step serves.
SETTINGS = {
    "model.decoder_layers": 1,
    "model.dropout": 0.1,
    "data.tokens": "characters",
    "data.max_length": CONTEXT,
    "training.steps": 6,
    "training.batch_tokens": 4 * CONTEXT,
    "training.probe_every": 1,
    "training.checkpoint_every": 3,
    "training.z_loss": 1e-4,
}
SITE = "decoder.blocks.0.self_attention"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "train.txt").write_text(TRAIN, encoding="utf-8")
    (folder / "val.txt").write_text(VALIDATION, encoding="utf-8")
    return lambda changes=None: training.load_config("lm_tiny", SETTINGS | {"data.path": str(folder)} | (changes or {}))


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("language_model")
    training.train(config(), workdir)
    return workdir


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process, and returns what it printed."""
    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)

    def run(*arguments):
        assert main(list(arguments)) == 0
        return capsys.readouterr()

    return run


def total_nats(model, texts):
    """Scores each text's ids but the first, in windows that each have a row of their own, and sums in float64."""
    windows = [ids[first : first + CONTEXT + 1] for ids in texts for first in range(0, len(ids) - 1, CONTEXT)]
    logits = jax.jit(lambda model, inputs: model(None, inputs))(model, Sequences.pad([ids[:-1] for ids in windows]))
    rows = special.log_softmax(np.asarray(logits, float), axis=-1)
    return -sum(row[np.arange(len(ids) - 1), ids[1:]].sum() for row, ids in zip(rows, windows, strict=True))


def test_the_printed_scores_are_those_of_the_held_out_text(finished, command):
    scores = json.loads(command("train", f"--workdir={finished}").out)
    trained = load(finished)
    (ids,) = trained.tokenizer.encode(["\n" + VALIDATION])
    nats = total_nats(trained.model, [ids])
    # The unseen ü takes two tokens. It and é each take two bytes.
    tokens = len(VALIDATION) + 1
    assert scores["validation_loss"] == pytest.approx(nats / tokens, rel=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(nats / tokens), rel=1e-4)
    assert scores["nats_per_character"] == pytest.approx(nats / len(VALIDATION), rel=1e-5)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / (len(VALIDATION) + 2), rel=1e-5)


def test_it_learns_is_probed_and_is_reported(finished, tiny_run, tmp_path):
    first, *_, last = training.read_metrics(finished)
    assert last["loss"] < first["loss"] - 0.5
    assert list(last["attention"]) == [SITE]
    assert len(last["attention"][SITE]["entropy"]) == 2
    assert "log Z" in report_of(shutil.copytree(finished, tmp_path / "run"))
    assert not different_vocabularies(summarize_runs([finished, tmp_path / "run"]))
    assert different_vocabularies(summarize_runs([finished, tiny_run]))


@pytest.mark.parametrize("step", [2, 4, 5], ids=["within an epoch", "at its end", "in the next"])
def test_a_stopped_run_resumes_exactly(config, finished, tmp_path, monkeypatch, step):
    before_step(monkeypatch, step, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(training.Interrupted):
        training.train(config(), tmp_path)
    training.train(config(), tmp_path)
    assert_same_run(tmp_path, finished)


def test_resuming_on_another_text_or_other_tokens_is_refused(config, finished, tmp_path):
    (tmp_path / "book").write_text(TRAIN, encoding="utf-8")
    with pytest.raises(InputError, match="the text of book is not the text it had"):
        training.train(config({"data.path": str(tmp_path / "book")}), finished)
    with pytest.raises(InputError, match=r"data\.tokens was 'characters' and is now 'bytes'"):
        training.train(config({"data.tokens": "bytes"}), finished)


def test_packed_documents_score_as_each_does_alone(config, tmp_path, command):
    table = tmp_path / "documents.jsonl"
    table.write_text("".join(json.dumps({"text": text}) + "\n" for text in [*DOCUMENTS, " "]))
    settings = config({"data.path": str(table), "data.source": "text", "training.probe_every": None})
    trained = training.train(settings, tmp_path / "run")
    task = load_task(settings)
    assert any(len(set(row)) > 2 for row in task.batches(trained.tokenizer)[1].one_pass()[0].target.segments)
    held_out = [[*ids, trained.tokenizer.end_id] for ids in trained.tokenizer.encode(task.corpus.validation)]
    printed = command("train", f"--workdir={tmp_path / 'run'}")
    expected = total_nats(trained.model, held_out) / sum(len(ids) - 1 for ids in held_out)
    assert json.loads(printed.out)["validation_loss"] == pytest.approx(expected, rel=1e-5)
    assert printed.err.count("Dropped 1 blank document") == 1


@pytest.mark.long
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares processes on CPUs")
def test_three_devices_match_one(finished, tmp_path):
    finish(start("train", f"--workdir={tmp_path}", *set_flags(finished), devices=3))
    assert "3 × cpu" in (tmp_path / "run.json").read_text(encoding="utf-8")
    for ours, expected in zip(*map(training.read_metrics, (tmp_path, finished)), strict=True):
        assert ours["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert_allclose(ours["attention"][SITE]["entropy"], expected["attention"][SITE]["entropy"], rtol=1e-4)
    assert_allclose(*(stored(run, 6, "model")["embedding"] for run in (tmp_path, finished)), atol=2e-4)


@pytest.mark.parametrize(("name", "preset"), [("train", "lm_small"), ("study scaling", "study_lm")])
def test_plain_text_needs_no_config(config, tmp_path, monkeypatch, capsys, name, preset):
    def stop(_, default):
        raise InputError(f"the default is {default}")

    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)
    monkeypatch.setattr(config_flags, "settings_from_flags", stop)
    arguments = [*name.split(), f"--workdir={tmp_path}", f"--data={config().data.path}"]
    main(arguments)
    assert f"the default is {preset}" in capsys.readouterr().err
    main([*arguments, "--source=en"])
    assert preset not in capsys.readouterr().err


@pytest.mark.long
def test_the_scaling_study(finished, tmp_path, command):
    printed = command("study", "scaling", f"--workdir={tmp_path}", *set_flags(finished)).out
    results = results_of(tmp_path)
    scaled = results["arms"]["scaled"]
    unscaled = results["arms"]["unscaled"]
    assert scaled["loss"] == training.read_metrics(finished)[-1]["validation_loss"]
    assert f"{scaled['bits_per_byte']:.3f}" in printed
    assert f"held-out loss is {scaled['loss']:.3f} with it and {unscaled['loss']:.3f} without" in printed
    spreads = [np.array(arm["runs"][0]["probes"]["sites"][SITE]["logit_std"][0]) for arm in (scaled, unscaled)]
    assert_allclose(spreads[1], 4 * spreads[0], rtol=1e-4)
    example = scaled["example"]
    assert "".join(example["tokens"]) == example["prompt"] == "<b>é</b>"
    assert_allclose(np.tril(example["self_attention"][0]).sum(axis=1), 1, rtol=1e-5)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;é&lt;/b&gt;" in page
    assert "BLEU" not in page + printed


@pytest.mark.long
def test_a_study_whose_runs_diverge_is_still_reported(config, tmp_path):
    results = studies.scaling_study(config({"training.learning_rate": 1e30}), tmp_path)
    write_scaling_report(results, tmp_path)
    assert [(arm["loss"], arm["bits_per_byte"]) for arm in results["arms"].values()] == [(None, None)] * 2
    assert "with seed 0, and has no held-out loss" in (tmp_path / "report.html").read_text(encoding="utf-8")
