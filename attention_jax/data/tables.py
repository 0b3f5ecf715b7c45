"""Sentence pairs from the named columns of a TSV, CSV or JSON Lines file."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from attention_jax._io.text import read_text, split_lines, tidy
from attention_jax.errors import InputError, unknown

# A line number, a source and a target.
Row = tuple[int, str, str]

_DELIMITERS = "\t,;|"
_HEADER_WITHIN = 20


def read_table(path: Path, source: str, target: str, encoding: str | None) -> Iterator[Row]:
    """The format is recognized from the content, since files are often misnamed."""
    text = read_text(path, encoding)
    start = text[:1000].lstrip()
    if not start:
        raise InputError(f"{path} is empty")
    if start.startswith("{") or {".jsonl", ".ndjson", ".json"} & set(path.suffixes):
        return _json_rows(path, text, source, target)
    return _delimited_rows(path, text, source, target)


def _json_rows(path: Path, text: str, source: str, target: str) -> Iterator[Row]:
    for number, line in enumerate(split_lines(text), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line, strict=False, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{where}: JSON Lines needs one whole object on each line ({error})") from None
        if not isinstance(record, dict):
            raise InputError(f"{where}: JSON Lines needs one object on each line, not a {type(record).__name__}")
        yield number, _json_field(record, source, where), _json_field(record, target, where)


def _json_field(record: dict, name: str, where: str) -> str:
    """A dotted name, such as translation.en, reaches into nested objects."""
    head, _, tail = name.partition(".")
    if name not in record and isinstance(record.get(head), dict) and tail:
        return _json_field(record[head], tail, where)
    if name not in record:
        nested = [f"{key}.{inner}" for key, value in record.items() if isinstance(value, dict) for inner in value]
        raise InputError(f"{where}: {unknown('key', name, [*record, *nested])}")
    value = "" if record[name] is None else record[name]
    if not isinstance(value, str):
        raise InputError(f"{where}: {name!r} holds a {type(value).__name__}, but a sentence is needed")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: {name!r} holds half of a surrogate pair, which is no character") from None
    return value


def _delimited_rows(path: Path, text: str, source: str, target: str) -> Iterator[Row]:
    header_line, delimiter, header = _find_header(path, text, source, target)
    names = [_column_name(name) for name in header]
    for wanted in (source, target):
        if names.count(_column_name(wanted)) > 1:
            raise InputError(f"{path}, line {header_line}: the column {wanted!r} appears twice")
    columns = names.index(_column_name(source)), names.index(_column_name(target))
    width = max(index for index, name in enumerate(names) if name) + 1
    body = "".join(text.split("\n", header_line)[header_line:])
    quoted = delimiter != "\t" or _has_spreadsheet_quotes(body)
    for number, fields in _records(path, body, delimiter, quoted, header_line):
        if not "".join(fields).strip() or [_column_name(field) for field in fields] == names:
            continue
        if len(fields) <= max(columns) or "".join(fields[max(width, len(header)) :]).strip():
            raise InputError(
                f"{path}, line {number}: has {len(fields)} fields but the header has {len(header)}; "
                f"a sentence that holds {delimiter!r} must be in double quotes"
            )
        yield number, fields[columns[0]], fields[columns[1]]


def _find_header(path: Path, text: str, source: str, target: str) -> tuple[int, str, list[str]]:
    """The first line that names both columns; spreadsheets often put a title above it."""
    wanted, widest = {_column_name(source), _column_name(target)}, [""]
    lines = text[:100_000].replace("\r", " ").split("\n")[:_HEADER_WITHIN]
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS):
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if wanted <= {_column_name(field) for field in fields}:
            return number, delimiter, fields
        if len(widest) == 1 and len(fields) > 1:
            widest = fields
    absent = source if _column_name(source) not in map(_column_name, widest) else target
    choices = [tidy(field)[:40] for field in widest if field.strip()]
    raise InputError(f"{path}: the header must name both columns: {unknown('column', absent, choices)}")


def _column_name(field: str) -> str:
    return tidy(field).casefold()


def _has_spreadsheet_quotes(body: str) -> bool:
    """Whether a TSV file's quotes are syntax, as spreadsheets write them, and not part of its sentences."""
    if '"' not in body:
        return False
    unexplained = re.sub(r'(?<![^\t\n])"(?:[^"]++|"")*+"(?![^\t\n])', "", body)
    if '"' in unexplained:
        return False
    # A sentence that is wholly in quotes is speech, unless something shows that a program put them there.
    rows = [line for line in body.split("\n") if line.strip()]
    return '""' in body or all('"' in row for row in rows) or _quotes_protect_something(body)


def _quotes_protect_something(body: str) -> bool:
    """Excel quotes just the fields that hold a comma, and any writer those that hold a tab or a line break."""
    fields = re.findall(r'"([^"]*)"', body)
    if any("\t" in field or "\n" in field for field in fields):
        return True
    return all("," in field for field in fields) and "," not in re.sub(r'"[^"]*"', "", body)


def _records(path: Path, body: str, delimiter: str, quoted: bool, skipped: int) -> Iterator[tuple[int, list[str]]]:
    if not quoted:
        yield from ((number, line.split(delimiter)) for number, line in enumerate(split_lines(body), skipped + 1))
        return
    lines = io.StringIO(re.sub(r'" +$', '"', body.replace("\r", " "), flags=re.MULTILINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
    try:
        for fields in reader:
            yield number, fields
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}; a quoted field must end with a quote, and double those inside it"
        ) from None
