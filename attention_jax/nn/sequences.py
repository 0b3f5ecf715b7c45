"""A batch of token sequences, padded or packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import masks
from attention_jax._core.conventions import is_concrete


class Sequences(NamedTuple):
    """Token ids and where they lie, each [B, L]. `Sequences.pad` makes one from lists of ids.

    Attributes:
        ids: The tokens.
        is_real: False at padding, which follows the tokens.
        positions: Each token's index within its sentence.
        segments: If a row holds several sentences, the number of each token's sentence.
        perturbation: [B, L, embedding size], added to the token embeddings. Differentiate with respect to it to
            see how much gradient reaches each position.
    """

    ids: Any
    is_real: Any
    positions: Any
    segments: Any = None
    perturbation: Any = None

    @classmethod
    def pad(cls, sentences: Sequence[Sequence[int] | np.ndarray], length: int | None = None) -> "Sequences":
        """One sentence to a row, padded to `length` or to the longest."""
        lengths = np.array([len(sentence) for sentence in sentences], dtype=np.int32)
        longest = int(lengths.max(initial=0))
        if length is not None and length < longest:
            raise ValueError(f"length is {length} but the longest sentence has {longest} tokens")
        positions = np.tile(np.arange(length or longest, dtype=np.int32), (len(lengths), 1))
        is_real = positions < lengths[:, None]
        ids = np.zeros_like(positions)
        ids[is_real] = np.concatenate([np.zeros(0, np.int32), *(np.asarray(s, np.int32) for s in sentences)])
        return cls(ids, is_real, positions * is_real)

    def shift_right(self, start_id: int) -> "Sequences":
        """A decoder's inputs for these targets: each sentence starts with `start_id` and loses its last token."""
        return self._replace(ids=jnp.where(self.positions == 0, start_id, jnp.roll(self.ids, 1, axis=-1)))

    def visible_to(self, queries: "Sequences") -> Array:
        """The mask under which `queries` attend to these tokens; it has no query axis unless rows are packed."""
        mask = masks.padding(self.is_real)
        return mask if self.segments is None else mask & masks.segments(queries.segments, self.segments)


def check_indices(name: str, indices: Any, limit: int, limit_name: str) -> None:
    if is_concrete(indices) and (indices := np.asarray(indices)).size:
        outside = indices[(indices < 0) | (indices >= limit)]
        if outside.size:
            raise ValueError(f"{name} {outside.flat[0]} is out of range: {limit_name} is {limit}")
