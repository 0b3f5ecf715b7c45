"""The layouts and types that every attention function shares, and their checks.

`*B` batch axes, `T` queries, `S` keys, `N` query heads, `K` key heads, `H` head size.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

Scorer = Callable[[Array, Array], Array]
Normalizer = Callable[[Array, Array | None], Array]


def unwrap_partial(function: Callable[..., Array]) -> tuple[Callable[..., Array], dict]:
    """The function inside a keyword-only `functools.partial`, and its keywords."""
    if isinstance(function, functools.partial) and not function.args:
        return function.func, function.keywords
    return function, {}


def as_float(x: ArrayLike) -> Array:
    """Promotes integers and booleans; floats keep their type."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def wide_type(*arrays: Array) -> jnp.dtype:
    """The type of logits and weights: at least float32."""
    return jnp.result_type(jnp.float32, *(array.dtype for array in arrays))


def widen(x: ArrayLike) -> Array:
    x = as_float(x)
    return x.astype(wide_type(x))


def is_concrete(x: object) -> bool:
    """Whether the value is known while tracing, so that it can be checked."""
    return not isinstance(x, jax.core.Tracer)


def check_query_and_key(query: ArrayLike, key: ArrayLike, *, same_size: bool) -> tuple[Array, Array]:
    query, key = as_float(query), as_float(key)
    for name, array in (("query", query), ("key", key)):
        if array.ndim < 3:
            raise ValueError(
                f"{name} has shape {array.shape} but needs [*batch, length, heads, head size]; "
                "for arrays without a head axis use attend_single_head"
            )
    if query.shape[:-3] != key.shape[:-3]:
        raise ValueError(f"query {query.shape} and key {key.shape} need the same batch axes")
    if key.shape[-2] == 0 or query.shape[-2] % key.shape[-2]:
        raise ValueError(f"query has {query.shape[-2]} heads, which must be a multiple of key's {key.shape[-2]}")
    if same_size and query.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"query has head size {query.shape[-1]} and key {key.shape[-1]}, but a dot product needs them equal; "
            "scorers.general and scorers.additive take different sizes"
        )
    return query, key


def check_value(value: ArrayLike, key: Array) -> Array:
    value = as_float(value)
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value {value.shape} must match key {key.shape} on every axis but the last")
    return value


def logits_shape(query: Array, key: Array) -> tuple[int, ...]:
    return (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])


def repeat_heads(x: Array, num_heads: int) -> Array:
    """[..., K, H] -> [..., N, H]: consecutive query heads share a key head."""
    *leading, key_heads, size = x.shape
    if key_heads == num_heads:
        return x
    # Unlike `jnp.repeat`, this keeps the sharding of the heads.
    copies = jax.lax.broadcast_in_dim(
        x, (*leading, key_heads, num_heads // key_heads, size), (*range(x.ndim - 1), x.ndim)
    )
    return copies.reshape(*leading, num_heads, size)


def check_boolean(mask: ArrayLike, name: str = "mask") -> Array:
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"{name} has type {mask.dtype} but must be boolean, with True = attend; "
            "pass `mask != 0` for a 0/1 mask, or give an additive mask as `bias`"
        )
    return mask


def check_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Returns the mask with the rank of logits of that shape."""
    return None if mask is None else _match_logits("mask", check_boolean(mask), shape)


def check_bias(bias: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Returns the bias with the rank of logits of that shape."""
    if bias is None:
        return None
    if jnp.asarray(bias).dtype == jnp.bool_:
        raise TypeError("bias is boolean but must hold numbers to add to the logits; pass booleans as `mask`")
    return _match_logits("bias", as_float(bias), shape)


def _match_logits(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    given = array.shape
    if array.ndim == 3 and given[0] == 1:
        array = array.reshape((1,) * (len(shape) - 2) + given[1:])
    if array.ndim != len(shape) or any(a not in (1, b) for a, b in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {given} but needs the logits' shape {shape} (size-1 axes allowed) or [1, T, S]; "
            "use masks.padding for a [batch, keys] padding mask, and x[None] for a [T, S] one"
        )
    return array
