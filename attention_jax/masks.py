"""Boolean masks. **True means attend**; many tutorials use the opposite."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from attention_jax._core.conventions import check_boolean

__all__ = ["causal", "combine", "local", "padding", "segments", "window"]


def causal(num_queries: int, num_keys: int | None = None, *, query_offset: ArrayLike | None = None) -> Array:
    """Query i sees the keys j <= i + query_offset (Vaswani et al. 2017). Returns [1, T, S].

    With T != S the alignment is ambiguous, so `query_offset` is required.
    """
    return _band(num_queries, num_keys, query_offset, None, 0)


def window(
    num_queries: int,
    num_keys: int | None = None,
    *,
    local_window_size: int | tuple[int, int],
    query_offset: ArrayLike | None = None,
) -> Array:
    """Query i sees the keys with -left <= j - (i + query_offset) <= right (Beltagy et al. 2020).

    `local_window_size` is (left, right), or one number for both. Returns [1, T, S].
    """
    return _band(num_queries, num_keys, query_offset, *window_sides(local_window_size))


def padding(key_is_real: ArrayLike, *, query_is_real: ArrayLike | None = None) -> Array:
    """Hides padded keys: [*B, S] -> [*B, 1, 1, S]. With `query_is_real` [*B, T], padded queries see nothing.

    For `attend_single_head`, drop the head axis: `padding(real)[..., 0, :, :]`.
    """
    mask = check_boolean(key_is_real, "key_is_real")[..., None, None, :]
    if query_is_real is None:
        return mask
    return mask & check_boolean(query_is_real, "query_is_real")[..., None, :, None]


def segments(query_segments: ArrayLike, key_segments: ArrayLike | None = None) -> Array:
    """For packed sequences: a query sees the keys with its segment id. [*B, T], [*B, S] -> [*B, 1, T, S]."""
    query_segments = jnp.asarray(query_segments)
    key_segments = query_segments if key_segments is None else jnp.asarray(key_segments)
    return query_segments[..., None, :, None] == key_segments[..., None, None, :]


def local(centers: ArrayLike, num_keys: int, *, half_width: float) -> Array:
    """Luong's window |j - center| <= half_width (Luong et al. 2015). [*B, N, T] -> [*B, N, T, S].

    `normalizers.local` adds the Gaussian through which a predicted center learns.
    """
    centers = jnp.asarray(centers)[..., None]
    return jnp.abs(jnp.arange(num_keys).reshape((1,) * (centers.ndim - 1) + (-1,)) - centers) <= half_width


def combine(*masks: ArrayLike | None) -> Array | None:
    """The logical and of masks of one rank, or of shape [1, T, S]. None is skipped, and results if all are None."""
    given = [check_boolean(mask) for mask in masks if mask is not None]
    if not given:
        return None
    rank = max(mask.ndim for mask in given)
    if any(mask.ndim != rank and not (mask.ndim == 3 and mask.shape[0] == 1) for mask in given):
        raise ValueError(
            f"masks have shapes {[mask.shape for mask in given]} but need one rank, or [1, T, S]; "
            "use masks.padding for a [batch, keys] padding mask"
        )
    return functools.reduce(operator.and_, (mask.reshape((1,) * (rank - mask.ndim) + mask.shape) for mask in given))


def window_sides(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side >= 0 for side in sides):
        raise ValueError(f"local_window_size is {size!r} but needs (left, right), two integers of at least 0")
    return int(sides[0]), int(sides[1])


def resolve_offset(num_queries: int, num_keys: int, query_offset: ArrayLike | None) -> Array | int:
    if query_offset is None:
        if num_queries != num_keys and num_keys > 0:
            raise ValueError(
                f"a causal or window mask for {num_queries} queries and {num_keys} keys needs query_offset, the "
                f"position of the first query among the keys ({num_keys - num_queries} if the queries come last)"
            )
        return 0
    if isinstance(query_offset, int | np.integer):
        return int(query_offset)
    offset = jnp.asarray(query_offset)
    if offset.ndim or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"query_offset is {offset.dtype}{list(offset.shape)} but must be one integer")
    return offset.astype(jnp.int32)


def distance_limit(offset: Array | int, side: int, num_queries: int, num_keys: int) -> Array | int:
    """offset + side, as a bound on j - i. It is cut to the range of j - i, so that it cannot overflow."""
    if isinstance(offset, int):
        return min(max(offset + side, -num_queries), num_keys)
    room = np.iinfo(np.int32).max - num_queries - num_keys
    side = min(max(side, -room), room)
    return jnp.clip(offset, -num_queries - side, num_keys - side) + side


def _band(
    num_queries: int, num_keys: int | None, query_offset: ArrayLike | None, left: int | None, right: int
) -> Array:
    num_keys = num_queries if num_keys is None else num_keys
    offset = resolve_offset(num_queries, num_keys, query_offset)
    distance = jnp.arange(num_keys)[None, None, :] - jnp.arange(num_queries)[None, :, None]
    mask = distance <= distance_limit(offset, right, num_queries, num_keys)
    return mask if left is None else mask & (distance >= distance_limit(offset, -left, num_queries, num_keys))
