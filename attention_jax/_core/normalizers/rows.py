"""The steps that all normalizers share: finding the visible keys of each row, and shaping parameters."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from attention_jax._core.conventions import check_mask, widen
from attention_jax._core.numerics import minus_top

Function = TypeVar("Function", bound=Callable[..., Array])


def compiled(normalizer: Function) -> Function:
    """Runs a normalizer as one compiled program, so that `jax.debug_infs` does not see the -inf of hidden keys."""
    program = jax.jit(normalizer)

    @functools.wraps(normalizer)
    def run(logits: ArrayLike, mask: ArrayLike | None = None, **parameters: Any) -> Array:
        logits = widen(logits)
        return program(logits, check_mask(mask, logits.shape), **parameters)

    return cast(Function, run)


def masked_logits(logits: ArrayLike, mask: ArrayLike | None) -> Array:
    """Returns the logits in float32 or wider, with -inf at hidden keys. A finite fill could beat a real score."""
    logits = widen(logits)
    mask = check_mask(mask, logits.shape)
    return logits if mask is None else jnp.where(mask, logits, -jnp.inf)


def visible_logits(logits: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    """Returns the logits with 0 at hidden keys, so that arithmetic on them is safe, and which keys are visible."""
    logits = masked_logits(logits, mask)
    visible = logits != -jnp.inf
    return jnp.where(visible, logits, 0), visible


def shifted_logits(logits: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    """Returns the logits minus their row's largest, with -inf at hidden keys, and which keys are visible."""
    masked = masked_logits(logits, mask)
    return minus_top(masked, row_shift(masked)), masked != -jnp.inf


def sum_where(x: Array, where: Array) -> Array:
    """Sums each row over the chosen keys, to [..., 1]."""
    return jnp.sum(jnp.where(where, x, 0), axis=-1, keepdims=True)


def row_shift(masked: Array) -> Array:
    """Returns each row's largest logit [..., 1] without a gradient, or 0 for an empty row."""
    largest = jnp.max(jax.lax.stop_gradient(masked), axis=-1, keepdims=True, initial=-jnp.inf)
    return jnp.where(largest == -jnp.inf, 0, largest)


def count_visible(visible: Array, dtype: jnp.dtype) -> Array:
    """Counts each row's visible keys, to [..., 1]. An empty row counts 1, so that 1/n and ln n are finite."""
    return jnp.maximum(jnp.sum(visible, axis=-1, keepdims=True, dtype=dtype), 1)


def per_row(name: str, parameter: ArrayLike, logits: Array) -> Array:
    """Checks that a parameter is constant along the keys, and returns it at the logits' rank and type."""
    parameter = jnp.asarray(parameter, logits.dtype)
    shape = (1,) * (logits.ndim - parameter.ndim) + parameter.shape
    rows = (*logits.shape[:-1], 1)
    if len(shape) != len(rows) or any(size not in (1, full) for size, full in zip(shape, rows, strict=True)):
        raise ValueError(
            f"{name} has shape {parameter.shape} but must broadcast to {rows}; one value per head is [N, 1, 1]"
        )
    return parameter.reshape(shape)
