"""The one way in which every command reads a file: a table by its column, and anything else as plain text.

A file is a path, or "-" for standard input. The config gives the columns and the way of reading.
"""

import logging
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from attention_jax._io.pipes import arriving_lines
from attention_jax._io.text import name_of, read_text, split_lines
from attention_jax.data import records, tables
from attention_jax.data.config import DataConfig
from attention_jax.errors import InputError

_logger = logging.getLogger(__name__)


def read_plain(file: str | Path, config: DataConfig) -> str:
    """Returns the text of a file that is no table."""
    path = Path(name_of(file))
    if records.is_parquet(path):
        raise tables.needs_column(path, records.parquet_columns(path))
    text = read_text(file, config.encoding)
    tables.refuse_table(path, text, config)
    return text


def read_stream(file: str | Path, config: DataConfig) -> str:
    """Does as `read_plain` does, but refuses a blank file."""
    text = read_plain(file, config)
    if not text or text.isspace():
        raise InputError(f"{name_of(file)} has no text")
    return text


def read_rows(file: str | Path, column: str | None, config: DataConfig) -> list[str]:
    """Returns each row's text in the column or, without one, each line."""
    if column:
        return [text for _, (text,) in tables.read_columns(file, [column], config)]
    return split_lines(read_plain(file, config))


def read_documents(file: str | Path, config: DataConfig) -> list[str]:
    """Returns the rows of the source's column that are not blank."""
    rows = read_rows(file, config.source, config)
    documents = [text for text in rows if text.strip()]
    if not documents:
        raise InputError(f"{name_of(file)} has no text")
    if blank := len(rows) - len(documents):
        _logger.warning("Dropped %d blank document%s from %s", blank, "s" * (blank > 1), name_of(file))
    return documents


def rows_as_they_arrive(file: str, config: DataConfig) -> Iterable[list[str]]:
    """Returns the source's rows in batches. Only the plain lines of standard input come in more than one."""
    return _arriving(config) if file == "-" and not config.source else [read_rows(file, config.source, config)]


def _arriving(config: DataConfig) -> Iterator[list[str]]:
    for index, lines in enumerate(arriving_lines(sys.stdin.buffer, name_of("-"), config.encoding)):
        if not index:
            tables.refuse_table(Path(name_of("-")), "\n".join(lines), config)
        yield lines
