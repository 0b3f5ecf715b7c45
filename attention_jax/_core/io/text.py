"""Reading text. This is the one place where bytes become text."""

import contextlib
import gzip
import io
import itertools
import json
import os
import sys
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from attention_jax._core.io.storage import is_url
from attention_jax.errors import InputError, did_you_mean, unknown

MAX_FILE_BYTES = 2**30
_NUL_ADVICE = (
    "a file with NUL bytes is an archive, a spreadsheet or the like, to be saved as plain or gzipped text, "
    "or it is UTF-16 without a byte-order mark, which needs --encoding=utf-16-le or --encoding=utf-16-be"
)


def read_lines(path: str | os.PathLike, *, encoding: str | None = None) -> list[str]:
    r"""Reads the lines of a plain or gzipped text file.

    Args:
        path: The file. Its lines may end in LF, CRLF or CR.
        encoding: The file's encoding, if it is not UTF-8 and has no byte-order mark.

    Returns:
        The lines without their ends, in Unicode's composed form (NFC).

    Example:
        >>> import pathlib, tempfile
        >>> from attention_jax import data
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "train.fr")
        ...     _ = path.write_bytes("un été\r\nfin".encode("utf-16"))
        ...     data.read_lines(path)
        ['un été', 'fin']
    """
    return split_lines(read_text(path, encoding))


def read_text(path: str | os.PathLike, encoding: str | None) -> str:
    """Returns the text of a file or, for the string "-", of standard input, as `decode_stream` gives it."""
    if path == "-":
        return decode_stream(sys.stdin.buffer, name_of(path), encoding)
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but a text file is needed")
    if not path.exists():
        raise missing_file(path)
    with path.open("rb") as stream:
        return decode_stream(stream, str(path), encoding)


def name_of(path: str | os.PathLike) -> str:
    """Returns what a message calls the file that `read_text` reads."""
    return "standard input" if path == "-" else str(path)


def missing_file(path: Path, *, also: Iterable[str] = ()) -> InputError:
    """Returns an error that suggests the nearest name in the same folder, or among `also`."""
    if is_url(path):
        return InputError(f"{path} is a URL, but only local paths work; mount the storage, or copy from it")
    names = [sibling.name for sibling in itertools.islice(path.parent.glob("*"), 1000)]
    return InputError(f"{path} does not exist{did_you_mean(path.name, [*sorted(names), *also])}")


def decode_stream(stream: IO[bytes], name: str, encoding: str | None) -> str:
    """Returns the stream's text with LF line ends. A lone CR is a line end only in a file that has no LF."""
    data = _read_bounded(stream, name)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)  # type: ignore[arg-type]
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name} is a damaged gzip file: {error}") from None
    # Other formats are refused for their NUL bytes. These two can be pure ASCII, and would pass for sentences.
    if data.startswith((b"%PDF-", b"{\\rtf")):
        raise InputError(f"{name} is a PDF or rich text; save it as plain or gzipped text")
    text = _decode(data, name, encoding).replace("\ufeff", "").removesuffix("\x1a")
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise InputError(f"{name}, line {line}: has a NUL character; {_NUL_ADVICE}")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def split_lines(text: str) -> list[str]:
    """Splits at LF only. `str.splitlines` would also split at a form feed, U+0085 and U+2028."""
    lines = text.split("\n")
    return lines if lines[-1] else lines[:-1]


def tidy(sentence: str) -> str:
    """Composes accents and turns any whitespace into single spaces, so that the result is one line."""
    return " ".join(unicodedata.normalize("NFC", sentence.replace("\ufeff", "")).split())


def _read_bounded(stream: IO[bytes], name: str) -> bytes:
    chunks = []
    size = 0
    while chunk := stream.read(2**24):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_FILE_BYTES:
            raise InputError(f"{name} holds over {MAX_FILE_BYTES:,} bytes of text, the limit for one file")
    return b"".join(chunks)


def _decode(data: bytes, name: str, encoding: str | None) -> str:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise unknown("encoding", encoding, ["utf-8", "utf-16", "cp1252", "latin-1", "mac-roman"]) from None
    # It gives these three names only for a byte-order mark. Its other answers are guesses that suit only JSON.
    detected = json.detect_encoding(data)
    has_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
    # Text in another encoding is almost never valid UTF-8, so one flag can serve a pair of differently saved files.
    # The exceptions are UTF-16, which has NUL bytes, and ISO 2022, which has escape bytes.
    if not has_mark and encoding and b"\x00" not in data and b"\x1b" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode("utf-8")
    codec = detected.removesuffix("-sig") if has_mark else encoding or "utf-8"
    try:
        return data.decode(codec)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(codec, errors="replace")
        line = (before.count("\n") or before.count("\r")) + 1
        is_binary = b"\x00" in data and not has_mark
        advice = _NUL_ADVICE if is_binary else "name the file's encoding, as in --encoding=cp1252"
        raise InputError(
            f"{name}, line {line}: byte 0x{data[error.start]:02x} is not valid {codec}; {advice}"
        ) from None
