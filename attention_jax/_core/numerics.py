"""Arithmetic that stays finite and accurate in empty and saturated rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A key with more than this share of its row's weight is *dominant*. No rounding can give a row two of them.
DOMINANT_ABOVE = 0.6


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
    """z - top, and exactly 0 at the top key.

    A compiler may fuse scale · z - top into one rounding, which for a huge logit is off by enough to overflow exp.
    """
    return jnp.where(logits >= top, 0, logits - top)


minus_top.defjvp(lambda primals, tangents: (minus_top(*primals), tangents[0] - tangents[1]))


def lowest_for_empty(top: Array) -> Array:
    """A finite number to subtract from a row whose top is -inf."""
    return jnp.maximum(top, jnp.finfo(top.dtype).min)


def ratio_to(low: Array, high: Array) -> Array:
    """exp(low - high), and 0 where `low` is -inf."""
    return jnp.exp(low - lowest_for_empty(high))


def from_dominant_key(tangent: Array, is_dominant: Array) -> tuple[Array, Array]:
    """The tangent of a row's dominant logit [..., 1], or 0 if it has none, and the logits' tangent relative to that.

    A softmax ignores the shift, but its gradient becomes exact: run backward, this gives the dominant key minus the
    sum of the other keys' gradients. The usual formula p (g - p·g) subtracts two nearly equal numbers there, and in a
    saturated row returns little but the rounding error of the products that made them.
    """
    anchor = jnp.sum(jnp.where(is_dominant, tangent, 0), axis=-1, keepdims=True)
    return anchor, jnp.where(is_dominant, 0, tangent - anchor)


class Exponentials(NamedTuple):
    """The start of a softmax over logits z [..., S]: the top logit, exp(z - top) and its sum.

    Derivatives take `top` to follow the dominant key, and to be constant in a row that has none.
    """

    top: Array
    values: Array
    total: Array

    @classmethod
    def of(cls, logits: Array, *, are_rounded: bool = False) -> "Exponentials":
        """Logits straight from a matrix product `are_rounded`, and so are spared the care that `minus_top` takes."""
        top, values = _exponentiate(logits, are_rounded)
        return cls(top, values, jnp.sum(values, axis=-1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exponentiate(logits: Array, are_rounded: bool) -> tuple[Array, Array]:
    top = jnp.max(logits, axis=-1, initial=-jnp.inf)
    shift = lowest_for_empty(top)[..., None]
    return top, jnp.exp(logits - shift if are_rounded else minus_top(logits, shift))


@_exponentiate.defjvp
def _exponentiate_jvp(are_rounded: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    top, values, total = Exponentials.of(*primals, are_rounded=are_rounded)
    anchor, relative = from_dominant_key(*tangents, values > DOMINANT_ABOVE * total[..., None])
    return (top, values), (anchor[..., 0], values * relative)
