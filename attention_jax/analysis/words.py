"""From subword tokens to words. A token that starts a word starts with a space."""

import itertools
from collections.abc import Sequence

import numpy as np


def word_indices(tokens: Sequence[str]) -> np.ndarray:
    """The number of the word that each token belongs to."""
    return np.cumsum([index > 0 and token[:1].isspace() for index, token in enumerate(tokens)])


def join_words(tokens: Sequence[str]) -> list[str]:
    groups = itertools.groupby(zip(word_indices(tokens), tokens, strict=True), key=lambda pair: pair[0])
    return ["".join(token for _, token in group).strip() for _, group in groups]


def merge_words(weights: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """Tokens to words on the last two axes. A word's keys are summed and its queries averaged: rows keep their sum."""
    to_rows, to_columns = (np.eye(words[-1] + 1)[words] for words in map(word_indices, (rows, columns)))
    return (to_rows / to_rows.sum(axis=0)).T @ weights @ to_columns
