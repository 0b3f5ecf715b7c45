"""Tables as people save them give the clean table's pairs, or an error that names the cause."""

import csv
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from attention_jax._lab.data.corpus import load_corpus
from attention_jax._lab.data.reading import read_columns
from attention_jax.data import DataConfig
from attention_jax.errors import InputError
from tests.files import saved

PAIRS = [("He said, yes", "Il dit, oui"), ('A "big" cat', "Un « gros » chat"), ("12", "douze")]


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
    assert [tuple(pair) for _, pair in read_columns(saved(tmp_path, content), ["en", "fr"], DataConfig())] == PAIRS


def test_an_open_quote_in_a_tsv_file_swallows_nothing(tmp_path):
    rows = read_columns(saved(tmp_path, 'en\tfr\n"Go\t"Va\nnow"\tici"\n"Hi" he said\tb\n'), ["en", "fr"], DataConfig())
    assert [source for _, (source, _) in rows] == ['"Go', 'now"', '"Hi" he said']


@pytest.mark.parametrize(
    ("body", "sources"),
    [
        ('"a ""b"""\tx\nc, d\ty\n', ['a "b"', "c, d"]),
        ('"a\nb"\tx\nc\ty\n', ["a\nb", "c"]),
        ('"a\tb"\tx\nc\ty\n', ["a\tb", "c"]),
        ('"a"\t"x"\n"c"\t"y"\n', ["a", "c"]),
        ('"a, b"\tx\nc\ty\n', ["a, b", "c"]),
        ('"Go."\t"Va."\nc\ty\n', ['"Go."', "c"]),
        ('"Go, now."\tx\nc, d\ty\n', ['"Go, now."', "c, d"]),
    ],
    ids=["doubled quote", "line break", "tab", "every row", "Excel's commas", "speech", "speech with a comma"],
)
def test_a_tsv_file_loses_its_quotes_only_if_a_program_added_them(tmp_path, body, sources):
    assert [
        source for _, (source, _) in read_columns(saved(tmp_path, f"en\tfr\n{body}"), ["en", "fr"], DataConfig())
    ] == sources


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
        ('<?xml version="1.0"?>\n<tmx version="1.4">', "is XML, such as TMX, but a table must be TSV, CSV"),
        ("Hello.\tBonjour.\n", "give the columns' numbers"),
        ('[{"en": "a", "fr": "b"}, 3]', "item 2: an object"),
        (b"PAR1\x15 and then nothing of use", "damaged Parquet"),
    ],
)
def test_a_table_that_cannot_be_read_says_where(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        list(read_columns(saved(tmp_path, content), ["en", "fr"], DataConfig()))


def read(path, wanted=("en", "fr"), **settings):
    return [tuple(fields) for _, fields in read_columns(path, wanted, DataConfig(**settings))]


@pytest.mark.parametrize("name", ["a.xlsx", "a.srt", "a.tmx"])
def test_another_format_gets_the_list_of_ours(tmp_path, name):
    with pytest.raises(InputError, match="TSV, CSV, JSON Lines, a JSON array or Parquet"):
        read(saved(tmp_path, b"PK\x03\x04\x00\xff" if name == "a.xlsx" else "1\nhello\n", name))


def test_a_json_array_and_parquet(tmp_path):
    records = [{"id": number, "translation": {"en": en, "fr": fr}} for number, (en, fr) in enumerate(PAIRS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "parquet")
    for path in (saved(tmp_path, json.dumps(records, indent=1)), tmp_path / "parquet"):
        assert read(path, ["translation.en", "translation.fr"]) == PAIRS
        assert read(path, ["id"]) == [("0",), ("1",), ("2",)]
        with pytest.raises(InputError, match=r"translation\.en"):
            read(path)


def test_quotes_that_could_swallow_rows_need_a_decision(tmp_path):
    rows = [("a", '"Go'), ("b", "on"), ("c", 'now"'), ("d", "e")]
    tsv, comma = (saved(tmp_path, "\n".join(map(x.join, [("en", "fr"), *rows])), name) for x, name in ("\tt", ",c"))
    for path in (tsv, comma):
        with pytest.raises(InputError, match=r"lines 2 to 4.*--quotes"):
            read(path)
    assert read(tsv, quotes="text") == read(comma, quotes="text") == rows
    assert len(read(tsv, quotes="syntax")) == len(read(comma, quotes="syntax")) == 2


def test_a_document_of_several_lines_in_a_csv_file_needs_none(tmp_path):
    assert read(saved(tmp_path, 'text,label\n"Good.\nVery good.",1\n'), ["text"]) == [("Good.\nVery good.",)]


def test_quotes_that_could_swallow_a_column_need_a_decision(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*--quotes"):
        read(saved(tmp_path, 'en\tfr\tnote\n"Go\tVa"\tshort\n'))


@pytest.mark.parametrize("end", ["", ","])
def test_a_comma_that_may_have_shifted_a_row_needs_a_decision(tmp_path, end):
    assert read(saved(tmp_path, f"en,fr,note\na,b{end}\nc,d{end}\n")) == [("a", "b"), ("c", "d")]
    path = saved(tmp_path, f"en,fr,note\na,b{end}\nYes, please,Oui merci{end}\nc,d{end}\n")
    with pytest.raises(InputError, match=r"line 3: has \d fields where most rows have.*--quotes=syntax"):
        read(path)
    assert read(path, quotes="syntax")[1] == ("Yes", "please")


def test_a_header_is_not_read_as_a_row_when_columns_are_given_by_number(tmp_path):
    path = saved(tmp_path, "english\tfrench\ncat\tchat\n")
    with pytest.raises(InputError, match="first row, english, french, may be a header"):
        read(path, ["1", "2"])
    assert read(path, ["1", "2"], header=False) == [("english", "french"), ("cat", "chat")]


def test_a_table_without_a_header_is_read_by_number(tmp_path):
    tatoeba = saved(tmp_path, "".join(f"{100 + n}\t{en}\t{200 + n}\t{fr}\n" for n, (en, fr) in enumerate(PAIRS)))
    assert read(tatoeba, ["2", "4"]) == PAIRS
    with pytest.raises(InputError, match="columns 1 to 4"):
        read(tatoeba, ["0", "1"])
    assert read(saved(tmp_path, "0,1\na,b\n"), ["0", "1"]) == [("a", "b")]
    unclear = saved(tmp_path, "1\ta\t3\tb\n2\tc\t4\td\n")
    with pytest.raises(InputError, match="--noheader"):
        read(unclear, ["2", "4"])
    assert read(unclear, ["2", "4"], header=False) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    ("train", "validation"), [("train", "dev"), ("train.en-fr", "valid.en-fr"), ("train.fr-en", "val")]
)
def test_the_usual_names_of_splits(tmp_path, train, validation):
    for stem in (train, validation):
        for language in ("en", "fr"):
            saved(tmp_path, f"{stem} {language}", f"{stem}.{language}")
    corpus = load_corpus(DataConfig(str(tmp_path), "en", "fr"))
    assert (corpus.train.targets, corpus.validation.sources) == ([f"{train} fr"], [f"{validation} en"])
    saved(tmp_path, "other", "validation.en")
    if validation != "val":
        with pytest.raises(InputError, match=r"both .* exist"):
            load_corpus(DataConfig(str(tmp_path), "en", "fr"))


def test_a_folder_of_tables(tmp_path):
    saved(tmp_path, "en,fr\na,b\n", "train.csv")
    saved(tmp_path, "en,fr\nc,d\n", "validation.csv")
    corpus = load_corpus(DataConfig(str(tmp_path), "en", "fr"))
    assert (corpus.train.sources, corpus.validation.sources) == (["a"], ["c"])


def random_rows(rng, alphabet):
    return [
        tuple(f"x{''.join(rng.choices(alphabet, k=rng.randrange(5)))}"[:: rng.choice([1, -1])].strip() for _ in "ef")
        for _ in range(4)
    ]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_pythons_writer_wrote_comes_back_or_is_called_unclear(tmp_path, delimiter):
    rng = random.Random(0)
    for _ in range(300):
        rows = random_rows(rng, 'a ",;|\t\n')
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])).writerows(
            [("en", "fr"), *rows]
        )
        path = saved(tmp_path, text.getvalue())
        assert read(path, quotes="syntax") == rows
        try:
            assert read(path) == rows, text.getvalue()
        except InputError as error:
            assert "--quotes" in str(error)


