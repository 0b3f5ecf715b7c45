"""Scorers, the first step of attention: (query [*B,T,N,Hq], key [*B,S,K,Hk]) -> logits [*B,N,T,S].

Logits are float32 or wider. Bind a scorer's parameters with `functools.partial`.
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


def scaled_dot(
    query: Real[ArrayLike, "*B T N H"],
    key: Real[ArrayLike, "*B S K H"],
    *,
    scale: Real[ArrayLike, "..."] | None = None,
) -> Float[Array, "*B N T S"]:
    """The dot product, scaled so that by default its spread does not grow with the head size.

        z = scale · q·k

    Args:
        query: The queries.
        key: The keys. N is a multiple of K.
        scale: 1/√H by default. It is a scalar, or broadcasts against the logits, and may be traced.

    Returns:
        The logits, in float32 or wider.

    References:
        Vaswani et al. 2017, https://arxiv.org/abs/1706.03762

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import scorers
        >>> x = jnp.ones((1, 1, 16))
        >>> scorers.scaled_dot(x, x).item(), scorers.scaled_dot(x, x, scale=0.5).item()
        (4.0, 8.0)
    """
    logits = dot(query, key)
    return logits * jnp.asarray(jnp.shape(query)[-1] ** -0.5 if scale is None else scale, logits.dtype)


def general(
    query: Real[ArrayLike, "*B T N Hq"], key: Real[ArrayLike, "*B S K Hk"], *, kernel: Real[ArrayLike, "N Hq Hk"]
) -> Float[Array, "*B N T S"]:
    """The bilinear score, for which queries and keys may differ in size.

        z = qᵀ W k

    Args:
        query: The queries.
        key: The keys. N is a multiple of K.
        kernel: W, for each query head.

    Returns:
        The logits, in float32 or wider.

    References:
        Luong et al. 2015, https://arxiv.org/abs/1508.04025
    """
    query, key = check_query_and_key(query, key, same_size=False)
    return dot(_project("kernel", query, kernel, key.shape[-1]), key)


def additive(
    query: Real[ArrayLike, "*B T N Hq"],
    key: Real[ArrayLike, "*B S K Hk"],
    *,
    vector: Real[ArrayLike, "N A"],
    query_kernel: Real[ArrayLike, "N Hq A"] | None = None,
    key_kernel: Real[ArrayLike, "N Hk A"] | None = None,
) -> Float[Array, "*B N T S"]:
    """Scores each pair with a network of one hidden layer, of size A. Luong et al. call it "concat".

        z = vᵀ tanh(W_q q + W_k k)

    The T×S×A activations are computed a few queries at a time, forward and backward.

    Args:
        query: The queries.
        key: The keys. N is a multiple of K.
        vector: v, for each query head.
        query_kernel: W_q. Omit it if the queries are already projected to size A.
        key_kernel: W_k. Omit it if the keys are already projected to size A.

    Returns:
        The logits, in float32 or wider.

    References:
        Bahdanau et al. 2015, https://arxiv.org/abs/1409.0473
        Luong et al. 2015, https://arxiv.org/abs/1508.04025

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import scorers
        >>> logits = scorers.additive(jnp.ones((3, 1, 2)), jnp.zeros((5, 1, 2)), vector=jnp.ones((1, 2)))
        >>> logits.shape, round(float(logits[0, 0, 0]), 3)
        ((1, 3, 5), 1.523)
    """
    query, key = check_query_and_key(query, key, same_size=False)
    num_heads = query.shape[-2]
    vector = widen(vector)
    if vector.ndim != 2 or vector.shape[0] != num_heads:
        raise ValueError(f"vector has shape {vector.shape} but needs [{num_heads} heads, hidden size]")
    query = _project("query_kernel", query, query_kernel, vector.shape[-1])
    key = _project("key_kernel", repeat_heads(key, num_heads), key_kernel, vector.shape[-1])
    keys_by_head = jnp.moveaxis(key, -2, 0)
    vector = meshes.placed(vector, meshes.out_sharding(query, meshes.explicit_axes(query)[-2], None))

    # Recomputing tanh in the backward pass is faster than storing it, and takes less memory.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def score_row(one_query: Array) -> Array:
        hidden = jnp.tanh(jnp.moveaxis(one_query, -2, 0)[..., None, :] + keys_by_head)
        return jnp.moveaxis(jnp.einsum("n...a,na->n...", hidden, vector), 0, -2)

    queries = jnp.moveaxis(query, -3, 0)
    queries_per_chunk = max(1, _ADDITIVE_CHUNK // max(1, keys_by_head.size))
    if len(queries) == 1:
        return score_row(queries[0])[..., None, :]
    if queries_per_chunk >= len(queries):
        return jax.vmap(score_row, out_axes=-2)(queries)
    return jnp.moveaxis(jax.lax.map(score_row, queries, batch_size=queries_per_chunk), 0, -2)


def cosine(
    query: Real[ArrayLike, "*B T N H"], key: Real[ArrayLike, "*B S K H"], *, scale: Real[ArrayLike, "..."] = 1.0
) -> Float[Array, "*B N T S"]:
    """The cosine of the angle between every query and every key. A zero vector scores 0.

        z = scale · q·k / (‖q‖ ‖k‖)

    Args:
        query: The queries.
        key: The keys. N is a multiple of K.
        scale: A scalar, or an array that broadcasts against the logits. It may be traced.

    Returns:
        The logits, in float32 or wider.

    References:
        Graves et al. 2014, https://arxiv.org/abs/1410.5401
    """
    query, key = check_query_and_key(query, key, same_size=True)
    return scaled_dot(_unit_length(query), _unit_length(key), scale=scale)


def pairwise(fn: Callable[[Float[Array, " Hq"], Float[Array, " Hk"]], Real[Array, ""]]) -> Scorer:
    """Makes a scorer from a function of one query and one key.

    Args:
        fn: Takes the two vectors and returns their logit. It must work under `jax.vmap`.

    Returns:
        The scorer that applies `fn` to every pair, in every head and example.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import scorers
        >>> by_distance = scorers.pairwise(lambda q, k: -jnp.sum((q - k) ** 2))
        >>> logits = by_distance(jnp.zeros((3, 1, 2)), jnp.ones((5, 1, 2)))
        >>> logits.shape, float(logits[0, 0, 0])
        ((1, 3, 5), -2.0)
    """

    @functools.wraps(fn)
    def scorer(query: Array, key: Array) -> Array:
        query, key = check_query_and_key(query, key, same_size=False)
        over_keys = jax.vmap(fn, (None, 0))
        over_queries = jax.vmap(over_keys, (0, None))
        mapped = jax.vmap(over_queries, (1, 1))
        for _ in query.shape[:-3]:
            mapped = jax.vmap(mapped)
        logits = widen(mapped(widen(query), widen(repeat_heads(key, query.shape[-2]))))
        if logits.ndim != query.ndim:
            raise ValueError(f"fn returned shape {logits.shape[query.ndim :]} for one pair but must return a scalar")
        return logits

    return scorer


def soft_capped(scorer: Scorer, *, cap: Real[ArrayLike, ""]) -> Scorer:
    """Bounds a scorer's logits z smoothly between -cap and cap.

        cap · tanh(z / cap)

    Args:
        scorer: The scorer to bound.
        cap: Positive and finite; Gemma 2 uses 50. Any other value raises, or gives NaN if it is traced.

    Returns:
        The capped scorer.

    References:
        Gemma Team 2024, https://arxiv.org/abs/2408.00118
    """
    check_cap("cap", cap)
    return functools.partial(capped_scores, scorer=scorer, cap=cap)


def capped_scores(query: Array, key: Array, *, scorer: Scorer, cap: ArrayLike) -> Array:
    """The function that `soft_capped` binds. Layers recognize it, and pass its cap to the fused back ends."""
    logits = scorer(query, key)
    cap = cap_or_nan(cap, logits.dtype)
    return cap * jnp.tanh(logits / cap)


def check_cap(name: str, cap: ArrayLike) -> None:
    """Raises unless the cap is a scalar that is positive and finite, or traced."""
    if jnp.ndim(cap) or (is_concrete(cap) and not 0 < float(cap) < math.inf):  # type: ignore[arg-type]
        raise ValueError(f"{name} is {cap} but must be one positive, finite number")


def cap_or_nan(cap: ArrayLike, dtype: jnp.dtype) -> Array:
    """Turns a cap that is not positive into NaN, because `check_cap` cannot raise for a traced one."""
    cap = jnp.asarray(cap, dtype)
    return jnp.where(cap > 0, cap, jnp.nan)


def _project(name: str, x: Array, kernel: ArrayLike | None, size: int) -> Array:
    """Maps each head of `x` to `size` features. Without a kernel, `x` must already have that size."""
    needed = (*x.shape[-2:], size)
    if kernel is None and x.shape[-1] == size:
        return widen(x)
    if kernel is None or jnp.shape(kernel) != needed:
        raise ValueError(f"{name} is {None if kernel is None else jnp.shape(kernel)} but needs shape {needed}")
    return jnp.einsum("...nh,nha->...na", widen(x), widen(kernel), out_sharding=meshes.sharding_of(x))


def _unit_length(x: Array) -> Array:
    x = widen(x)
    # Dividing by the largest component first keeps the squares from overflowing or underflowing.
    x = divide_or_zero(x, jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True)))
    squared_norm = jnp.sum(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.where(squared_norm == 0, 1, squared_norm))
