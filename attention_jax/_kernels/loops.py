"""Loops over the corners of blocks, and updates of one block in the arrays that those loops carry."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Carry = TypeVar("Carry")
# A corner is the first example and head of a tile, or the first query and key of a block.
Corner = tuple[Any, Any]


def write_at(x: Array, part: Array, *starts: Any) -> Array:
    """Returns `x` with `part` written at these starts, and at 0 on the later axes."""
    return jax.lax.dynamic_update_slice(x, part, as_indices(*starts, *[0] * (x.ndim - len(starts))))


def add_at(x: Array, part: Array, *starts: Any) -> Array:
    """Returns `x` with `part` added at these starts, and at 0 on the later axes."""
    indices = as_indices(*starts, *[0] * (x.ndim - len(starts)))
    return jax.lax.dynamic_update_slice(x, jax.lax.dynamic_slice(x, indices, part.shape) + part, indices)


def as_indices(*starts: Any) -> list[Array]:
    return [jnp.asarray(start, jnp.int32) for start in starts]


def loop(visit: Callable[[Carry, Corner], Carry], carry: Carry, corners: np.ndarray) -> Carry:
    """Runs `carry = visit(carry, corner)` for each column of `corners` [2, count]."""
    if corners.shape[1] <= 1:
        return visit(carry, tuple(corners[:, 0].tolist())) if corners.size else carry

    # Each step gets its corner from the step before. If it read the corner from the table itself, XLA would fuse that
    # slice into the masked exponential, and then fail to vectorize it on a CPU.
    def step(state: tuple[Carry, Corner], next_corner: Corner) -> tuple[tuple[Carry, Corner], None]:
        return (visit(*state), next_corner), None

    corners = corners.astype(np.int32)
    (carry, _), _ = jax.lax.scan(step, (carry, tuple(corners[:, 0])), tuple(np.roll(corners, -1, axis=1)))
    return carry


def loop_where(visit: Callable[[Carry, Corner], Carry], carry: Carry, corners: np.ndarray, chosen: Array) -> Carry:
    """Like `loop`, for the columns that `chosen` marks at run time."""
    ordered = jnp.asarray(corners, jnp.int32)[:, jnp.argsort(~chosen, stable=True)]

    def step(index: Array, state: tuple[Carry, Corner]) -> tuple[Carry, Corner]:
        return visit(*state), tuple(ordered.at[:, index + 1].get(mode="clip"))

    return jax.lax.fori_loop(0, jnp.sum(chosen, dtype=jnp.int32), step, (carry, tuple(ordered[:, 0])))[0]
