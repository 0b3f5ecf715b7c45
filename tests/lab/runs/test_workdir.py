import json

import pytest

from attention_jax import training
from attention_jax._core.io.storage import exclusive
from attention_jax.errors import InputError
from attention_jax.loading import load
from tests.commands import tree_of


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model__width": 64}, "model.width was 32 and is now 64"),
        ({"data__path": "copy"}, "text of the generated copy task"),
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


def test_a_newer_format_is_named(run_copy):
    record = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        load(run_copy)


def test_an_unfinished_line_of_metrics_is_left_out(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2')
    assert training.read_metrics(tmp_path) == [{"step": 1}]


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format_version": 1}', '{"format_version": 1, "config": 3}', "\x00\x01"]
)
def test_a_damaged_record_is_named(run_copy, content):
    (run_copy / "run.json").write_text(content)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        load(run_copy)
