"""The usual changes to attention's scores and masks, for `score_mod` and `mask_mod`.

    score_mod(logits, batch, head, query_index, key_index) -> logits
    mask_mod(batch, head, query_index, key_index) -> bool, with True = attend

Each is a function of scalars, as your own would be, and combines with yours. Below, i is the query's index and j the
key's.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Integer, Real, Shaped

from attention_jax import masks, positions
from attention_jax._core import meshes
from attention_jax._core.conventions import widen
from attention_jax._core.modifications import MaskMod, Mod, ScoreMod

__all__ = [
    "alibi",
    "all_of",
    "any_of",
    "causal",
    "chain",
    "documents",
    "neighborhood",
    "prefix_lm",
    "relative_bias",
    "window",
]


def alibi(num_heads: int) -> ScoreMod:
    """Lowers each score in proportion to the distance, with the slopes m of `positions.alibi`.

        logits - m · |j - i|

    Args:
        num_heads: The number of query heads.

    Returns:
        A `score_mod`.

    References:
        Press et al. 2022, https://arxiv.org/abs/2108.12409

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import dot_product_attention, mods
        >>> x = jnp.zeros((2, 8, 1))
        >>> position = jnp.arange(2.0)[:, None, None] + x
        >>> output = dot_product_attention(x, x, position, score_mod=mods.alibi(8))
        >>> round(output[0, 0, 0].item(), 3)  # The first head's slope is a half.
        0.378
    """
    return Mod("score_mod", _Alibi(num_heads), (), (("heads", num_heads),))


def relative_bias(table: Real[ArrayLike, "buckets N"], *, bidirectional: bool, max_distance: int = 128) -> ScoreMod:
    """Adds T5's learned bias for the bucket of each distance, as `positions.relative_buckets` sorts them.

        logits + table[bucket(j - i), head]

    Args:
        table: The biases, which get gradients.
        bidirectional: Whether keys after the query get half of the buckets.
        max_distance: All distances from this one on share the last bucket of their direction.

    Returns:
        A `score_mod`.

    References:
        Raffel et al. 2020, https://arxiv.org/abs/1910.10683
    """
    table = widen(table)
    distances = np.arange(-max_distance, max_distance + 1)
    options = {"bidirectional": bidirectional, "num_buckets": len(table), "max_distance": max_distance}
    buckets = positions.relative_buckets(np.zeros(1, int), distances, **options)[0]  # type: ignore[arg-type]
    biases = table.at[buckets].get(out_sharding=meshes.sharding_of(table)).T
    return Mod("score_mod", _bias_by_distance, (biases,), (("heads", len(biases)),))


def causal() -> MaskMod:
    """Lets a query see the keys up to its own position. It is for combining; alone, `is_causal=True` is faster.

        j <= i

    Returns:
        A `mask_mod`.
    """
    return window((np.iinfo(np.int32).max, 0))


def window(size: int | tuple[int, int], *, dilation: int = 1) -> MaskMod:
    """Lets a query see the keys nearby, or with a dilation d, every d-th of them from d times as far.

        -left <= (j - i) / d <= right,    where d divides j - i

    Args:
        size: (left, right), or one number for both: how many keys a query sees on each side of its own.
        dilation: d.

    Returns:
        A `mask_mod`.

    References:
        Beltagy et al. 2020, https://arxiv.org/abs/2004.05150
    """
    if dilation < 1:
        raise ValueError(f"dilation is {dilation} but must be at least 1")
    left, right = (min(side * dilation, np.iinfo(np.int32).max) for side in masks.window_sides(size))
    return (
        Mod("mask_mod", _window, (left, right))
        if dilation == 1
        else all_of(Mod("mask_mod", _window, (left, right)), Mod("mask_mod", _every, (dilation,)))
    )


def prefix_lm(prefix_length: Integer[ArrayLike, "*B"]) -> MaskMod:
    """Lets every query see a prefix, and the rest causally.

        j < prefix_length  or  j <= i

    Args:
        prefix_length: One length for all examples, or one for each.

    Returns:
        A `mask_mod`.

    References:
        Raffel et al. 2020, https://arxiv.org/abs/1910.10683
    """
    lengths = jnp.ravel(jnp.asarray(prefix_length))
    return any_of(Mod("mask_mod", _in_prefix, (lengths,), _examples(lengths)), causal())


def documents(ids: Shaped[ArrayLike, "*B L"]) -> MaskMod:
    """Keeps packed documents apart. It is for combining; alone, `query_segments` is faster.

        ids[i] == ids[j]

    Args:
        ids: The document of each key, for all examples or for each. A query outside the keys is in no document.

    Returns:
        A `mask_mod`.
    """
    ids = jnp.asarray(ids)
    rows = ids.reshape(-1, ids.shape[-1])
    return Mod("mask_mod", _same_document, (rows,), (*_examples(rows), ("keys", rows.shape[1])))


def neighborhood(width: int, *, radius: int) -> MaskMod:
    """Lets each cell of an image, flattened row by row, see a square around itself. The image's edges cut it off.

        |row(j) - row(i)| <= radius  and  |column(j) - column(i)| <= radius

    Args:
        width: The number of cells in a row.
        radius: How far a cell sees in each direction.

    Returns:
        A `mask_mod`.
    """
    if width < 1 or radius < 0:
        raise ValueError(f"width is {width} and radius is {radius}, but they must be at least 1 and 0")
    return Mod("mask_mod", _neighborhood, (width, radius))


def all_of(*mask_mods: MaskMod) -> MaskMod:
    """Lets a query see a key if all of these do.

    Args:
        *mask_mods: Ours or your own.

    Returns:
        A `mask_mod`.

    Example:
        >>> from attention_jax import mods
        >>> recent = mods.all_of(mods.causal(), mods.window(2, dilation=2))
        >>> [key for key in range(9) if recent(0, 0, 6, key)]
        [2, 4, 6]
    """
    return _joined("mask_mod", _all_of, mask_mods)


def any_of(*mask_mods: MaskMod) -> MaskMod:
    """Lets a query see a key if any of these does.

    Args:
        *mask_mods: Ours or your own.

    Returns:
        A `mask_mod`.
    """
    return _joined("mask_mod", _any_of, mask_mods)


def chain(*score_mods: ScoreMod) -> ScoreMod:
    """Changes the scores by each of these in turn.

    Args:
        *score_mods: Ours or your own.

    Returns:
        A `score_mod`.
    """
    return _joined("score_mod", _chain, score_mods)


def at_positions(mod: Callable[..., Array], query_positions: Array, key_positions: Array) -> Callable[..., Array]:
    """Gives a mod of either kind each token's position [B,L] in place of its index, as packed rows and caches need."""
    if not isinstance(mod, Mod):
        return functools.partial(_at_positions, mod, query_positions, key_positions)
    return Mod(mod.kind, _at_positions, (mod, query_positions, key_positions), mod.sizes)


