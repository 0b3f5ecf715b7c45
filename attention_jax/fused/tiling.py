"""Cutting attention into blocks, and visiting only those that the limits leave visible.

A *tile* is a few examples and heads that are computed together. A *block* is a range of queries by a range of keys.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import masks
from attention_jax._core import composition, meshes
from attention_jax._core.conventions import repeat_heads
from attention_jax._core.products import matmul
from attention_jax.fused.problem import Problem

Carry = TypeVar("Carry")
# The first example and head of a tile, or the first query and key of a block.
Corner = tuple[Any, Any]
_SMALLEST_SHARDED_SIDE = 128


class Block(NamedTuple):
    """Arrays are [*Tiling.leading_shape, positions, size], and `logits` has -inf at hidden keys."""

    query: Array
    key: Array
    value: Array
    scores: Array  # Before the soft-cap and the bias.
    logits: Array


class Tiling(NamedTuple):
    """The sizes of one block of logits, and the true number of keys, before padding.

    If the arrays may be sharded there is one tile, and its examples and heads stay two axes. Slicing or merging a
    sharded axis would make the compiler gather it.
    """

    examples: int
    heads: int
    queries: int
    keys: int
    real_keys: int
    is_sharded: bool

    @classmethod
    def choose(cls, problem: Problem, *, side: int, elements: int) -> "Tiling":
        """Blocks of at most `side`, in tiles of about `elements` logits on each device."""
        *batch_shape, heads, queries, keys = problem.logits_shape
        batch, is_sharded = math.prod(batch_shape), meshes.may_be_sharded(problem.query)
        if problem.left is not None and problem.right is not None:
            # A narrow window would fill little of a large block.
            side //= 2 if problem.left + problem.right <= side // 2 else 1
        if is_sharded:
            while side > _SMALLEST_SHARDED_SIDE and meshes.heads_per_device(problem.query) * side**2 > elements:
                side //= 2
        query_side = _even_side(queries, side)
        key_side = _even_side(keys, side * max(1, side // query_side // 2))
        if is_sharded:
            return cls(batch, heads, query_side, key_side, keys, is_sharded)
        room = max(1, elements // (query_side * key_side))
        tile_heads = _largest_divisor(heads, room)
        return cls(_largest_divisor(batch, room // tile_heads), tile_heads, query_side, key_side, keys, is_sharded)

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """Merged where possible, since XLA's CPU kernels can be twenty times slower with a leading axis of size 1."""
        return (self.examples, self.heads) if self.is_sharded else (self.examples * self.heads,)

    @property
    def origin(self) -> tuple[int, ...]:
        """The start of the leading axes."""
        return (0,) * len(self.leading_shape)

    def pad(self, problem: Problem) -> Problem:
        """Whole blocks, since a slice past the end would be moved back and count some keys twice."""
        _, heads, queries, keys = problem.logits_shape
        more_queries, more_keys = -queries % self.queries, -keys % self.keys

        def longer(x: Array, more: int) -> Array:
            return jnp.pad(repeat_heads(x, heads), ((0, 0), (0, more), (0, 0), (0, 0)))

        def wider(x: Array | None) -> Array | None:
            if x is None:
                return None
            return jnp.pad(x, ((0, 0), (0, 0), (0, more_queries * (x.shape[2] > 1)), (0, more_keys * (x.shape[3] > 1))))

        guard = problem.guard and problem.may_hide_positions
        query_lengths = problem.query_lengths
        if guard and more_queries:
            # A padded query must not count as seeing a key that no real one sees.
            real = jnp.full(len(problem.query), queries, jnp.int32)
            query_lengths = real if query_lengths is None else jnp.minimum(query_lengths, real)
        return dataclasses.replace(
            problem,
            query=longer(problem.query, more_queries),
            key=longer(problem.key, more_keys),
            value=longer(problem.value, more_keys),
            bias=wider(problem.bias),
            mask=wider(problem.mask),
            query_lengths=query_lengths,
            guard=guard,
            listener=jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, more_queries))), problem.listener),
        )

    def over_tiles(self, problem: Problem, visit: Callable[[Carry, Corner], Carry], carry: Carry) -> Carry:
        batch, heads, _, _ = problem.logits_shape
        return _loop(visit, carry, np.mgrid[0 : batch : self.examples, 0 : heads : self.heads].reshape(2, -1))

    def over_blocks(
        self, problem: Problem, tile: Corner, visit: Callable[[Carry, Corner, Block], Carry], carry: Carry
    ) -> Carry:
        """Hidden blocks are skipped, and wholly visible ones are not masked."""
        _, _, queries, keys = problem.logits_shape
        corners = np.mgrid[0 : queries : self.queries, 0 : keys : self.keys].reshape(2, -1)
        query_lengths, key_lengths = (
            None if lengths is None else jax.lax.dynamic_slice_in_dim(lengths, tile[0], self.examples)
            for lengths in (problem.query_lengths, problem.key_lengths)
        )
        local = dataclasses.replace(problem, query_lengths=query_lengths, key_lengths=key_lengths)

        def visit_block(limited: bool, carry: Carry, corner: Corner) -> Carry:
            return visit(carry, corner, self._block(local, tile, corner, limited))

        def visit_if_visible(carry: Carry, corner: Corner) -> Carry:
            some, whole = self._visibility(local, corner, with_lengths=True)
            branches: tuple[Callable[..., Carry], ...] = (
                lambda carry, _: carry,
                *(functools.partial(visit_block, limited) for limited in (True, False)),
            )
            return jax.lax.switch(jnp.asarray(some, jnp.int32) * (1 + whole), branches, carry, corner)

        if problem.traced_offset is not None:
            return _loop(visit_if_visible, carry, corners)
        some, whole = self._visibility(problem, (corners[0], corners[1]), with_lengths=False)
        if query_lengths is not None or key_lengths is not None:
            return _loop(visit_if_visible, carry, corners[:, some])
        carry = _loop(functools.partial(visit_block, True), carry, corners[:, some & ~whole])
        return _loop(functools.partial(visit_block, False), carry, corners[:, whole])

    def rows(self, x: Array, tile: Corner, start: Any, length: int) -> Array:
        """Part of an array [B,L,N,H], as [*leading shape, length, H]."""
        sizes = (self.examples, length, self.heads, x.shape[3])
        return self.merge(jax.lax.dynamic_slice(x, indices(tile[0], start, tile[1], 0), sizes).swapaxes(1, 2))

    def of_tile(self, x: Array, tile: Corner) -> Array:
        """A tile's part of an array [B,N,T], as [*leading shape, T]."""
        return self.merge(jax.lax.dynamic_slice(x, indices(*tile, 0), (self.examples, self.heads, x.shape[2])))

    def take_rows(self, tree: Any, start: Any) -> Any:
        """One block's queries, from arrays [*leading shape, T, ...]."""
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, self.queries, len(self.origin)), tree)

    def put_rows(self, tree: Any, part: Any, start: Any) -> Any:
        return jax.tree.map(lambda x, rows: put(x, rows, *self.origin, start), tree, part)

    def merge(self, x: Array) -> Array:
        """[examples or 1, heads or 1, ...] -> [*leading shape, ...], where a shared array keeps axes of size 1."""
        if self.is_sharded:
            return x
        if x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, self[:2] + x.shape[2:]).reshape(-1, *x.shape[2:])

    def split(self, x: Array) -> Array:
        """[*leading shape, ...] -> [examples, heads, ...]."""
        return x.reshape(self[:2] + x.shape[len(self.origin) :])

    def window(self, shape: tuple[int, ...], tile: Corner, corner: Corner) -> tuple[list[Array], list[int]]:
        """Where a block lies in a mask or bias, whose axes may have size 1: its starts and its sizes."""
        starts = indices(*(start * (size > 1) for start, size in zip((*tile, *corner), shape, strict=True)))
        return starts, [min(wanted, size) for wanted, size in zip(self[:4], shape, strict=True)]

    def _visibility(self, problem: Problem, corner: Corner, *, with_lengths: bool) -> tuple[Any, Any]:
        """Whether the limits show some of a block, and all of it. NumPy in, NumPy out."""
        query, key = corner
        nearest = key - (query + self.queries - 1)
        farthest = key + self.keys - 1 - query
        lowest, highest = problem.distance_limits
        some = (key < self.real_keys) & (nearest <= highest) & (farthest >= lowest)
        whole = (key + self.keys <= self.real_keys) & (farthest <= highest) & (nearest >= lowest)
        for lengths, start, size in (
            (problem.query_lengths, query, self.queries),
            (problem.key_lengths, key, self.keys),
        ):
            if with_lengths and lengths is not None:
                some, whole = some & (start < jnp.max(lengths)), whole & (start + size <= jnp.min(lengths))
        return some, whole

    def _block(self, problem: Problem, tile: Corner, corner: Corner, limited: bool) -> Block:
        query = self.rows(problem.query, tile, corner[0], self.queries)
        key, value = (self.rows(x, tile, corner[1], self.keys) for x in (problem.key, problem.value))
        bias, mask = (
            None if x is None else jax.lax.dynamic_slice(x, *self.window(x.shape, tile, corner))
            for x in (problem.bias, problem.mask)
        )
        if limited:
            keys = corner[1] + jnp.arange(self.keys, dtype=jnp.int32)
            real = None if self.real_keys == problem.key.shape[1] else (keys < self.real_keys)[None, None, None]
            limits = problem.within_limits(corner[0] + jnp.arange(self.queries, dtype=jnp.int32), keys)
            mask = masks.combine(mask, real, limits)
        bias, mask = jax.tree.map(self.merge, composition.resolve_visibility(self[:4], bias, mask))
        if problem.guard and mask is not None:
            sees, seen = jnp.any(mask, axis=-1)[..., None], jnp.any(mask, axis=-2)[..., None]
            query, key, value = jnp.where(sees, query, 0), jnp.where(seen, key, 0), jnp.where(seen, value, 0)
        if query.dtype == key.dtype == problem.dtype:
            scores = matmul(query * problem.scale, key.mT, problem.dtype)
        else:  # Scaling a half-precision query would round it.
            scores = matmul(query, key.mT, problem.dtype) * problem.scale
        logits = scores if problem.soft_cap is None else problem.soft_cap * jnp.tanh(scores / problem.soft_cap)
        logits = logits if bias is None else logits + bias.astype(logits.dtype)
        return Block(query, key, value, scores, logits if mask is None else jnp.where(mask, logits, -jnp.inf))


