"""A language model's text, from a file, a folder or a table."""

import csv
import gzip
import json

import pytest

from attention_jax._lab.data.texts import is_plain_text, load_texts
from attention_jax.data import DataConfig
from attention_jax.errors import InputError

TEXT = "Été,\n\n  a\tb \n last.\n"
DOCUMENTS = [f'{i}, he said: "hi"  \n\n  and left ' for i in range(20)]


def load(path, **options):
    return load_texts(DataConfig(str(path), **options))


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("é", "e\u0301").encode("utf-16"),
    ],
    ids=["plain", "gzip", "Windows", "UTF-16 with decomposed accents"],
)
def test_a_file_is_one_stream_whose_last_tenth_is_held_out(tmp_path, content):
    (tmp_path / "book").write_bytes(content)
    texts = load(tmp_path / "book")
    assert (texts.train, texts.validation, texts.is_stream) == ([TEXT[:18]], [TEXT[18:]], True)


def test_a_long_file_holds_out_half_a_million_characters(tmp_path):
    (tmp_path / "book").write_text("abc " * 1_500_000)
    assert len(load(tmp_path / "book").validation[0]) == 500_000


@pytest.mark.parametrize("validation", ["val.txt", "val.txt.gz", "valid.txt", "dev.txt"])
def test_a_folder_gives_both_splits(tmp_path, validation):
    (tmp_path / "train.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    (tmp_path / validation).write_bytes(gzip.compress(b"held\nout") if validation.endswith("gz") else b"held\nout")
    texts = load(tmp_path)
    assert (texts.train, texts.validation) == ([TEXT], ["held\nout"])


def test_the_fingerprint_depends_on_the_splits_but_not_on_their_files(tmp_path):
    (tmp_path / "train.txt").write_text(TEXT, encoding="utf-8")
    whole = load(tmp_path).fingerprint()
    for cut, is_same in ((18, True), (17, False)):
        (tmp_path / "train.en").write_text(TEXT[:cut], encoding="utf-8")
        (tmp_path / "val.en").write_text(TEXT[cut:], encoding="utf-8")
        assert (load(tmp_path, source="en").fingerprint() == whole) == is_same


def save_table(path, documents, columns):
    rows = [{"id": number, "text": text} for number, text in enumerate(documents)]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
            return
        delimiter = "," if path.suffix == ".csv" else "\t"
        writer = csv.DictWriter(file, columns, delimiter=delimiter, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("columns", [["text"], ["id", "text"]])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_each_row_of_a_column_is_a_document_as_it_was_written(tmp_path, name, columns):
    documents = [*DOCUMENTS, "A whole book, " * 20_000]
    save_table(tmp_path / name, documents, columns)
    limit = csv.field_size_limit()
    # In a TSV file of one column, each line of a quoted document could also be a row.
    is_ambiguous = (name, columns) == ("a.tsv", ["text"])
    if is_ambiguous:
        with pytest.raises(InputError, match="--quotes=syntax"):
            load(tmp_path / name, source="text")
    texts = load(tmp_path / name, source="text", **({"quotes": "syntax"} if is_ambiguous else {}))
    assert sorted(texts.train + texts.validation) == sorted(documents)
    assert (len(texts.validation), texts.is_stream) == (2, False)
    assert csv.field_size_limit() == limit


def test_a_repeated_document_is_in_one_split_and_a_blank_one_is_counted(tmp_path, caplog):
    save_table(tmp_path / "a.jsonl", [*DOCUMENTS, " ", None, *DOCUMENTS], ["text"])
    texts = load(tmp_path / "a.jsonl", source="text")
    assert (len(texts.train), len(texts.validation)) == (36, 4)
    assert not set(texts.train) & set(texts.validation)
    assert "Dropped 2 blank documents" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", b" \n", {}, r"a\.txt has no text"),
        ("a.txt", b"x", {}, "at least two characters"),
        ("a.txt", b"ok\ncaf\xe9", {}, "line 2: .*--encoding"),
        ("a.txt", b"some text", {"target": "fr"}, "has no --target"),
        ("a.CSV.gz", gzip.compress(b"text\na\nb\n", mtime=0), {}, "is a table; name its column"),
        ("a.csv", b"id,text\n1,a\n", {"source": "txt"}, "did you mean 'text'"),
        ("a.csv", b"text\nyes, and\nno\n", {"source": "text"}, "line 2: has 2 fields"),
        ("a.csv", b"text\nsame\nsame\n", {"source": "text"}, "two different documents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_cannot_be_used_is_refused(tmp_path, name, content, options, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load(tmp_path / name, **options)


def test_a_folder_without_the_text_says_what_it_has(tmp_path):
    (tmp_path / "train.en").write_text("a")
    with pytest.raises(InputError, match=r"has no train\.txt, plain or \.gz, only train\.en; --source"):
        load(tmp_path)


def test_which_data_is_plain_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("book", "a.json.txt", "a.csv", "copy", "texts/train.txt.gz", "pairs/train.en"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert all(map(is_plain_text, ["book", "a.json.txt", "texts", "shakespeare"]))
    assert not any(map(is_plain_text, ["a.csv", "copy", "pairs", "multi30k", "absent.txt"]))