def test_a_tsv_file_of_plain_sentences_never_loses_a_row(tmp_path):
    rng = random.Random(0)
    for _ in range(2000):
        rows = random_rows(rng, 'aaaaaaaaaaaaa ,"')
        try:
            assert len(read(saved(tmp_path, "\n".join(map("\t".join, [("en", "fr"), *rows]))))) == len(rows)
        except InputError as error:
            assert "quotes" in str(error)


def test_a_damaged_table_gives_rows_or_one_line(tmp_path):
    rng = random.Random(0)
    records = [{"en": en, "fr": fr} for en, fr in PAIRS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "parquet")
    tables = [
        b'en,fr\n"a, b",c\nd,e\n',
        b"en\tfr\na\tb\n",
        json.dumps(records).encode(),
        json.dumps(records[0]).encode(),
    ]
    outcomes = set()
    for table in [*tables, (tmp_path / "parquet").read_bytes()] * 300:
        damaged = bytearray(table)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(damaged))
            damaged[place : place + rng.randrange(3)] = rng.choices(b'"\\,\t\r\n\0[]{}:u\xff\xc3', k=rng.randrange(3))
        try:
            assert all(isinstance(text, str) for row in read(saved(tmp_path, bytes(damaged))) for text in row)
            outcomes.add("read")
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
