"""Which text to train on."""

import dataclasses

from attention_jax._models.tokenization.learned import UNITS
from attention_jax.errors import InputError, check_choice, check_range

MAX_LENGTH_LIMIT = 65_536

TABLE_FORMATS = "TSV, CSV, JSON Lines, a JSON array or Parquet"


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """The corpus and its vocabulary.

    Attributes:
        path: A folder, a table, "multi30k", or a generated task: grammar, copy, reverse or recall. For a language
            model, also a text file or "shakespeare".
        source: The file suffix or column of the source, or of a language model's text.
        target: The target's file suffix or column.
        encoding: The files' encoding, if it is not UTF-8 and they have no byte-order mark.
        header: Whether a TSV or CSV file has a header. It is needed only if the columns are given by number, and a row
            could be one.
        quotes: Whether the quotes in a TSV or CSV file are "syntax" or "text". Needed only if they could be either.
            Without a column, "text" reads as plain text a file whose content looks like a table.
        tokens: "subwords", "characters" or "bytes".
        vocab_size: Subwords, shared by both languages. It shrinks if the corpus cannot fill it.
        max_length: The most tokens in a sentence, its end token included; or a language model's context.
        drop_long: Drop and count longer pairs, in place of refusing the corpus.
        task_pairs: Training pairs of a generated task.
        task_min_length: The fewest items in a copy, reverse or recall source.
        task_max_length: The most items in such a source.
    """

    path: str = "grammar"
    source: str | None = None
    target: str | None = None
    _: dataclasses.KW_ONLY
    encoding: str | None = None
    header: bool | None = None
    quotes: str | None = None
    tokens: str = "subwords"
    vocab_size: int = 4096
    max_length: int = 256
    drop_long: bool = False
    task_pairs: int = 20_000
    task_min_length: int = 3
    task_max_length: int = 12

    def __post_init__(self) -> None:
        check_choice("tokens", self.tokens, UNITS)
        if self.quotes is not None:
            check_choice("quotes", self.quotes, ("syntax", "text"))
        check_range(self, "vocab_size", low=1, high=1_000_001)
        check_range(self, "max_length", low=2, high=MAX_LENGTH_LIMIT + 1)
        check_range(self, "task_pairs", low=1, high=10_000_001)
        check_range(self, "task_min_length task_max_length", low=1, high=MAX_LENGTH_LIMIT // 2)
        if self.task_min_length > self.task_max_length:
            raise InputError(f"task_min_length {self.task_min_length} exceeds task_max_length {self.task_max_length}")
