"""The backward pass of dot-product attention in closed form, which shows at what stage a gradient vanishes."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Integer, Real

from attention_jax import jacobian, normalizers, scorers
from attention_jax._core import composition
from attention_jax._core.call import AttentionCall
from attention_jax._core.conventions import (
    Normalizer,
    check_query_and_key,
    check_value,
    logits_shape,
    repeat_heads,
    widen,
)
from attention_jax._core.numerics import safe_norm
from attention_jax._core.stats.rows import RowGradients, centered_norm

__all__ = ["Backward", "RowNorms", "backward"]


class RowNorms(NamedTuple):
    """The norm of each row's gradient at each stage of attention.

    Attributes:
        output: At the row's output.
        weights: At its weights. The gradient is first centered over the visible keys, since a softmax discards any
            constant.
        logits: At its logits.
        query: At its query.
        starved: Whether the row's transmission, n · `logits` / `weights` for n visible keys, is under 0.01. A row
            that no gradient reaches is not starved.
    """

    output: Float[Array, "*B N T"]
    weights: Float[Array, "*B N T"]
    logits: Float[Array, "*B N T"]
    query: Float[Array, "*B N T"]
    starved: Bool[Array, "*B N T"]


class Backward(NamedTuple):
    """The gradient at each stage of attention, in the notation of `backward`.

    Attributes:
        weights: dP, with 0 at hidden keys.
        logits: dZ.
        query: dQ.
        key: dK, summed over the query heads that share a key head.
        value: dV, summed in the same way.
        rows: The norms by row.
    """

    weights: Float[Array, "*B N T S"]
    logits: Float[Array, "*B N T S"]
    query: Float[Array, "*B T N H"]
    key: Float[Array, "*B S K H"]
    value: Float[Array, "*B S K Hv"]
    rows: RowNorms


def backward(
    query: Real[ArrayLike, "*B T N H"],
    key: Real[ArrayLike, "*B S K H"],
    value: Real[ArrayLike, "*B S K Hv"],
    output_gradient: Real[ArrayLike, "*B T N Hv"],
    *,
    scale: Real[ArrayLike, ""] | None = None,
    normalizer: Normalizer = normalizers.softmax,
    bias: Real[ArrayLike, "*#B #N #T #S"] | None = None,
    mask: Bool[ArrayLike, "*#B #N #T #S"] | None = None,
    is_causal: bool = False,
    query_offset: Integer[ArrayLike, ""] | None = None,
) -> Backward:
    """Carries a gradient back through scaled dot-product `attend`, and keeps it at every stage.

        dP = G Vᵀ        dZ = Jᵀ dP        dQ = scale · dZ K        dK = scale · dZᵀ Q        dV = Pᵀ G

    P is the weights, Z the logits and J the normalizer's Jacobian. dZ comes from `jacobian.vjp`, so it stays accurate
    in saturated rows, where autodiff of the textbook formulas does not.

    Args:
        query: Q.
        key: K. The query heads are a multiple of the key heads.
        value: V.
        output_gradient: G, the gradient at the output.
        scale: The multiplier of q·k, by default 1/√H.
        normalizer: As in `attend`.
        bias: As in `attend`.
        mask: As in `attend`.
        is_causal: As in `attend`.
        query_offset: As in `attend`.

    Returns:
        The gradients, in float32 or wider, and their norms by row.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from attention_jax import gradient_flow
        >>> one = jnp.ones((1, 1, 1))
        >>> key = jnp.array([20.0, 0.0]).reshape(2, 1, 1)
        >>> value = jnp.array([1.0, 2.0]).reshape(2, 1, 1)
        >>> rows = jax.jit(gradient_flow.backward)(one, key, value, one).rows
        >>> print(f"{rows.weights.item():.2f} {rows.logits.item():.1e} {rows.starved.item()}")
        0.71 2.9e-09 True
    """
    query, key = check_query_and_key(widen(query), widen(key), same_size=True)
    value = widen(check_value(value, key))
    grad_output = widen(output_gradient)
    output_shape = (*query.shape[:-1], value.shape[-1])
    if grad_output.shape != output_shape:
        raise ValueError(f"output_gradient has shape {grad_output.shape} but needs the output's {output_shape}")
    shape = logits_shape(query, key)
    num_heads = query.shape[-2]
    key_heads = key.shape[-2]
    scale = jnp.asarray(query.shape[-1] ** -0.5 if scale is None else scale, query.dtype)
    scorer = functools.partial(scorers.scaled_dot, scale=scale)
    call = AttentionCall.build(
        query, key, value, bias, mask, scorer=scorer, is_causal=is_causal, query_offset=query_offset
    )
    bias, mask = call.whole_bias_and_mask()
    query, key, value = composition.guarded_inputs(call, mask)
    visible = jnp.broadcast_to(True if mask is None else mask, shape)
    logits = composition.biased_logits(call, query, key, bias)

    def sum_over_queries(by_pair: Array, by_query: Array) -> Array:
        """[*B,N,T,S], [*B,T,N,H] -> [*B,S,K,H]."""
        by_head = jnp.einsum("...nts,...tnh->...snh", by_pair, by_query)
        grouped_shape = (*by_head.shape[:-2], key_heads, num_heads // key_heads, by_head.shape[-1])
        return by_head.reshape(grouped_shape).sum(axis=-2)

    grad_weights = jnp.where(visible, scorers.dot(grad_output, value), 0)
    grad_logits = jacobian.vjp(normalizer, logits, grad_weights, mask)
    grad_query = scale * composition.mix(grad_logits, repeat_heads(key, num_heads))
    norms = RowGradients(centered_norm(grad_weights, visible), safe_norm(grad_logits))
    return Backward(
        weights=grad_weights,
        logits=grad_logits,
        query=grad_query,
        key=scale * sum_over_queries(grad_logits, query),
        value=sum_over_queries(normalizer(logits, mask), grad_output),
        rows=RowNorms(
            output=jnp.swapaxes(safe_norm(grad_output), -1, -2),
            weights=norms.weights,
            logits=norms.logits,
            query=jnp.swapaxes(safe_norm(grad_query), -1, -2),
            starved=norms.is_starved(jnp.sum(visible, axis=-1)),
        ),
    )
