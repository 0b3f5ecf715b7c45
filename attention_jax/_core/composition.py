"""Attention as the composition score → normalize → mix."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax import masks, normalizers, scorers
from attention_jax._core.conventions import (
    Normalizer,
    Scorer,
    as_float,
    check_bias,
    check_mask,
    check_query_and_key,
    check_value,
    logits_shape,
    repeat_heads,
    wide_type,
    widen,
)
from attention_jax._core.products import batched_product


class Attended(NamedTuple):
    """What `attend` returns: the output [*B,T,N,Hv] and the weights [*B,N,T,S]."""

    output: Array
    weights: Array


def mix(weights: ArrayLike, value: ArrayLike) -> Array:
    """Σ_j weights[j] · value[j]. [*B,N,T,S], [*B,S,K,Hv] -> [*B,T,N,Hv], in the value's type."""
    weights, value = widen(weights), as_float(value)
    if (
        min(weights.ndim, value.ndim) < 3
        or (*weights.shape[:-3], weights.shape[-1]) != value.shape[:-2]
        or weights.shape[-3] % value.shape[-2]
    ):
        raise ValueError(
            f"weights {weights.shape} and value {value.shape} need shapes [*B,N,T,S] and [*B,S,K,Hv], with N a "
            "multiple of K; for arrays without a head axis use attend_single_head"
        )
    values = repeat_heads(value, weights.shape[-3])
    if value.dtype == jnp.bfloat16:
        # It has float32's range, so no weight is lost, and accelerators multiply it much faster.
        weights = weights.astype(value.dtype)
    mixed = batched_product(weights, values.swapaxes(-2, -3), wide_type(weights, value))
    return jnp.swapaxes(mixed, -2, -3).astype(value.dtype)


def attend(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scorer: Scorer = scorers.scaled_dot,
    normalizer: Normalizer = normalizers.softmax,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
) -> Attended:
    """mix(normalizer(scorer(query, key) + bias, mask), value) (Bahdanau et al. 2015; Vaswani et al. 2017).

    A query with no visible key gets zero weights, output and gradients. NaN or inf in such a query, or in a key or
    value that no query may see, reaches nothing.

    Args:
        query: [*B,T,N,H].
        key: [*B,S,K,H], with N a multiple of K.
        value: [*B,S,K,Hv].
        scorer: (query, key) -> logits [*B,N,T,S]. It gets the keys repeated to N heads.
        normalizer: (logits, mask or None) -> weights.
        bias: Added to the logits; -inf hides a key. It has their rank (size-1 axes allowed), or is [1,T,S].
        mask: Boolean, True = attend, shaped like `bias`.
        is_causal: Query i sees the keys j <= i + query_offset.
        query_offset: The position of the first query among the keys. Causal attention with T != S needs it.

    Returns:
        (output [*B,T,N,Hv], weights [*B,N,T,S]).
    """
    query, key = check_query_and_key(query, key, same_size=False)
    value = check_value(value, key)
    bias, mask = resolve_visibility(logits_shape(query, key), bias, mask, is_causal, query_offset)
    return compose(*zero_unseen(query, key, value, mask), scorer, normalizer, bias, mask)


def attend_single_head(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    scorer: Scorer = scorers.scaled_dot,
    normalizer: Normalizer = normalizers.softmax,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
) -> Attended:
    """`attend` in the textbook layout: query [*B,T,H], key [*B,S,H], value [*B,S,Hv]; bias, mask, weights [*B,T,S].

    The scorer still sees a head axis, so its parameters have N = 1.
    """
    query, key, value = as_float(query), as_float(key), as_float(value)
    for name, array in (("query", query), ("key", key), ("value", value)):
        if array.ndim < 2:
            raise ValueError(f"{name} has shape {array.shape} but needs [*batch, length, size]")
    shape = (*query.shape[:-1], key.shape[-2])
    bias, mask = check_bias(bias, shape), check_mask(mask, shape)
    output, weights = attend(
        query[..., None, :],
        key[..., None, :],
        value[..., None, :],
        scorer=scorer,
        normalizer=normalizer,
        bias=None if bias is None else bias[..., None, :, :],
        mask=None if mask is None else mask[..., None, :, :],
        is_causal=is_causal,
        query_offset=query_offset,
    )
    return Attended(output[..., 0, :], weights[..., 0, :, :])


def resolve_visibility(
    shape: tuple[int, ...],
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
) -> tuple[Array | None, Array | None]:
    """A finite bias, and one mask that holds every reason to hide a key, both at the logits' rank."""
    bias, mask = check_bias(bias, shape), check_mask(mask, shape)
    if is_causal:
        mask = check_mask(masks.combine(mask, masks.causal(*shape[-2:], query_offset=query_offset)), shape)
    if bias is not None:
        mask = masks.combine(mask, bias != -jnp.inf)
        bias = jnp.where(bias == -jnp.inf, 0, bias)
    if mask is not None:
        # A normalizer may count the visible keys, so the key axis is never left to broadcasting.
        mask = jnp.broadcast_to(mask, (*mask.shape[:-1], shape[-1]))
    return bias, mask


def zero_unseen(query: Array, key: Array, value: Array, mask: Array | None) -> tuple[Array, Array, Array]:
    """Zeroes the queries that see nothing and the keys and values that nothing sees, because 0 · NaN is NaN."""
    if mask is None:
        return query, key, value
    sees = jnp.swapaxes(jnp.any(mask, axis=-1), -1, -2)[..., None]
    seen = jnp.swapaxes(jnp.any(mask, axis=-2), -1, -2)[..., None]
    if seen.shape[-2] > 1:
        key, value = repeat_heads(key, seen.shape[-2]), repeat_heads(value, seen.shape[-2])
    return jnp.where(sees, query, 0), jnp.where(seen, key, 0), jnp.where(seen, value, 0)


def biased_logits(query: Array, key: Array, scorer: Scorer, bias: Array | None) -> Array:
    logits = widen(scorer(query, repeat_heads(key, query.shape[-2])))
    if logits.shape != logits_shape(query, key):
        raise ValueError(f"scorer returned shape {logits.shape} but logits are {logits_shape(query, key)}")
    return logits if bias is None else logits + bias.astype(logits.dtype)


def compose(
    query: Array,
    key: Array,
    value: Array,
    scorer: Scorer,
    normalizer: Normalizer,
    bias: Array | None,
    mask: Array | None,
) -> Attended:
    """The three steps, on arguments that are already checked."""
    logits = biased_logits(query, key, scorer, bias)
    weights = normalizer(logits, mask)
    if weights.shape != logits.shape:
        raise ValueError(f"normalizer returned shape {weights.shape} but weights are {logits.shape}")
    return Attended(mix(weights, value), weights)
