"""The tokens that a tokenizer adds to every text."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attention_jax._io.tokenizer import Tokenizer


class SpecialTokens(NamedTuple):
    """The ids that a tokenizer puts before and after every text."""

    opening: list[int]
    closing: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "SpecialTokens":
        empty, letter = tokenizer.encode(["", "a"])
        shared = next((i for i, (x, y) in enumerate(zip(empty, letter, strict=False)) if x != y), len(empty))
        return cls(empty[:shared], empty[shared:])

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.closing)

    def around(self, body: np.ndarray) -> np.ndarray:
        return np.concatenate([self.opening, body, self.closing]).astype(np.int32)

    def within(self, ids: np.ndarray) -> np.ndarray:
        """Returns the text's own tokens, as a view of `ids`."""
        return ids[len(self.opening) : len(ids) - len(self.closing)]

    def pieces(self, ids: np.ndarray, max_length: int) -> Iterator[np.ndarray]:
        """Yields consecutive parts of at most `max_length` tokens, each with special tokens of its own."""
        if len(ids) <= max_length:
            yield ids
            return
        body = self.within(ids)
        room = max(max_length - self.size, 1)
        for start in range(0, len(body), room):
            yield self.around(body[start : start + room])
