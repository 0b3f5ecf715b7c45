"""Softmax and its smooth relatives."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax._core.numerics import DOMINANT_ABOVE, divide_or_zero, from_dominant_key, minus_top
from attention_jax.normalizers.rows import compiled, count_visible, masked_logits, per_row, row_shift, visible_logits


@compiled
def softmax(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """exp(z) / Σ exp(z) over the visible keys (Bridle 1990)."""
    return _softmax(masked_logits(logits, mask))


@compiled
def softmax_with_sink(logits: ArrayLike, mask: ArrayLike | None = None, *, sink_logit: ArrayLike = 0.0) -> Array:
    """exp(z) / (exp(b) + Σ exp(z)): the weights may sum to less than one.

    b = `sink_logit` is a scalar, or [N, 1, 1] for one per head. b = 0 is softmax-1 (Miller 2023).
    """
    return weights_and_sink(logits, mask, sink_logit)[0]


def weights_and_sink(logits: ArrayLike, mask: ArrayLike | None, sink_logit: ArrayLike) -> tuple[Array, Array]:
    masked = masked_logits(logits, mask)
    sink = jnp.broadcast_to(per_row("sink_logit", sink_logit, masked), (*masked.shape[:-1], 1))
    weights = _softmax(jnp.concatenate([masked, sink], axis=-1))
    return weights[..., :-1], weights[..., -1:]


@compiled
def scalable_softmax(logits: ArrayLike, mask: ArrayLike | None = None, *, strength: ArrayLike = 1.0) -> Array:
    """softmax(s · ln n · z), for n visible keys and s = `strength`, a scalar or [N, 1, 1] (Nakanishi 2025)."""
    logits, visible = visible_logits(logits, mask)
    return softmax(length_gain(logits, visible, strength) * logits, visible)


def length_gain(logits: Array, visible: Array, strength: ArrayLike) -> Array:
    return per_row("strength", strength, logits) * jnp.log(count_visible(visible, logits.dtype))


@compiled
def sigmoid(logits: ArrayLike, mask: ArrayLike | None = None) -> Array:
    """sigmoid(z - ln n), for n visible keys: no key competes with another (Ramapuram et al. 2024)."""
    logits, visible = visible_logits(logits, mask)
    return jnp.where(visible, jax.nn.sigmoid(logits - jnp.log(count_visible(visible, logits.dtype))), 0)


@jax.custom_jvp
def _softmax(masked: Array) -> Array:
    exponentials = jnp.exp(minus_top(masked, row_shift(masked)))
    return divide_or_zero(exponentials, jnp.sum(exponentials, axis=-1, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Written in the weights alone, the backward pass keeps one array per row in place of three.
    weights = _softmax(*primals)
    _, tangent = from_dominant_key(*tangents, weights > DOMINANT_ABOVE)
    return weights, weights * (tangent - jnp.sum(weights * tangent, axis=-1, keepdims=True))
