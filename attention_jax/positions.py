"""Position encodings as pure functions. Positions are integer arrays, so packing and caching need nothing special."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from attention_jax._core import meshes
from attention_jax._core.conventions import as_float, wide_type

__all__ = ["alibi", "relative_buckets", "rotary", "sinusoidal"]


def sinusoidal(positions: ArrayLike, size: int, *, base: float = 10_000.0) -> Array:
    """sin(p / base^(2i/size)) at feature 2i and its cosine at 2i + 1 (Vaswani et al. 2017). [...] -> [..., size]."""
    angles = _angles(jnp.asarray(positions), size, base, jnp.result_type(float))
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*angles.shape[:-1], -1)[..., :size]


def rotary(x: ArrayLike, positions: ArrayLike, *, base: float = 10_000.0) -> Array:
    """Rotates features (i, i + H/2) by p / base^(2i/H), so that q·k depends on distance alone (Su et al. 2021).

    `x` is [*B, T, N, H] with H even, and `positions` [*B, T] or [T].
    """
    x = as_float(x)
    if x.shape[-1] % 2:
        raise ValueError(f"x has head size {x.shape[-1]} but rotary positions need an even one")
    angles = _angles(jnp.broadcast_to(positions, x.shape[:-2]), x.shape[-1], base, wide_type(x))[..., None, :]
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1).astype(x.dtype)


def alibi(query_positions: ArrayLike, key_positions: ArrayLike, *, num_heads: int) -> Array:
    """The bias -m·|j - i|, with slopes m = 2^(-8h/N) for h = 1..N (Press et al. 2022).

    Past the largest power of two, heads take every other slope of twice as many. [*B, T], [*B, S] -> [*B, N, T, S].
    """
    whole = 2 ** int(math.log2(num_heads))
    exponents = np.concatenate([np.arange(1, whole + 1), np.arange(num_heads - whole) + 0.5])
    distance = jnp.abs(key_minus_query(query_positions, key_positions))[..., None, :, :]
    return -jnp.asarray(2.0 ** (-8 * exponents / whole)).reshape((1,) * (distance.ndim - 3) + (-1, 1, 1)) * distance


def relative_buckets(
    query_positions: ArrayLike,
    key_positions: ArrayLike,
    *,
    bidirectional: bool,
    num_buckets: int = 32,
    max_distance: int = 128,
) -> Array:
    """T5's bucket of j - i: one per distance nearby, then logarithmic up to `max_distance` (Raffel et al. 2020).

    [*B, T], [*B, S] -> integers [*B, T, S], the rows of a learned [num_buckets, N] table of biases.
    """
    relative = key_minus_query(query_positions, key_positions)
    per_side = num_buckets // 2 if bidirectional else num_buckets
    exact = per_side // 2
    if not 0 < exact < max_distance:
        raise ValueError(f"num_buckets is {num_buckets}, which does not fit max_distance {max_distance}")
    # A table made on the host gives every platform the same bucket at the edges.
    distances = np.arange(max_distance + 1)
    growth = np.log(np.maximum(distances, exact) / exact) / math.log(max_distance / exact)
    far = np.minimum(exact + (growth * (per_side - exact) + 1e-9).astype(int), per_side - 1)
    table = jnp.asarray(np.where(distances < exact, distances, far))
    distance = jnp.clip(jnp.abs(relative) if bidirectional else -relative, 0, max_distance)
    buckets = table.at[distance].get(out_sharding=meshes.sharding_of(distance))
    return buckets + per_side * (relative > 0) if bidirectional else buckets


def key_minus_query(query_positions: ArrayLike, key_positions: ArrayLike) -> Array:
    return jnp.asarray(key_positions)[..., None, :] - jnp.asarray(query_positions)[..., :, None]


def _angles(positions: Array, size: int, base: float, dtype: jnp.dtype) -> Array:
    rates = jnp.asarray(base ** (-np.arange(0, size, 2) / size), dtype)
    return positions[..., None].astype(dtype) * rates.reshape((1,) * positions.ndim + (-1,))
