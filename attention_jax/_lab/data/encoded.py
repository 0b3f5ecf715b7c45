"""Tokenizing sentence pairs into flat arrays, and dropping or refusing the pairs that are too long."""

import itertools
import logging
from typing import NamedTuple

import numpy as np

from attention_jax._lab.data.config import DataConfig
from attention_jax._lab.data.corpus import Split
from attention_jax._models.tokenization.learned import MAX_PIECE_CHARACTERS
from attention_jax._models.tokenization.tokenizer import Tokenizer
from attention_jax.errors import InputError

_SENTENCES_PER_CHUNK = 20_000
_logger = logging.getLogger(__name__)


class Side(NamedTuple):
    """The sources or the targets of a split. Sentence i is ids[starts[i] : starts[i] + lengths[i]]."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class EncodedPairs(NamedTuple):
    source: Side
    target: Side


def without_huge_lines(split: Split, config: DataConfig) -> Split:
    """Drops or refuses the lines that are too long under any vocabulary, so that none is learned from them."""
    characters = np.array([[len(sentence) for sentence in side] for side in (split.sources, split.targets)])
    kept = _within_limit(split, characters, MAX_PIECE_CHARACTERS * config.max_length, "characters", config)
    return split if kept.all() else split.select(np.flatnonzero(kept).tolist())


def encode_split(split: Split, tokenizer: Tokenizer, config: DataConfig) -> EncodedPairs:
    """Tokenizes a split, and drops or refuses the pairs that are over `config.max_length`."""
    sides = [_encode(sentences, tokenizer) for sentences in (split.sources, split.targets)]
    kept = _within_limit(split, np.array([side.lengths for side in sides]), config.max_length, config.tokens, config)
    return EncodedPairs(*(Side(side.ids, side.starts[kept], side.lengths[kept]) for side in sides))


def without_long_pairs(split: Split, tokenizer: Tokenizer, max_length: int) -> Split:
    """Returns the pairs that `encode_split` keeps."""
    lengths = np.array([_encode(sentences, tokenizer).lengths for sentences in (split.sources, split.targets)])
    return split.select(np.flatnonzero(lengths.max(axis=0) <= max_length).tolist())


def _encode(sentences: list[str], tokenizer: Tokenizer) -> Side:
    ids = []
    counts = []
    for start in range(0, len(sentences), _SENTENCES_PER_CHUNK):
        encoded = tokenizer.encode(sentences[start : start + _SENTENCES_PER_CHUNK])
        ids.append(np.fromiter(itertools.chain.from_iterable(encoded), np.int32))
        counts.append(np.fromiter(map(len, encoded), np.int64))
    lengths = np.concatenate(counts)
    return Side(np.concatenate(ids), np.cumsum(lengths) - lengths, lengths)


def _within_limit(split: Split, sizes: np.ndarray, limit: int, unit: str, config: DataConfig) -> np.ndarray:
    """Returns which pairs to keep, given their `sizes`, [2, pairs]. A long pair is an error without `drop_long`."""
    kept = sizes.max(axis=0) <= limit
    if kept.all():
        return kept
    if not config.drop_long or not kept.any():
        index = int(np.argmin(kept))
        side = int(np.argmax(sizes[:, index]))
        raise InputError(
            f"{split.origins[side]}, line {split.lines[index]}: has {sizes[side, index]:,} {unit}, over the limit of "
            f"{config.max_length} {config.tokens}; raise data.max_length, or use --set=data.drop_long=true"
        )
    dropped = (~kept).sum()
    _logger.warning("Dropped %d pairs over %d %s from %s", dropped, config.max_length, config.tokens, split.origins[0])
    return kept
