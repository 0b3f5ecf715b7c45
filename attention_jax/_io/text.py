"""The one place where bytes become text."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from attention_jax.errors import InputError, did_you_mean, unknown

MAX_FILE_BYTES = 2**30
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"BZh91AY": "bzip2 data",
    b"\xfd7zXZ": "xz data",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}


def read_lines(path: str | os.PathLike, *, encoding: str | None = None) -> list[str]:
    """The lines of a plain or gzipped text file, without their ends, in Unicode's composed form."""
    return split_lines(read_text(path, encoding))


def read_text(path: str | os.PathLike, encoding: str | None) -> str:
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but a text file is needed")
    if not path.exists():
        raise missing_file(path)
    with path.open("rb") as stream:
        return decode_stream(stream, str(path), encoding)


def missing_file(path: Path, *, also: Iterable[str] = ()) -> InputError:
    """Suggests the nearest name in the same folder, or among `also`."""
    names = [sibling.name for sibling in itertools.islice(path.parent.glob("*"), 1000)]
    return InputError(f"{path} does not exist{did_you_mean(path.name, [*sorted(names), *also])}")


def decode_stream(stream: IO[bytes], name: str, encoding: str | None) -> str:
    """Text with LF line ends. A lone CR is a line end only in a file that has no LF."""
    data = _read_bounded(stream, name)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)  # type: ignore[arg-type]
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}") from None
    for magic, kind in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise InputError(f"{name} is {kind}; save it as plain or gzipped text")
    text = _decode(data, name, encoding).replace("\ufeff", "").removesuffix("\x1a")
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(
            f"{name}, line {line}: has a NUL character, so it is not text, or is UTF-16 without a byte-order mark; "
            "then pass --encoding=utf-16-le or --encoding=utf-16-be"
        )
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def split_lines(text: str) -> list[str]:
    # str.splitlines would also break at a form feed, U+0085 and U+2028.
    lines = text.split("\n")
    return lines if lines[-1] else lines[:-1]


def tidy(sentence: str) -> str:
    """Composed accents, and single spaces in place of any whitespace, so that the result is one line."""
    return " ".join(unicodedata.normalize("NFC", sentence.replace("\ufeff", "")).split())


def _read_bounded(stream: IO[bytes], name: str) -> bytes:
    chunks, size = [], 0
    while chunk := stream.read(2**24):
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_FILE_BYTES:
            raise InputError(f"{name} holds over {MAX_FILE_BYTES:,} bytes of text, the limit for one file")
    return b"".join(chunks)


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise unknown("encoding", encoding, ["utf-8", "utf-16", "cp1252", "latin-1", "mac-roman"]) from None
    marked = next((codec for mark, codec in _MARKS.items() if data.startswith(mark)), None)
    # Text in another encoding is almost never valid UTF-8, so one flag can serve a pair of differently saved files.
    if not marked and encoding and b"\x00" not in data and b"\x1b" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8")
    codec = marked or encoding or "utf-8"
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(codec, errors="replace")
        line = (before.count("\n") or before.count("\r")) + 1
        raise InputError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not valid {codec}; "
            "name the file's encoding, as in --encoding=cp1252"
        ) from None
