"""Subword vocabularies."""

import collections
import io
import logging
from collections.abc import Iterable, Sequence
from typing import Protocol

import sentencepiece

from attention_jax._io.text import tidy
from attention_jax.errors import InputError

MAX_PIECE_CHARACTERS = 16
# Padding, end and unknown, and one piece for each byte.
_RESERVED = 3 + 256
_MOST_WORDS = 1_000_000
_logger = logging.getLogger(__name__)


class Tokenizer(Protocol):
    start_id: int
    end_id: int
    vocab_size: int

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """Each sentence's ids, as the model reads them."""

    def decode(self, ids: Sequence[int]) -> str:
        """Text without the special tokens."""

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token as text; one that starts a word, or is special, starts with a space."""


class SubwordTokenizer:
    """A SentencePiece model (Kudo and Richardson 2018) that ends every sentence with the end token."""

    start_id = 0
    end_id = 1

    def __init__(self, serialized: bytes):
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        self.vocab_size: int = self._processor.get_piece_size()

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "SubwordTokenizer":
        """Byte-pair encoding that changes no character, and spells unseen ones in bytes."""
        counts: collections.Counter[str] = collections.Counter()
        for sentence in sentences:
            counts.update(sentence.split())
        # Merges never cross a space, so counted words teach as much as sentences, in a fraction of the time.
        words = counts.most_common(_MOST_WORDS)
        alphabet = len({"▁"}.union(*(word for word, _ in words)))
        if vocab_size < _RESERVED + alphabet:
            raise InputError(
                f"data.vocab_size is {vocab_size} but must be at least {_RESERVED + alphabet}: the corpus has "
                f"{alphabet} different characters, and {_RESERVED} pieces are reserved"
            )
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{count}" for word, count in words),
            input_format="tsv",
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            split_by_unicode_script=True,
            split_by_number=False,
            max_sentencepiece_length=MAX_PIECE_CHARACTERS,
            max_sentence_length=2**15,
            pad_id=cls.start_id,
            eos_id=cls.end_id,
            unk_id=2,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        tokenizer = cls(model.getvalue())
        if tokenizer.vocab_size < vocab_size:
            _logger.info(
                "The corpus fills %d of %d subwords, so the vocabulary shrinks", tokenizer.vocab_size, vocab_size
            )
        return tokenizer

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        return self._processor.encode([tidy(sentence) for sentence in sentences], add_eos=True)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in ids if token < self.vocab_size])

    def pieces(self, ids: Sequence[int]) -> list[str]:
        pieces = ((self._processor.is_control(token), self._processor.id_to_piece(token)) for token in map(int, ids))
        return [" " * is_special + piece.replace("▁", " ") for is_special, piece in pieces]
