"""Text from the named columns of a table. `delimited` reads TSV and CSV, and `records` reads JSON and Parquet."""

import re
from collections.abc import Sequence
from pathlib import Path

from attention_jax._io.text import name_of, read_text
from attention_jax.data import delimited, records
from attention_jax.data.config import TABLE_FORMATS, DataConfig
from attention_jax.errors import InputError

SUFFIXES = (".tsv", ".csv", ".jsonl", ".ndjson", ".json", ".parquet")
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_OTHER_SUFFIXES = {".tmx", ".xliff", ".xlf", ".xml", ".sgm", ".po", ".srt", ".yaml", ".yml", ".html", ".docx", ".md"}
_OTHER_SUFFIXES |= {".xlsx", ".xls", ".ods", ".arrow", ".feather", ".sqlite", ".db", ".pkl", ".h5", ".zip", ".tar"}
_MOST_COLUMNS_NAMED = 16


def has_table_name(path: Path) -> bool:
    return suffix_of(path) in SUFFIXES


def refuse_table(path: Path, text: str, config: DataConfig) -> None:
    """Raises if a text that was given without a column is a table, by its name or by its content."""
    columns = records.json_columns(text) or delimited.evident_columns(text)
    if has_table_name(path):
        raise needs_column(path, columns or delimited.first_row(path, text))
    if columns and config.quotes != "text":
        raise InputError(f"{needs_column(path, columns)}. To read it as plain text all the same, give --quotes=text")


def needs_column(path: Path, columns: Sequence[str]) -> InputError:
    listed = ", ".join(map(repr, columns[:_MOST_COLUMNS_NAMED])) + ", ..." * (len(columns) > _MOST_COLUMNS_NAMED)
    return InputError(
        f"{path} is a table; name its column of text with --source, or that of the translations with --target"
        + (f". It has {listed}" if columns else "")
    )


def read_columns(file: str | Path, wanted: Sequence[str], config: DataConfig) -> records.Rows:
    """Yields each row's number, and its text in the wanted columns. Of the config, only the way of reading counts.

    The format is recognized from the content, since files are often misnamed.
    """
    path = Path(name_of(file))
    if records.is_parquet(path):
        return records.parquet_rows(path, wanted)
    try:
        return _text_rows(path, read_text(file, config.encoding), wanted, config)
    except InputError:
        if path.is_file() and suffix_of(path) in _OTHER_SUFFIXES:
            raise InputError(f"{path} is a {suffix_of(path)} file, but a table must be {TABLE_FORMATS}") from None
        raise


def _text_rows(path: Path, text: str, wanted: Sequence[str], config: DataConfig) -> records.Rows:
    start = text[:1000].lstrip()
    is_named_json = bool(_JSON_SUFFIXES & set(path.suffixes))
    if not start:
        raise InputError(f"{path} is empty")
    if re.match(r"<(\?xml|!DOCTYPE|tmx)", start, re.IGNORECASE):
        raise InputError(f"{path} is XML, such as TMX, but a table must be {TABLE_FORMATS}")
    if re.match(r"\[\s*\{", start) or (is_named_json and start.startswith("[")):
        return records.json_array_rows(path, text, wanted)
    if start.startswith("{") or is_named_json:
        return records.json_lines_rows(path, text, wanted)
    return delimited.rows(path, text, wanted, config)


def suffix_of(path: Path) -> str:
    """Returns the suffix in lower case, without any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
