"""Every command reads a table's column as it reads a file of the same lines."""

import json

import pytest

from tests.commands import results_of

PAIRS = [("the dog , a cat", "le chien , un chat"), ("a cow", "une vache")]
TABLE = "en,fr\n" + "".join(f'"{source}","{target}"\n' for source, target in PAIRS)


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "pairs.csv").write_text(TABLE)
    (tmp_path / "pairs").write_text("".join(json.dumps({"en": en, "fr": fr}) + "\n" for en, fr in PAIRS))
    for name, side in zip(("en", "fr"), zip(*PAIRS, strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(side))


@pytest.mark.parametrize("flags", ["--input=pairs.csv --source=en", "--input=pairs --source=en", "--source=en"])
def test_translate(run, tiny_run, flags):
    command = f"translate --model={tiny_run} --max_tokens=4 --n_best=1"
    assert run(f"{command} {flags}", stdin=TABLE.encode())[:2] == (0, run(f"{command} --input=en")[1])


@pytest.mark.parametrize(
    "flags",
    [
        "--input=pairs.csv --source=en --target=fr",
        "--input=- --source=en --target=fr",
        "--input=pairs --source=en --reference=fr",
        "--input=en --reference=pairs.csv --target=fr",
    ],
)
def test_evaluate(run, tiny_run, flags):
    command = f"evaluate --model={tiny_run} --max_tokens=4"
    assert run(f"{command} {flags}", stdin=TABLE.encode())[:2] == (0, run(f"{command} --input=en --reference=fr")[1])


@pytest.mark.long
def test_probe(run, tiny_run, tmp_path):
    assert run(f"probe --model={tiny_run} --workdir=lines --input=en --reference=fr")[0] == 0
    assert run(f"probe --model={tiny_run} --workdir=table --input=pairs.csv --source=en --target=fr")[0] == 0
    lines, table = (results_of(tmp_path / name) for name in ("lines", "table"))
    assert (table["loss"], table["sites"], table["source"]) == (lines["loss"], lines["sites"], "en")


@pytest.mark.parametrize(
    "line",
    [
        "probe --model={model} --workdir=w --input=pairs",
        "probe --model={model} --workdir=w --input=en --reference=pairs.csv",
        "translate --model={model} --input=pairs.csv",
        "translate --model={model}",
        "evaluate --model={model} --input=-",
        "evaluate --model={model} --input=pairs --reference=fr",
        "train --workdir=w --data=pairs",
        "train --workdir=w --data=pairs.csv",
    ],
)
def test_a_table_without_a_column_is_refused_with_its_columns(run, tiny_run, line):
    status, output, errors = run(line.format(model=tiny_run), stdin=TABLE.encode())
    assert (status, output) == (2, "")
    assert "It has 'en', 'fr'" in errors