def for_product(x: Array, partner: Array) -> Array:
    """Accelerators multiply bfloat16 much faster, and unlike float16 it has the range for small weights."""
    return x.astype(jnp.bfloat16) if partner.dtype == jnp.bfloat16 else x


def put(x: Array, part: Array, *starts: Any) -> Array:
    """`x` with `part` written at these starts, and at 0 on the later axes."""
    return jax.lax.dynamic_update_slice(x, part, indices(*starts, *[0] * (x.ndim - len(starts))))


def add(x: Array, part: Array, *starts: Any) -> Array:
    """Like `put`, but adds to what is there."""
    corner = indices(*starts, *[0] * (x.ndim - len(starts)))
    return jax.lax.dynamic_update_slice(x, jax.lax.dynamic_slice(x, corner, part.shape) + part, corner)


def indices(*starts: Any) -> list[Array]:
    return [jnp.asarray(start, jnp.int32) for start in starts]


def _loop(visit: Callable[[Carry, Corner], Carry], carry: Carry, corners: np.ndarray) -> Carry:
    if corners.shape[1] <= 1:
        return visit(carry, tuple(corners[:, 0].tolist())) if corners.size else carry

    # Each corner arrives in the carry. Read from the table, its slice is fused into the masked exponential, which
    # XLA then fails to vectorize on a CPU.
    def step(state: tuple[Carry, Corner], following: Corner) -> tuple[tuple[Carry, Corner], None]:
        return (visit(*state), following), None

    corners = corners.astype(np.int32)
    return jax.lax.scan(step, (carry, tuple(corners[:, 0])), tuple(np.roll(corners, -1, axis=1)))[0][0]


def _even_side(length: int, most: int) -> int:
    """Equal blocks need the least padding."""
    count = -(-length // most)
    return length if count == 1 else min(most, -(-length // (16 * count)) * 16)


def _largest_divisor(n: int, most: int) -> int:
    return max(divisor for divisor in range(1, min(n, max(most, 1)) + 1) if n % divisor == 0)
