"""Files as people save them give the clean file's result, or an error that names the cause."""

import codecs
import gzip
import unicodedata

import pytest

from attention_jax._io import text
from attention_jax.data import DataConfig, read_lines
from attention_jax.data.corpus import load_corpus
from attention_jax.data.tables import read_table
from attention_jax.errors import InputError

LINES = ["Un été à Noël", "l'œuf, « cru »", "fin"]
CLEAN = "\n".join(LINES) + "\n"
PAIRS = [("He said, yes", "Il dit, oui"), ('A "big" cat', "Un « gros » chat"), ("12", "douze")]


def saved(tmp_path, content, name="file"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


def paired(tmp_path, source, target):
    for name, content in {"train.en": source, "train.fr": target, "val.en": "v\n", "val.fr": "w\n"}.items():
        saved(tmp_path, content, name)
    return DataConfig(str(tmp_path), "en", "fr")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("fin", "\ufefffin"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        gzip.compress(CLEAN.encode(), mtime=0),
    ],
    ids=["CRLF", "CR", "no final newline", "marks", "decomposed", "UTF-16", "UTF-16 BE", "gzip"],
)
def test_other_ways_to_save_the_same_text(tmp_path, content):
    assert read_lines(saved(tmp_path, content)) == LINES


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("inner", ["\r", "\u2028", "\x85", "\f", "\t"])
def test_odd_whitespace_does_not_end_a_sentence(tmp_path, inner, end):
    config = paired(tmp_path, f"a{inner}b{end}c{end}", "x\ny\n")
    assert load_corpus(config).train.sources == ["a b", "c"]


def test_windows_1252_is_never_garbled(tmp_path):
    path = saved(tmp_path, ("ok\n" + CLEAN).encode("cp1252"))
    with pytest.raises(InputError, match=r"file, line 2: .*--encoding"):
        read_lines(path)
    assert read_lines(path, encoding="cp1252") == ["ok", *LINES]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"PK\x03\x04", "zip"), (gzip.compress(b"abc", mtime=0)[:-5], "damaged gzip"), ("ab".encode("utf-16-le"), "NUL")],
)
def test_what_is_not_text_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_lines(saved(tmp_path, content))


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="over 1,000 bytes"):
        read_lines(saved(tmp_path, gzip.compress(b"a" * 2000)))


def test_files_of_different_lengths(tmp_path):
    with pytest.raises(InputError, match=r"train\.en has 3 lines but .*train\.fr has 2"):
        load_corpus(paired(tmp_path, "a\nb\nc\n", "x\ny\n"))
    assert load_corpus(paired(tmp_path, "a\nb\n\n \n", "x\ny\n")).train.targets == ["x", "y"]


def test_a_blank_line_drops_its_pair_and_is_counted(tmp_path, caplog):
    train = load_corpus(paired(tmp_path, "a\n\nc\nd\n", "x\ny\nz\n \n")).train
    assert (train.sources, train.targets, train.lines) == (["a", "c"], ["x", "z"], [1, 3])
    assert "Dropped 2 pairs" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        'en,fr\n"He said, yes","Il dit, oui"\n"A ""big"" cat",Un « gros » chat\n12,douze\n',
        'T\r\n\r\nid;FR; En\r\n1;Il dit, oui;He said, yes\r\n;;\r\n2;Un « gros » chat;"A ""big"" cat"\r\n3;douze;12',
        'en\tfr\nHe said, yes\tIl dit, oui\nA "big" cat\tUn « gros » chat\n12\tdouze\n',
        'en\tfr\n"He said, yes"\t"Il dit, oui"\n"A ""big"" cat"\tUn « gros » chat\n12\tdouze\n',
        '{"en": "He said, yes", "fr": "Il dit, oui"}\n\n{"en": "A \\"big\\" cat", "fr": "Un « gros » chat"}\n'
        '{"fr": "douze", "en": 12}',
    ],
    ids=["CSV", "spreadsheet CSV", "TSV", "spreadsheet TSV", "JSON Lines"],
)
def test_tables(tmp_path, content):
    assert [row[1:] for row in read_table(saved(tmp_path, content), "en", "fr", None)] == PAIRS


def test_an_open_quote_in_a_tsv_file_swallows_nothing(tmp_path):
    rows = read_table(saved(tmp_path, 'en\tfr\n"Go\t"Va\nnow"\tici"\n"Hi" he said\tb\n'), "en", "fr", None)
    assert [row[1] for row in rows] == ['"Go', 'now"', '"Hi" he said']


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("eng,fr\na,b\n", "unknown column 'en'; did you mean 'eng'"),
        ("en,fr\na,b\nc, d,e\n", "line 3: has 3 fields"),
        ('en,fr\n"a,b\nc,d\n', "line 2: .*quote"),
        ("en,fr,en\na,b,c\n", "appears twice"),
        ('{"en": "a", "fr": "b"}\n{"en": "a"', "line 2: JSON Lines"),
        ('{"translation": {"en": "a", "fr": "b"}}', "translation.en"),
        ("", "is empty"),
    ],
)
def test_a_table_that_cannot_be_read_says_where(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        list(read_table(saved(tmp_path, content), "en", "fr", None))


def test_a_table_holds_out_sources_that_training_never_sees(tmp_path):
    path = saved(tmp_path, "en,fr\n" + "".join(f"s{i % 50},t{i}\n" for i in range(100)))
    corpus = load_corpus(DataConfig(str(path), "en", "fr"))
    assert (len(corpus.train.sources), len(corpus.validation.sources)) == (90, 10)
    assert not set(corpus.train.sources) & set(corpus.validation.sources)
