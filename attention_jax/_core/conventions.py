"""The layouts and types that every attention function shares, and their checks.

`*B` is any batch axes, `T` queries, `S` keys, `N` query heads, `K` key heads and `H` the head size.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float

Scorer: TypeAlias = Callable[[Float[Array, "*B T N Hq"], Float[Array, "*B S K Hk"]], Float[Array, "*B N T S"]]
Normalizer: TypeAlias = Callable[[Float[Array, "*rows S"], Bool[Array, "... #S"] | None], Float[Array, "*rows S"]]


def unwrap_partial(function: Callable[..., Array]) -> tuple[Callable[..., Array], dict]:
    """Returns the function inside a keyword-only `functools.partial` and its keywords, or else `function` and {}."""
    if isinstance(function, functools.partial) and not function.args:
        return function.func, function.keywords
    return function, {}


def as_float(x: ArrayLike) -> Array:
    """Converts integers and booleans to float32. Floats keep their type."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def wide_type(*arrays: Array) -> jnp.dtype:
    """Returns the type of logits and weights for these inputs, which is float32 or wider."""
    return jnp.result_type(jnp.float32, *(array.dtype for array in arrays))


def widen(x: ArrayLike) -> Array:
    """Converts `x` to float32, unless it is a wider float."""
    x = as_float(x)
    return x.astype(wide_type(x))


def is_concrete(x: object) -> bool:
    """Whether the value is known while tracing, so that it can be checked."""
    return not isinstance(x, jax.core.Tracer)


def check_query_and_key(query: ArrayLike, key: ArrayLike, *, same_size: bool) -> tuple[Array, Array]:
    """Checks the layouts [*B,T,N,Hq] and [*B,S,K,Hk], and Hq = Hk if `same_size`. Returns both as floats."""
    query = as_float(query)
    key = as_float(key)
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
    """Checks that there is a value for each key, and returns the values as floats."""
    value = as_float(value)
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value {value.shape} must match key {key.shape} on every axis but the last")
    return value


def logits_shape(query: Array, key: Array) -> tuple[int, ...]:
    """Returns (*B, N, T, S)."""
    return (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])


def repeat_heads(x: Array, num_heads: int) -> Array:
    """Repeats [..., K, H] to [..., N, H], so that consecutive query heads share a key head."""
    *leading, key_heads, size = x.shape
    if key_heads == num_heads:
        return x
    # Unlike `jnp.repeat`, this keeps the sharding of the heads.
    copies = jax.lax.broadcast_in_dim(
        x, (*leading, key_heads, num_heads // key_heads, size), (*range(x.ndim - 1), x.ndim)
    )
    return copies.reshape(*leading, num_heads, size)


def check_boolean(mask: ArrayLike, name: str = "mask") -> Array:
    """Returns the mask as an array, and raises unless it is boolean."""
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"{name} has type {mask.dtype} but must be boolean, with True = attend; "
            "pass `mask != 0` for a 0/1 mask, or give an additive mask as `bias`"
        )
    return mask


def check_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Checks a mask against logits of this shape, and returns it at their rank."""
    return None if mask is None else _match_logits("mask", check_boolean(mask), shape)


def check_bias(bias: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Checks a bias against logits of this shape, and returns it as floats at their rank."""
    if bias is None:
        return None
    if jnp.asarray(bias).dtype == jnp.bool_:
        raise TypeError("bias is boolean but must hold numbers to add to the logits; pass booleans as `mask`")
    return _match_logits("bias", as_float(bias), shape)


def _match_logits(name: str, array: Array, shape: tuple[int, ...]) -> Array:
    """Requires the logits' rank or [1,T,S], so that a [B,S] padding mask cannot pass for a [T,S] mask."""
    given = array.shape
    if array.ndim == 3 and given[0] == 1:
        array = array.reshape((1,) * (len(shape) - 2) + given[1:])
    if array.ndim != len(shape) or any(size not in (1, full) for size, full in zip(array.shape, shape, strict=True)):
        raise ValueError(
            f"{name} has shape {given} but needs the logits' shape {shape} (size-1 axes allowed) or [1, T, S]; "
            "use masks.padding for a [batch, keys] padding mask, and x[None] for a [T, S] one"
        )
    return array
