"""Files as people save them give the clean file's text, or an error that names the cause."""

import bz2
import codecs
import gzip
import io
import lzma
import unicodedata
import zipfile

import pytest

from attention_jax._core.io import text
from attention_jax.data import read_lines
from attention_jax.errors import InputError
from tests.files import saved

LINES = ["Un été à Noël", "l'œuf, « cru »", "fin"]
CLEAN = "\n".join(LINES) + "\n"
SAME_TEXT = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "marks": "\ufeff" + CLEAN.replace("fin", "\ufefffin"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "UTF-16 LE": codecs.BOM_UTF16_LE + CLEAN.encode("utf-16-le"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-32 LE": codecs.BOM_UTF32_LE + CLEAN.encode("utf-32-le"),
    "UTF-32 BE": codecs.BOM_UTF32_BE + CLEAN.encode("utf-32-be"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
}


def zipped(content):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("file", content)
    return archive.getvalue()


NOT_TEXT = {
    "zip": (zipped(CLEAN), "archive, a spreadsheet"),
    "bzip2": (bz2.compress(CLEAN.encode()), "archive"),
    "xz": (lzma.compress(CLEAN.encode()), "archive"),
    "PDF": (b"%PDF-1.4\n", "PDF"),
    "RTF": (b"{\\rtf1 fin}", "rich text"),
    "cut gzip": (SAME_TEXT["gzip"][:-5], "damaged gzip"),
    "unmarked UTF-16": (CLEAN.encode("utf-16-le"), "--encoding=utf-16-le"),
}


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize("way", SAME_TEXT)
def test_other_ways_to_save_the_same_text(tmp_path, way, encoding):
    """An encoding that was named for the other file of a pair does no harm."""
    assert read_lines(saved(tmp_path, SAME_TEXT[way]), encoding=encoding) == LINES


def test_windows_1252_is_never_garbled(tmp_path):
    path = saved(tmp_path, ("ok\n" + CLEAN).encode("cp1252"))
    with pytest.raises(InputError, match=r"file, line 2: .*--encoding"):
        read_lines(path)
    assert read_lines(path, encoding="cp1252") == ["ok", *LINES]


def test_utf_16_without_a_mark_is_read_when_named(tmp_path):
    assert read_lines(saved(tmp_path, "ab\n".encode("utf-16-be")), encoding="utf-16-be") == ["ab"]


def test_a_bad_byte_after_a_mark_is_located(tmp_path):
    with pytest.raises(InputError, match="line 2: byte 0xe9 is not valid utf-8;"):
        read_lines(saved(tmp_path, codecs.BOM_UTF8 + b"a\n\xe9t"))


@pytest.mark.parametrize("encoding", [None, "latin-1"])
@pytest.mark.parametrize("kind", NOT_TEXT)
def test_what_is_not_text_is_refused_with_its_cause(tmp_path, kind, encoding):
    content, cause = NOT_TEXT[kind]
    with pytest.raises(InputError, match=cause):
        read_lines(saved(tmp_path, content), encoding=encoding)


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InputError, match="over 1,000 bytes"):
        read_lines(saved(tmp_path, gzip.compress(b"a" * 2000)))
