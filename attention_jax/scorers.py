"""Score: (query [*B,T,N,Hq], key [*B,S,K,Hk]) -> logits [*B,N,T,S], at least float32.

Bind a scorer's parameters with `functools.partial`.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, Real

from attention_jax._core import meshes
from attention_jax._core.conventions import Scorer, check_query_and_key, is_concrete, repeat_heads, wide_type, widen
from attention_jax._core.numerics import divide_or_zero
from attention_jax._core.products import batched_product

__all__ = ["additive", "cosine", "dot", "general", "pairwise", "scaled_dot", "soft_capped"]

# Additive scoring holds at most about this many hidden activations (16 MB) at once.
_ADDITIVE_CHUNK = 2**22


def dot(query: Real[ArrayLike, "*B T N H"], key: Real[ArrayLike, "*B S K H"]) -> Float[Array, "*B N T S"]:
    """The dot product of every query with every key.

        z = q·k

    For components of unit variance, its standard deviation is √H.

    Args:
        query: The queries.
        key: The keys. N is a multiple of K, and consecutive query heads share a key head.

    Returns:
        The logits, in float32 or wider.

    References:
        Luong et al. 2015, https://arxiv.org/abs/1508.04025

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import scorers
        >>> query, key = jnp.ones((3, 2, 4)), jnp.ones((5, 2, 4))
        >>> logits = scorers.dot(query, key)
        >>> logits.shape, float(logits[0, 0, 0])
        ((2, 3, 5), 4.0)
    """
    query, key = check_query_and_key(query, key, same_size=True)
    key = repeat_heads(key, query.shape[-2])
    return batched_product(query.swapaxes(-2, -3), jnp.moveaxis(key, -3, -1), wide_type(query, key))


def scaled_dot(query: ArrayLike, key: ArrayLike, *, scale: ArrayLike | None = None) -> Array:
    """scale · q·k, with scale = 1/√H by default (Vaswani et al. 2017). The scale may be traced."""
    logits = dot(query, key)
    return logits * jnp.asarray(jnp.shape(query)[-1] ** -0.5 if scale is None else scale, logits.dtype)


def general(query: ArrayLike, key: ArrayLike, *, kernel: ArrayLike) -> Array:
    """qᵀ W k, with a kernel W of shape [N, Hq, Hk] (Luong et al. 2015)."""
    query, key = check_query_and_key(query, key, same_size=False)
    return dot(_project("kernel", query, kernel, key.shape[-1]), key)


def additive(
    query: ArrayLike,
    key: ArrayLike,
    *,
    vector: ArrayLike,
    query_kernel: ArrayLike | None = None,
    key_kernel: ArrayLike | None = None,
) -> Array:
    """vᵀ tanh(W_q q + W_k k) (Bahdanau et al. 2015; the "concat" score of Luong et al. 2015).

    `vector` is [N, A], `query_kernel` [N, Hq, A] and `key_kernel` [N, Hk, A]. Omit a kernel if that side is
    projected already. The T×S×A activations are computed a few queries at a time, forward and backward.
    """
    query, key = check_query_and_key(query, key, same_size=False)
    num_heads, vector = query.shape[-2], widen(vector)
    if vector.ndim != 2 or vector.shape[0] != num_heads:
        raise ValueError(f"vector has shape {vector.shape} but needs [{num_heads} heads, hidden size]")
    query = _project("query_kernel", query, query_kernel, vector.shape[-1])
    key = _project("key_kernel", repeat_heads(key, num_heads), key_kernel, vector.shape[-1])
    keys = jnp.moveaxis(key, -2, 0)

    # Recomputing tanh in the backward pass is faster than storing it, as well as smaller.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score_row(one_query: Array) -> Array:
        hidden = jnp.tanh(jnp.moveaxis(one_query, -2, 0)[..., None, :] + keys)
        return jnp.moveaxis(jnp.einsum("n...a,na->n...", hidden, vector), 0, -2)

    queries = jnp.moveaxis(query, -3, 0)
    chunk = max(1, _ADDITIVE_CHUNK // max(1, keys.size))
    if len(queries) == 1:
        return score_row(queries[0])[..., None, :]
    if chunk >= len(queries):
        return jax.vmap(score_row, out_axes=-2)(queries)
    return jnp.moveaxis(jax.lax.map(score_row, queries, batch_size=chunk), 0, -2)


def cosine(query: ArrayLike, key: ArrayLike, *, scale: ArrayLike = 1.0) -> Array:
    """scale · q·k / (|q| |k|) (Graves et al. 2014). A zero vector scores 0."""
    query, key = check_query_and_key(query, key, same_size=True)
    return scaled_dot(_unit(query), _unit(key), scale=scale)


def pairwise(fn: Callable[[Array, Array], Array]) -> Scorer:
    """Lifts fn(query vector [Hq], key vector [Hk]) -> scalar to a scorer, with `vmap`."""

    @functools.wraps(fn)
    def scorer(query: Array, key: Array) -> Array:
        query, key = check_query_and_key(query, key, same_size=False)
        lifted = jax.vmap(jax.vmap(jax.vmap(fn, (None, 0)), (0, None)), (1, 1))
        for _ in query.shape[:-3]:
            lifted = jax.vmap(lifted)
        logits = widen(lifted(widen(query), widen(repeat_heads(key, query.shape[-2]))))
        if logits.ndim != query.ndim:
            raise ValueError(f"fn returned shape {logits.shape[query.ndim :]} for one pair but must return a scalar")
        return logits

    return scorer


def soft_capped(scorer: Scorer, *, cap: ArrayLike) -> Scorer:
    """The scorer cap · tanh(z / cap), where z is `scorer`'s result (Gemma Team 2024, with cap = 50)."""
    check_cap("cap", cap)
    return functools.partial(capped_scores, scorer=scorer, cap=cap)


def capped_scores(query: Array, key: Array, *, scorer: Scorer, cap: ArrayLike) -> Array:
    logits = scorer(query, key)
    cap = usable_cap(cap, logits.dtype)
    return cap * jnp.tanh(logits / cap)


def check_cap(name: str, cap: ArrayLike) -> None:
    if jnp.ndim(cap) or (is_concrete(cap) and not 0 < float(cap) < math.inf):  # type: ignore[arg-type]
        raise ValueError(f"{name} is {cap} but must be one positive, finite number")


def usable_cap(cap: ArrayLike, dtype: jnp.dtype) -> Array:
    """A traced cap cannot raise, so one that `check_cap` would refuse becomes NaN."""
    cap = jnp.asarray(cap, dtype)
    return jnp.where(cap > 0, cap, jnp.nan)


def _project(name: str, x: Array, kernel: ArrayLike | None, size: int) -> Array:
    needed = (*x.shape[-2:], size)
    if kernel is None and x.shape[-1] == size:
        return widen(x)
    if kernel is None or jnp.shape(kernel) != needed:
        raise ValueError(f"{name} is {None if kernel is None else jnp.shape(kernel)} but needs shape {needed}")
    return jnp.einsum("...nh,nha->...na", widen(x), widen(kernel), out_sharding=meshes.sharding_of(x))


def _unit(x: Array) -> Array:
    x = widen(x)
    # Dividing by the largest component first keeps the squares from overflowing or underflowing.
    x = divide_or_zero(x, jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True)))
    squared = jnp.sum(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.where(squared == 0, 1, squared))
