"""The backward pass of dot-product attention in closed form, so that one can see where a gradient dies."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax import jacobian, normalizers, scorers
from attention_jax._core import composition
from attention_jax._core.conventions import (
    Normalizer,
    check_query_and_key,
    check_value,
    logits_shape,
    repeat_heads,
    widen,
)
from attention_jax._core.numerics import safe_norm
from attention_jax.stats.rows import RowGradients, centered_norm

__all__ = ["Backward", "RowNorms", "backward"]


class RowNorms(NamedTuple):
    """The norm of each row's gradient at each stage, and whether the row is starved; each [*B,N,T].

    `weights` is centered over the visible keys, since a softmax discards any constant. A row of n visible keys is
    starved if its transmission, n · `logits` / `weights`, is under 0.01.
    """

    output: Array
    weights: Array
    logits: Array
    query: Array
    starved: Array


class Backward(NamedTuple):
    """The gradient at each stage, shaped like that stage, and its norm by row."""

    weights: Array
    logits: Array
    query: Array
    key: Array
    value: Array
    rows: RowNorms


def backward(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    output_gradient: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    normalizer: Normalizer = normalizers.softmax,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
) -> Backward:
    """Carries the gradient G at the output [*B,T,N,Hv] back through scaled dot-product `attend`.

        dP = G Vᵀ        dZ = Jᵀ dP        dQ = scale · dZ K        dK = scale · dZᵀ Q        dV = Pᵀ G

    P is the weights, Z the logits and J the normalizer's Jacobian. Unlike autodiff, dZ stays accurate in saturated
    rows. The other arguments are those of `attend`.
    """
    query, key = check_query_and_key(widen(query), widen(key), same_size=True)
    value, upstream = widen(check_value(value, key)), widen(output_gradient)
    if upstream.shape != (needed := (*query.shape[:-1], value.shape[-1])):
        raise ValueError(f"output_gradient has shape {upstream.shape} but needs the output's {needed}")
    shape, key_heads = logits_shape(query, key), key.shape[-2]
    bias, mask = composition.resolve_visibility(shape, bias, mask, is_causal, query_offset)
    query, key, value = composition.zero_unseen(query, key, value, mask)
    visible = jnp.broadcast_to(True if mask is None else mask, shape)
    scale = jnp.asarray(query.shape[-1] ** -0.5 if scale is None else scale, query.dtype)
    logits = composition.biased_logits(query, key, functools.partial(scorers.scaled_dot, scale=scale), bias)

    def to_keys(by_pair: Array, by_query: Array) -> Array:
        by_head = jnp.einsum("...nts,...tnh->...snh", by_pair, by_query)
        groups = (*by_head.shape[:-2], key_heads, shape[-3] // key_heads, by_head.shape[-1])
        return by_head.reshape(groups).sum(axis=-2)

    at_weights = jnp.where(visible, scorers.dot(upstream, value), 0)
    at_logits = jacobian.vjp(normalizer, logits, at_weights, mask)
    at_query = scale * composition.mix(at_logits, repeat_heads(key, shape[-3]))
    norms = RowGradients(centered_norm(at_weights, visible), safe_norm(at_logits))
    return Backward(
        weights=at_weights,
        logits=at_logits,
        query=at_query,
        key=scale * to_keys(at_logits, query),
        value=to_keys(normalizer(logits, mask), upstream),
        rows=RowNorms(
            output=jnp.swapaxes(safe_norm(upstream), -1, -2),
            weights=norms.weights,
            logits=norms.logits,
            query=jnp.swapaxes(safe_norm(at_query), -1, -2),
            starved=norms.is_starved(jnp.sum(visible, axis=-1)),
        ),
    )
