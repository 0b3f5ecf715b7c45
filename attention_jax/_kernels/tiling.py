"""Cuts attention into blocks, and visits only those that the limits and the masks leave visible.

A *tile* is a few examples and heads that are computed together. A *block* is a range of queries by a range of keys.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import masks
from attention_jax._core import meshes
from attention_jax._core.call import AttentionCall, with_finite_bias
from attention_jax._core.conventions import repeat_heads
from attention_jax._core.mask import slice_block
from attention_jax._core.modifications import Indices
from attention_jax._core.products import matmul
from attention_jax._kernels.loops import Carry, Corner, as_indices, loop, loop_where, write_at
from attention_jax._kernels.sparsity import BlockVisibility

_SMALLEST_SHARDED_SIDE = 128


class LogitBlock(NamedTuple):
    """The inputs and logits of one block.

    Each array but those in `indices` starts with the axes `Tiling.leading_shape`, and has two more.
    """

    query: Array
    key: Array
    value: Array
    scores: Array  # scale · q·k, before the soft-cap and the bias.
    logits: Array  # With -inf at hidden keys.
    indices: Indices


class Tiling(NamedTuple):
    """How a flattened call is cut into tiles and blocks.

    Attributes:
        examples: The number of examples in a tile.
        heads: The number of heads in a tile.
        queries: The number of queries in a block.
        keys: The number of keys in a block.
        real_keys: The call's number of keys before padding.
        is_sharded: Whether the arrays may be sharded. If so there is one tile, and its examples and heads stay two
            axes, because slicing or merging a sharded axis would make the compiler gather it.
        is_differentiated: Whether autodiff goes through the loop over blocks. See `differentiable`.
    """

    examples: int
    heads: int
    queries: int
    keys: int
    real_keys: int
    is_sharded: bool
    is_differentiated: bool = False

    @classmethod
    def choose(cls, call: AttentionCall, *, side: int, elements: int) -> "Tiling":
        """Chooses blocks of at most `side`² logits, in tiles that hold about `elements` logits on each device."""
        *batch_shape, num_heads, num_queries, num_keys = call.logits_shape
        batch = math.prod(batch_shape)
        is_sharded = meshes.may_be_sharded(call.query)
        if call.mask.left is not None and call.mask.right is not None and call.mask.left + call.mask.right <= side // 2:
            # A narrow window would fill little of a large block.
            side //= 2
        if is_sharded:
            while side > _SMALLEST_SHARDED_SIDE and meshes.heads_per_device(call.query) * side**2 > elements:
                side //= 2
        query_side = _block_length(num_queries, side)
        # A block with few queries takes more keys.
        key_side = _block_length(num_keys, side * max(1, side // query_side // 2))
        if is_sharded:
            return cls(batch, num_heads, query_side, key_side, num_keys, is_sharded)
        blocks_at_once = max(1, elements // (query_side * key_side))
        tile_heads = _largest_divisor(num_heads, blocks_at_once)
        tile_examples = _largest_divisor(batch, blocks_at_once // tile_heads)
        return cls(tile_examples, tile_heads, query_side, key_side, num_keys, is_sharded)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The example and head axes of a tile's arrays.

        They are merged unless they may be sharded, because XLA's CPU kernels can be twenty times slower with a leading
        axis of size 1.
        """
        return (self.examples, self.heads) if self.is_sharded else (self.examples * self.heads,)

    @property
    def origin(self) -> tuple[int, ...]:
        """A start index of 0 for each leading axis."""
        return (0,) * len(self.leading_shape)

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The shape of one block of logits, before its leading axes are merged."""
        return (self.examples, self.heads, self.queries, self.keys)

    def pad(self, call: AttentionCall) -> AttentionCall:
        """Pads the queries and keys to whole blocks, and repeats the key heads to N.

        Without padding, a slice past the end would be moved back, and would count some keys twice.
        """
        _, num_heads, num_queries, num_keys = call.logits_shape
        extra_queries = -num_queries % self.queries
        extra_keys = -num_keys % self.keys

        def pad_positions(x: Array, extra: int) -> Array:
            return jnp.pad(repeat_heads(x, num_heads), ((0, 0), (0, extra), (0, 0), (0, 0)))

        def pad_mask_or_bias(x: Array | None) -> Array | None:
            if x is None:
                return None
            query_padding = extra_queries if x.shape[2] > 1 else 0
            key_padding = extra_keys if x.shape[3] > 1 else 0
            return jnp.pad(x, ((0, 0), (0, 0), (0, query_padding), (0, key_padding)))

        def pad_segments(x: Array | None, extra: int) -> Array | None:
            return None if x is None else jnp.pad(x, ((0, 0), (0, extra)), mode="edge")

        guard = call.guard and call.may_hide_positions
        query_lengths = call.mask.query_lengths
        if guard and extra_queries:
            # A padded query must not count as seeing a key that no real query sees.
            real_lengths = jnp.full(len(call.query), num_queries, jnp.int32)
            query_lengths = real_lengths if query_lengths is None else jnp.minimum(query_lengths, real_lengths)
        mask = call.mask.replace(
            query_lengths=query_lengths,
            query_segments=pad_segments(call.mask.query_segments, extra_queries),
            key_segments=pad_segments(call.mask.key_segments, extra_keys),
            array=pad_mask_or_bias(call.mask.array),
        )
        return call.replace(
            query=pad_positions(call.query, extra_queries),
            key=pad_positions(call.key, extra_keys),
            value=pad_positions(call.value, extra_keys),
            bias=pad_mask_or_bias(call.bias),
            mask=mask,
            real_shape=(num_queries, num_keys),
            guard=guard,
            listener=jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, extra_queries))), call.listener),
        )

    def over_tiles(self, call: AttentionCall, visit: Callable[[Carry, Corner], Carry], carry: Carry) -> Carry:
        """Runs `carry = visit(carry, tile)` for each tile."""
        batch, num_heads, _, _ = call.logits_shape
        return loop(visit, carry, np.mgrid[0 : batch : self.examples, 0 : num_heads : self.heads].reshape(2, -1))

    def over_blocks(
        self,
        call: AttentionCall,
        masked: BlockVisibility | None,
        tile: Corner,
        visit: Callable[[Carry, Corner, LogitBlock], Carry],
        carry: Carry,
    ) -> Carry:
        """Runs `carry = visit(carry, corner, block)` for the blocks of a tile.

        Hidden blocks are skipped, and no mask is applied to wholly visible ones. `masked` is from `sparsity.of`.
        """
        _, _, num_queries, num_keys = call.logits_shape
        corners = np.mgrid[0 : num_queries : self.queries, 0 : num_keys : self.keys].reshape(2, -1)

        def visit_block(carry: Carry, corner: Corner, *, apply_limits: bool) -> Carry:
            return visit(carry, corner, self._block(call, tile, corner, apply_limits))

        visit_partly_visible = functools.partial(visit_block, apply_limits=True)
        visit_wholly_visible = functools.partial(visit_block, apply_limits=False)

        def visibility(corner: Corner) -> tuple[Array, Array]:
            any_visible, all_visible = self._visibility(call, corner, tile)
            if masked is None:
                return any_visible, all_visible
            starts = as_indices(*tile, corner[0] // self.queries, corner[1] // self.keys)
            any_unmasked, all_unmasked = masked.at(starts, self.examples, self.heads)
            return any_visible & any_unmasked, all_visible & all_unmasked

        def visit_if_visible(carry: Carry, corner: Corner) -> Carry:
            any_visible, all_visible = visibility(corner)
            branches = (lambda carry, _: carry, visit_partly_visible, visit_wholly_visible)
            return jax.lax.switch(jnp.asarray(any_visible, jnp.int32) * (1 + all_visible), branches, carry, corner)

        # What depends on a traced offset, on lengths or on a mask is decided at run time, and the rest while tracing.
        if call.mask.traced_offset is None:
            any_visible, all_visible = self._visibility(call, (corners[0], corners[1]))
            if masked is None and not call.mask.has_lengths:
                carry = loop(visit_partly_visible, carry, corners[:, any_visible & ~all_visible])
                return loop(visit_wholly_visible, carry, corners[:, all_visible])
            corners = corners[:, any_visible]
        if self.is_differentiated or corners.shape[1] <= 1:
            return loop(visit_if_visible, carry, corners)
        any_visible, all_visible = jax.vmap(visibility)((jnp.asarray(corners[0]), jnp.asarray(corners[1])))
        carry = loop_where(visit_partly_visible, carry, corners, any_visible & ~all_visible)
        return loop_where(visit_wholly_visible, carry, corners, any_visible & all_visible)

    def slice_positions(self, x: Array, tile: Corner, start: Any, length: int) -> Array:
        """Returns some positions of a tile's part of an array [B,L,N,H], as [*leading_shape, length, H]."""
        first_example, first_head = tile
        sizes = (self.examples, length, self.heads, x.shape[3])
        part = jax.lax.dynamic_slice(x, as_indices(first_example, start, first_head, 0), sizes)
        return self.merge_leading(part.swapaxes(1, 2))

    def slice_tile(self, x: Array, tile: Corner) -> Array:
        """Returns a tile's part of an array [B,N,T], as [*leading_shape, T]."""
        sizes = (self.examples, self.heads, x.shape[2])
        return self.merge_leading(jax.lax.dynamic_slice(x, as_indices(*tile, 0), sizes))

    def take_rows(self, tree: Any, start: Any) -> Any:
        """Returns one block's rows of each array [*leading_shape, T, ...] in the tree."""
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, self.queries, len(self.origin)), tree)

    def put_rows(self, tree: Any, part: Any, start: Any) -> Any:
        """Writes one block's rows back to where `take_rows` reads them."""
        return jax.tree.map(lambda x, rows: write_at(x, rows, *self.origin, start), tree, part)

    def merge_leading(self, x: Array) -> Array:
        """Reshapes [#examples, #heads, ...] to [*leading_shape, ...]. An array that all of them share keeps size 1."""
        if self.is_sharded:
            return x
        if x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (self.examples, self.heads, *x.shape[2:])).reshape(-1, *x.shape[2:])

    def split_leading(self, x: Array) -> Array:
        """Reshapes [*leading_shape, ...] to [examples, heads, ...]."""
        return x.reshape((self.examples, self.heads, *x.shape[len(self.origin) :]))

    def cap_and_modify(self, call: AttentionCall, scores: Array, indices: Indices) -> Array:
        return call.cap_and_modify(self.split_leading(scores), indices).reshape(scores.shape)

    def _visibility(self, call: AttentionCall, corner: Corner, tile: Corner | None = None) -> tuple[Any, Any]:
        """Returns whether any of a block lies within the limits, and whether all of it does.

        The lengths count only for a `tile`. Without one, NumPy corners and a static band give NumPy arrays.
        """
        first_query, first_key = corner
        # These are the least and the greatest j - i in the block.
        least = first_key - (first_query + self.queries - 1)
        greatest = first_key + self.keys - 1 - first_query
        lowest, highest = call.distance_limits
        any_visible = (first_key < self.real_keys) & (least <= highest) & (greatest >= lowest)
        all_visible = (first_key + self.keys <= self.real_keys) & (greatest <= highest) & (least >= lowest)
        for lengths, start, size in (
            (call.mask.query_lengths, first_query, self.queries),
            (call.mask.key_lengths, first_key, self.keys),
        ):
            if tile is not None and lengths is not None:
                lengths = slice_block(lengths, tile[:1], [self.examples])
                any_visible = any_visible & (start < jnp.max(lengths))
                all_visible = all_visible & (start + size <= jnp.min(lengths))
        return any_visible, all_visible

    def _block(self, call: AttentionCall, tile: Corner, corner: Corner, apply_limits: bool) -> LogitBlock:
        """Slices out one block's inputs and computes its logits."""
        first_query, first_key = corner
        query = self.slice_positions(call.query, tile, first_query, self.queries)
        key = self.slice_positions(call.key, tile, first_key, self.keys)
        value = self.slice_positions(call.value, tile, first_key, self.keys)
        starts = as_indices(*tile, *corner)
        bias = None if call.bias is None else slice_block(call.bias, starts, self.block_shape)
        indices = Indices(*map(jax.lax.dynamic_slice_in_dim, call.indices, starts, self.block_shape))
        mask = None
        if apply_limits:
            mask = call.mask.sliced(starts, self.block_shape).to_array(call.query, call.key, indices, corner)
            if self.real_keys != call.key.shape[1]:
                is_real = first_key + jnp.arange(self.keys, dtype=jnp.int32) < self.real_keys
                mask = masks.combine(mask, is_real[None, None, None])
        bias, mask = jax.tree.map(self.merge_leading, with_finite_bias(bias, mask, self.keys))
        if call.guard and mask is not None:
            query_sees = jnp.any(mask, axis=-1)[..., None]
            key_is_seen = jnp.any(mask, axis=-2)[..., None]
            query = jnp.where(query_sees, query, 0)
            key = jnp.where(key_is_seen, key, 0)
            value = jnp.where(key_is_seen, value, 0)
        if query.dtype == key.dtype == call.dtype:
            scores = matmul(query * call.scale, key.mT, call.dtype)
        else:
            # Scaling a half-precision query would round it, so the product is scaled instead.
            scores = matmul(query, key.mT, call.dtype) * call.scale
        logits = self.cap_and_modify(call, scores, indices)
        logits = logits if bias is None else logits + bias.astype(logits.dtype)
        return LogitBlock(
            query, key, value, scores, logits if mask is None else jnp.where(mask, logits, -jnp.inf), indices
        )