def _joined(kind: str, function: Callable[..., Array], mods: tuple[Callable[..., Array], ...]) -> Callable[..., Array]:
    ours = [mod for mod in mods if isinstance(mod, Mod)]
    if any(mod.kind != kind for mod in ours):
        raise TypeError("all_of and any_of take mask_mods, and chain takes score_mods")
    if len(ours) < len(mods):
        # A user's function may close over arrays, which are found when the whole is traced.
        return functools.partial(function, mods)
    return Mod(kind, function, (mods,), tuple(size for mod in ours for size in mod.sizes))


def _examples(by_example: Array) -> tuple[tuple[str, int], ...]:
    return () if len(by_example) == 1 else (("examples", len(by_example)),)


@dataclasses.dataclass(frozen=True)
class _Alibi:
    """The slopes are no operand, since nothing needs their gradient."""

    num_heads: int

    def __call__(self, logits: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
        return logits - positions.alibi_slopes(self.num_heads)[head] * jnp.abs(key - query)


def _bias_by_distance(biases: Array, logits: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
    farthest = biases.shape[1] // 2
    return logits + biases[head][jnp.clip(key - query, -farthest, farthest) + farthest]


def _at_positions(mod: Callable[..., Array], queries: Array, keys: Array, *arguments: Array) -> Array:
    *logits, batch, head, query, key = arguments
    return mod(*logits, batch, head, queries[batch, query], keys[batch, key])


def _window(left: int, right: int, batch: Array, head: Array, query: Array, key: Array) -> Array:
    return (query - key <= left) & (key - query <= right)


def _every(dilation: int, batch: Array, head: Array, query: Array, key: Array) -> Array:
    return query % dilation == key % dilation


def _in_prefix(lengths: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
    return key < _of_example(lengths, batch)


def _same_document(ids: Array, batch: Array, head: Array, query: Array, key: Array) -> Array:
    row = _of_example(ids, batch)
    return row.at[query].get(mode="fill", wrap_negative_indices=False) == row[key]


def _neighborhood(width: int, radius: int, batch: Array, head: Array, query: Array, key: Array) -> Array:
    return (abs(key // width - query // width) <= radius) & (abs(key % width - query % width) <= radius)


def _of_example(by_example: Array, batch: Array) -> Array:
    return by_example[0] if len(by_example) == 1 else by_example[batch]


def _all_of(mods: tuple[MaskMod, ...], *index: Any) -> Array:
    return functools.reduce(operator.and_, (mod(*index) for mod in mods), jnp.asarray(True))


def _any_of(mods: tuple[MaskMod, ...], *index: Any) -> Array:
    return functools.reduce(operator.or_, (mod(*index) for mod in mods), jnp.asarray(False))


def _chain(mods: tuple[ScoreMod, ...], logits: Array, *index: Any) -> Array:
    for mod in mods:
        logits = mod(logits, *index)
    return logits
