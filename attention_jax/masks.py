"""Boolean masks. **True means attend**; many tutorials use the opposite."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Integer, Real, Shaped

from attention_jax._core.conventions import check_boolean

__all__ = ["causal", "combine", "local", "padding", "segments", "window"]


def causal(
    num_queries: int, num_keys: int | None = None, *, query_offset: Integer[ArrayLike, ""] | None = None
) -> Bool[Array, "1 T S"]:
    """Hides the keys that come after each query.

        query i sees key j if j <= i + query_offset

    Args:
        num_queries: T.
        num_keys: S, by default T.
        query_offset: The position of the first query among the keys. It may be traced. It is required if T != S,
            where the alignment would otherwise be ambiguous.

    Returns:
        One mask for all examples and heads.

    References:
        Vaswani et al. 2017, https://arxiv.org/abs/1706.03762

    Example:
        >>> from attention_jax import masks
        >>> print(masks.causal(2, 4, query_offset=1)[0].astype(int))
        [[1 1 0 0]
         [1 1 1 0]]
    """
    return _band(num_queries, num_keys, query_offset, None, 0)


def window(
    num_queries: int,
    num_keys: int | None = None,
    *,
    local_window_size: int | tuple[int, int],
    query_offset: Integer[ArrayLike, ""] | None = None,
) -> Bool[Array, "1 T S"]:
    """Hides the keys outside a sliding window around each query.

        query i sees key j if -left <= j - (i + query_offset) <= right

    Args:
        num_queries: T.
        num_keys: S, by default T.
        local_window_size: (left, right), or one number for both.
        query_offset: The position of the first query among the keys. It may be traced, and is required if T != S.

    Returns:
        One mask for all examples and heads.

    References:
        Beltagy et al. 2020, https://arxiv.org/abs/2004.05150

    Example:
        >>> from attention_jax import masks
        >>> print(masks.window(3, local_window_size=(1, 0))[0].astype(int))
        [[1 0 0]
         [1 1 0]
         [0 1 1]]
    """
    return _band(num_queries, num_keys, query_offset, *window_sides(local_window_size))


def padding(
    key_is_real: Bool[ArrayLike, "*#B S"], *, query_is_real: Bool[ArrayLike, "*#B T"] | None = None
) -> Bool[Array, "*B 1 #T S"]:
    """Hides padded keys.

    For `attend_single_head`, drop the head axis: `padding(is_real)[..., 0, :, :]`.

    Args:
        key_is_real: False at padded keys.
        query_is_real: False at padded queries, which then see nothing.

    Returns:
        The mask. Without `query_is_real`, its query axis has size 1.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import masks
        >>> tokens = jnp.array([[7, 4, 0], [5, 0, 0]])
        >>> masks.padding(tokens != 0).shape
        (2, 1, 1, 3)
    """
    mask = check_boolean(key_is_real, "key_is_real")[..., None, None, :]
    if query_is_real is None:
        return mask
    return mask & check_boolean(query_is_real, "query_is_real")[..., None, :, None]


def segments(
    query_segments: Shaped[ArrayLike, "*#B T"], key_segments: Shaped[ArrayLike, "*#B S"] | None = None
) -> Bool[Array, "*B 1 T S"]:
    """Keeps apart the sequences that are packed into one row.

    Args:
        query_segments: The id of the sequence that each query belongs to.
        key_segments: The same for each key, by default `query_segments`.

    Returns:
        True where a query and a key have the same id.
    """
    query_segments = jnp.asarray(query_segments)
    key_segments = query_segments if key_segments is None else jnp.asarray(key_segments)
    return query_segments[..., None, :, None] == key_segments[..., None, None, :]


def local(centers: Real[ArrayLike, "*rows"], num_keys: int, *, half_width: float) -> Bool[Array, "*rows S"]:
    """Hides the keys outside a window whose center is given for each row.

        a row sees key j if |j - center| <= half_width

    `normalizers.local` adds the Gaussian through which a predicted center gets a gradient.

    Args:
        centers: A position among the keys for each row, usually [*B,N,T]. It may be fractional.
        num_keys: S.
        half_width: How far the window reaches on each side.

    Returns:
        The mask.

    References:
        Luong et al. 2015, https://arxiv.org/abs/1508.04025
    """
    centers = jnp.asarray(centers)[..., None]
    key_positions = jnp.arange(num_keys).reshape((1,) * (centers.ndim - 1) + (-1,))
    return jnp.abs(key_positions - centers) <= half_width


def combine(*masks: Bool[ArrayLike, "..."] | None) -> Bool[Array, "..."] | None:
    """Joins masks with a logical and.

    Args:
        *masks: They must have one rank, or the shape [1,T,S]. None is skipped.

    Returns:
        True where every mask is true, or None if there is no mask.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import masks
        >>> is_real = jnp.array([[True, True, False]])
        >>> print(masks.combine(masks.causal(3), masks.padding(is_real))[0, 0].astype(int))
        [[1 0 0]
         [1 1 0]
         [1 1 0]]
    """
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
    """Checks a `local_window_size`, and returns it as (left, right)."""
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side >= 0 for side in sides):
        raise ValueError(f"local_window_size is {size!r} but needs (left, right), two integers of at least 0")
    return int(sides[0]), int(sides[1])


def resolve_offset(num_queries: int, num_keys: int, query_offset: ArrayLike | None) -> Array | int:
    """Checks a `query_offset`, and returns it as a Python integer, or as an int32 scalar if it is an array."""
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
    """Returns offset + side as a bound on j - i. It is clipped to the range of j - i, so that it cannot overflow."""
    if isinstance(offset, int):
        return min(max(offset + side, -num_queries), num_keys)
    largest_side = np.iinfo(np.int32).max - num_queries - num_keys
    side = min(max(side, -largest_side), largest_side)
    return jnp.clip(offset, -num_queries - side, num_keys - side) + side


def _band(
    num_queries: int, num_keys: int | None, query_offset: ArrayLike | None, left: int | None, right: int
) -> Array:
    """Returns the mask -left <= j - (i + query_offset) <= right. A `left` of None is no limit."""
    num_keys = num_queries if num_keys is None else num_keys
    offset = resolve_offset(num_queries, num_keys, query_offset)
    distance = jnp.arange(num_keys)[None, None, :] - jnp.arange(num_queries)[None, :, None]
    mask = distance <= distance_limit(offset, right, num_queries, num_keys)
    return mask if left is None else mask & (distance >= distance_limit(offset, -left, num_queries, num_keys))
