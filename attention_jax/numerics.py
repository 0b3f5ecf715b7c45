"""Arithmetic that stays finite and accurate in empty and saturated rows."""

import jax
import jax.numpy as jnp
from jax import Array


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """The quotient where the numerator vanishes with the denominator, with finite gradients there."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def safe_norm(x: Array) -> Array:
    """The norm of the last axis, with no underflow in the squares and a finite gradient at zero."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True, initial=0))
    return largest[..., 0] * safe_sqrt(jnp.sum(divide_or_zero(x, largest) ** 2, axis=-1))


def safe_sqrt(x: Array) -> Array:
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def is_top(x: Array) -> Array:
    """True at one largest entry of each row."""
    keys = jax.lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1)
    largest = jnp.max(x, axis=-1, keepdims=True, initial=-jnp.inf)
    # Two plain reductions are several times faster on a CPU than an argmax.
    return keys == jnp.max(jnp.where(x == largest, keys, 0), axis=-1, keepdims=True, initial=0)


@jax.custom_jvp
def minus_top(logits: Array, top: Array) -> Array:
    """z - top, for a constant top, and exactly 0 at the top key.

    A compiler may fuse scale · z - top into one rounding, which for a huge logit is off by enough to overflow exp.
    """
    return jnp.where(logits >= top, 0, logits - top)


minus_top.defjvp(lambda primals, tangents: (minus_top(*primals), tangents[0]))


def lowest_for_empty(top: Array) -> Array:
    """A finite number to subtract from a row whose top is -inf."""
    return jnp.maximum(top, jnp.finfo(top.dtype).min)


def ratio_to(low: Array, high: Array) -> Array:
    """exp(low - high), and 0 where `low` is -inf."""
    return jnp.exp(low - lowest_for_empty(high))
