"""Which blocks a mask, a `mask_mod` or the segments hide wholly, and which they leave wholly visible."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import modifications
from attention_jax._core.call import AttentionCall
from attention_jax._core.mask import slice_block


class BlockVisibility(NamedTuple):
    """For each block, [#B,#N,#query blocks,#key blocks]. Either may err on the side of computing and masking it."""

    any_visible: Array
    all_visible: Array

    def at(self, starts: list[Array], examples: int, heads: int) -> tuple[Array, Array]:
        """Returns both for a tile's block, given its first example and head and the numbers of its two ranges."""
        any_visible, all_visible = (slice_block(x, starts, (examples, heads, 1, 1)) for x in self)
        return jnp.any(any_visible), jnp.all(all_visible)


def of(call: AttentionCall, queries: int, keys: int) -> BlockVisibility | None:
    """Sorts the blocks of a flattened call that is padded to whole blocks. Returns None if nothing hides any."""
    parts = []
    if call.mask.array is not None:
        parts.append(_of_mask(call.mask.array, queries, keys))
    if call.mask.query_segments is not None and call.mask.key_segments is not None:
        parts.append(_of_segments(call.mask.query_segments, call.mask.key_segments, queries, keys))
    if call.mask.function is not None:
        parts.append(_of_mask_mod(call.mask.function, call.indices, queries, keys))
    if not parts:
        return None
    return jax.tree.map(lambda *flags: jnp.stack(jnp.broadcast_arrays(*flags)).all(axis=0), *parts)


def _of_mask(mask: Array, queries: int, keys: int) -> BlockVisibility:
    examples, heads, rows, columns = mask.shape
    blocks = mask.reshape(examples, heads, -1, min(rows, queries), max(1, columns // keys), min(columns, keys))
    return _any_and_all(blocks, query_axis=3)


def _any_and_all(mask: Array, query_axis: int) -> BlockVisibility:
    """Reduces the queries' axis and then the last. On a CPU, this is several times faster than `any` and `all`."""
    flags = mask.astype(jnp.uint8)
    return BlockVisibility(flags.max(query_axis).max(-1) > 0, flags.min(query_axis).min(-1) > 0)


def _of_segments(query_segments: Array, key_segments: Array, queries: int, keys: int) -> BlockVisibility:
    """Compares the range of ids in each block of queries with that in each block of keys."""
    by_query = query_segments.reshape(len(query_segments), 1, -1, 1, queries)
    by_key = key_segments.reshape(len(key_segments), 1, 1, -1, keys)
    lowest_query, lowest_key = (jnp.min(x, axis=-1) for x in (by_query, by_key))
    highest_query, highest_key = (jnp.max(x, axis=-1) for x in (by_query, by_key))
    overlap = (lowest_query <= highest_key) & (lowest_key <= highest_query)
    return BlockVisibility(overlap, (lowest_query == highest_key) & (highest_query == lowest_key))


def _of_mask_mod(mod: modifications.Mod, indices: modifications.Indices, queries: int, keys: int) -> BlockVisibility:
    """Evaluates the whole mask once, a block at a time, and for one example or head if it is the same for all."""

    def of_block(query_index: Array, key_index: Array) -> BlockVisibility:
        mask = modifications.make_mask(mod, indices._replace(query=query_index, key=key_index))
        return _any_and_all(mask, query_axis=2)

    def of_row(query_index: Array) -> BlockVisibility:
        return jax.lax.map(lambda key_index: of_block(query_index, key_index), indices.key.reshape(-1, keys))

    by_block = jax.lax.map(of_row, indices.query.reshape(-1, queries))
    return jax.tree.map(lambda x: x.transpose(2, 3, 0, 1), by_block)
