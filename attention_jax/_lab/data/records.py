"""Tables whose rows are records with named fields: JSON Lines, a JSON array, and Parquet."""

import contextlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attention_jax._core.io.text import MAX_FILE_BYTES, split_lines
from attention_jax.errors import InputError, unknown

# Each row's number, and its text in the wanted columns.
TableRows = Iterator[tuple[int, list[str]]]
_LINES_TO_JUDGE = 20


def json_lines_rows(path: Path, text: str, wanted: Sequence[str]) -> TableRows:
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            where = f"{path}, line {number}"
            record = _parse(line, f"{where}: JSON Lines needs one whole object on each line")
            yield number, _fields(record, wanted, where)


def json_array_rows(path: Path, text: str, wanted: Sequence[str]) -> TableRows:
    items = _parse(text, f"{path}: JSON needs one array of objects, or one object on each line")
    for number, record in enumerate(items, 1):
        yield number, _fields(record, wanted, f"{path}, item {number}")


def json_columns(text: str) -> list[str]:
    """Returns the keys of the first record if the text is an array of objects, or mostly lines that are objects."""
    if opening := re.match(r"\s*\[\s*(?=\{)", text):
        return _leading_keys(text[opening.end() :], followed_by=r"\s*(,\s*\{|\]\s*$)")
    lines = itertools.islice(re.finditer(r"\S.*", text), _LINES_TO_JUDGE)
    keys = [_leading_keys(line[0], followed_by=r"\s*$") for line in lines]
    found = list(filter(None, keys))
    return found[0] if 2 * len(found) > len(keys) else []


def _leading_keys(text: str, *, followed_by: str) -> list[str]:
    try:
        record, end = json.JSONDecoder(strict=False).raw_decode(text)
    except (ValueError, RecursionError):
        return []
    return _keys(record) if isinstance(record, dict) and re.compile(followed_by).match(text, end) else []


def is_parquet(path: Path) -> bool:
    """A pipe is not looked into, since that would use up its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"


def parquet_rows(path: Path, wanted: Sequence[str]) -> TableRows:
    size = 0
    for number, record in enumerate(_parquet_records(path, wanted), 1):
        fields = _fields(record, wanted, f"{path}, row {number}")
        size += sum(map(len, fields))
        if size > MAX_FILE_BYTES:
            raise InputError(f"{path} holds over {MAX_FILE_BYTES:,} characters of text, the limit for one file")
        yield number, fields


def parquet_columns(path: Path) -> list[str]:
    with _opened_parquet(path) as file:
        return [column.path for column in file.schema]


def _parquet_records(path: Path, wanted: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Reads only the wanted columns, since others may hold images or sound."""
    with _opened_parquet(path) as file:
        names = file.schema_arrow.names
        for name in wanted:
            if name not in names and name.partition(".")[0] not in names:
                raise InputError(f"{path}: {unknown('column', name, parquet_columns(path))}")
        columns = [name for name in names if any(name in (x, x.partition(".")[0]) for x in wanted)]
        for batch in file.iter_batches(1024, columns=columns):
            yield from batch.to_pylist()


@contextlib.contextmanager
def _opened_parquet(path: Path) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError(f"{path} is Parquet, which needs the parquet extra: pip install pyarrow") from None
    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {str(error).strip()[:200]}") from None


def _parse(text: str, need: str) -> Any:
    try:
        return json.loads(text, strict=False, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{need} ({error})") from None


def _fields(record: Any, wanted: Sequence[str], where: str) -> list[str]:
    if not isinstance(record, dict):
        raise InputError(f"{where}: an object with named fields is needed, not a {type(record).__name__}")
    return [_field(record, name, where) for name in wanted]


def _keys(record: dict) -> list[str]:
    plain = [key for key, value in record.items() if not isinstance(value, dict)]
    return plain + [f"{key}.{inner}" for key, value in record.items() if isinstance(value, dict) for inner in value]


def _field(record: dict, name: str, where: str) -> str:
    """Returns a record's sentence. A dotted name, such as translation.en, reaches into nested objects."""
    head, _, tail = name.partition(".")
    if name not in record and isinstance(record.get(head), dict) and tail:
        return _field(record[head], tail, where)
    if name not in record:
        raise InputError(f"{where}: {unknown('key', name, _keys(record))}")
    value = "" if record[name] is None else record[name]
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{where}: {name!r} holds a {type(value).__name__}, but text is needed")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: {name!r} holds half of a surrogate pair, which is no character") from None
    return unicodedata.normalize("NFC", value)