def differentiable(function: Callable[..., Any], tiling: Tiling) -> Callable[..., Any]:
    """Returns `function(tiling, ...)` as a function of its arrays that has derivatives of every order.

    The fast way to skip blocks at run time is a loop of unknown length, which JAX cannot transpose. Under autodiff the
    loop therefore goes over all blocks with a branch in it, although XLA then copies the loop's state at each.
    """
    fast = jax.custom_jvp(functools.partial(function, tiling))
    fast.defjvp(functools.partial(jax.jvp, functools.partial(function, tiling._replace(is_differentiated=True))))
    return fast


def cast_for_product(x: Array, other_operand: Array) -> Array:
    """Casts `x` to bfloat16 if the other operand has that type.

    Accelerators multiply bfloat16 much faster. There is no cast to float16, which lacks the range for small weights.
    """
    return x.astype(jnp.bfloat16) if other_operand.dtype == jnp.bfloat16 else x


def _block_length(length: int, most: int) -> int:
    """Returns the size of the fewest equal blocks of at most `most` that cover `length`, which need little padding.

    If there are several, the size is rounded up to a multiple of 16.
    """
    count = -(-length // most)
    return length if count == 1 else min(most, -(-length // (16 * count)) * 16)


def _largest_divisor(n: int, most: int) -> int:
    """Returns the largest divisor of n that is at most `most`, or 1."""
    return max(divisor for divisor in range(1, min(n, max(most, 1)) + 1) if n % divisor == 0)
