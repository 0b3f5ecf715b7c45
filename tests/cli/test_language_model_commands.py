"""`translate` and `evaluate` on language models that were trained here."""

import gzip
import json

import pytest

from attention_jax import training
from attention_jax._lab.data.texts import load_texts
from attention_jax.decoding import LanguageModel
from attention_jax.loading import load

SMALL = {"model.decoder_layers": 1, "data.tokens": "characters", "data.max_length": 16, "training.batch_tokens": 128}
VERSE = "the sea\n  is far,\n"
VALIDATION = VERSE * 3 + "Łódź is near\n"


def train(folder, changes):
    config = training.load_config("lm_tiny", SMALL | changes)
    training.train(config, folder / "run")
    return config


def validation_loss(workdir):
    return json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]


@pytest.fixture(scope="module")
def verse_run(tmp_path_factory):
    """A run that knows the verse by heart."""
    folder = tmp_path_factory.mktemp("verse")
    (folder / "train.txt").write_text(VERSE * 200)
    (folder / "val.txt").write_text(VALIDATION, encoding="utf-8")
    train(folder, {"data.path": str(folder)})
    return folder / "run"


def test_a_continuation_in_each_format(run, verse_run):
    command = f"translate --model={verse_run} --beam=1 --max_tokens=8"
    assert isinstance(load(verse_run), LanguageModel)
    assert run(command, stdin=b"the se\n\n")[:2] == (0, "a is f\n\n")
    assert run(command, "--text=the se")[1] == "the sea\n  is f\n"
    assert json.loads(run(command, "--text=the se", "--format=json")[1]) == {"prompt": "the se", "text": "a\n  is f"}


def test_n_best_and_bleu_take_a_continuation_as_one_line(run, verse_run, tmp_path):
    (tmp_path / "prompts").write_text("the se\n\n")
    (tmp_path / "references").write_text("a is f\n\n")
    flags = f"--model={verse_run} --input=prompts --beam=1 --max_tokens=8"
    found = map(json.loads, run(f"translate {flags} --n_best=1")[1].splitlines())
    assert [best["text"] for (best,) in found] == ["a is f", ""]
    assert json.loads(run(f"evaluate {flags} --reference=references")[1])["chrf"] == 100


def test_sampling_repeats_with_its_seed(run, verse_run):
    command = f"translate --model={verse_run} --max_tokens=8 --temperature=5 --top_k=20 --top_p=0.9 --samples=2"
    first, again, other = (run(f"{command} --seed={seed} --format=json", stdin=b"the\n")[1] for seed in (1, 1, 2))
    assert first == again != other
    expected = load(verse_run).sample(["the"], max_tokens=8, temperature=5, top_k=20, top_p=0.9, samples=2, seed=1)
    assert [json.loads(line)["text"] for line in first.split("\n")[:-1]] == expected


@pytest.mark.parametrize(
    "data",
    [VALIDATION.encode(), gzip.compress(VALIDATION.replace("\n", "\r\n").encode("utf-16"))],
    ids=["plain", "odd"],
)
def test_evaluate_gives_the_validation_loss_of_training(run, verse_run, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    command = f"evaluate --model={verse_run} --checkpoint=last"
    status, output, _ = run(f"{command} --input=text")
    assert status == 0
    assert json.loads(output)["loss"] == pytest.approx(validation_loss(verse_run), rel=1e-5)
    assert run(f"{command} --input=-", stdin=data)[1] == output


def test_evaluate_gives_the_validation_loss_of_documents(run, tmp_path):
    def write(name, texts):
        (tmp_path / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    write("all.jsonl", [f"{number} " + VERSE[: number % 19] for number in range(200)])
    config = train(tmp_path, {"data.path": "all.jsonl", "data.source": "text", "training.steps": 2})
    write("val.jsonl", [*load_texts(config.data).validation, " "])
    scores = json.loads(run("evaluate --model=run --input=val.jsonl --source=text")[1])
    assert scores["loss"] == pytest.approx(validation_loss(tmp_path / "run"), rel=1e-5)
    (tmp_path / "lines").write_text("1 the\n2 the sea\n")
    assert "trained on separate documents" in run("evaluate --model=run --input=lines")[2]
    assert json.loads(run("evaluate --model=run --input=lines --source=1")[1])["tokens"] == 5 + 9 + 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("translate --model={verse} --top_k=5 --beam=4", "--beam is for beam search, but --top_k asks for sampling"),
        ("translate --model={verse} --top_p=90", "top_p must be above 0 and at most 1"),
        ("translate --model={verse} --text=a --input=text", "choose one"),
        ("translate --model={verse} --format=jsonl", "did you mean 'json'"),
        ("translate --model={translator} --temperature=1", "--temperature is for language models"),
        ("evaluate --model={translator} --input=text", "needs --reference"),
        ("evaluate --model={verse} --input=text --beam=2", "--beam is for scoring translations"),
        ("evaluate --model={verse} --input=text --reference=text --stride=2", "--stride is for a language model"),
        ("evaluate --model={verse} --input=text --context=1000000000", "context must be from 1 to 262,144"),
        ("evaluate --model={translator} --input=text --target=fr", "needs --source or --reference"),
        ("evaluate --model={verse} --input=-", "standard input has no text"),
        ("evaluate --model={verse} --input=text.csv", "--source"),
    ],
)
def test_a_flag_that_does_not_fit_is_refused(run, verse_run, tiny_run, tmp_path, line, cause):
    for name in ("text", "text.csv"):
        (tmp_path / name).write_text("a\n")
    status, output, errors = run(line.format(verse=verse_run, translator=tiny_run))
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert cause in errors
