"""Arithmetic that stays finite and accurate in empty and saturated rows.

A row's *top* is its largest logit, which is -inf if the row is empty.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# A key with more than this share of its row's weight is *dominant*. The share is far enough above a half that rounding
# cannot give a row two dominant keys.
DOMINANT_ABOVE = 0.6


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divides so that 0 / 0 is 0, with finite gradients. The numerator must be 0 wherever the denominator is."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def safe_norm(x: Array) -> Array:
    """Returns the norm over the last axis, with no underflow in the squares and a finite gradient at zero."""
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(x), axis=-1, keepdims=True, initial=0))
    return largest[..., 0] * safe_sqrt(jnp.sum(divide_or_zero(x, largest) ** 2, axis=-1))


def safe_sqrt(x: Array) -> Array:
    """Returns √x. Where x <= 0, the result and its gradient are 0."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def is_top(x: Array) -> Array:
    """Marks the largest entry of each row, and only one of them in a tie."""
    key_index = jax.lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1)
    largest = jnp.max(x, axis=-1, keepdims=True, initial=-jnp.inf)
    # Two plain reductions are several times faster on a CPU than an argmax.
    return key_index == jnp.max(jnp.where(x == largest, key_index, 0), axis=-1, keepdims=True, initial=0)


@jax.custom_jvp
def minus_top(logits: Array, top: Array) -> Array:
    """Returns z - top, and exactly 0 at the top key.

    A compiler may fuse scale · z - top into one operation, which does not round the product as the top was rounded.
    For a huge logit, the difference is enough to overflow exp.
    """
    return jnp.where(logits >= top, 0, logits - top)


minus_top.defjvp(lambda primals, tangents: (minus_top(*primals), tangents[0] - tangents[1]))


def finite_top(top: Array) -> Array:
    """Raises an empty row's top from -inf to the lowest finite number, so that subtracting it gives no NaN."""
    return jnp.maximum(top, jnp.finfo(top.dtype).min)


def exp_difference(low: Array, high: Array) -> Array:
    """Returns exp(low - high). It is 0 where `low` is -inf, even if `high` is too."""
    return jnp.exp(low - finite_top(high))


def relative_to_dominant_key(tangent: Array, is_dominant: Array) -> tuple[Array, Array]:
    """Shifts the tangent of each row's logits so that it is 0 at the dominant key.

    The shift does not change a softmax, but it makes the gradient accurate. In the backward pass, it gives the
    dominant key minus the sum of the other keys' gradients. The usual formula p (g - p·g) subtracts two nearly equal
    numbers at that key, so in a saturated row its result is mostly the rounding error of the products that made them.

    Returns:
        The dominant key's tangent [..., 1], which is 0 in a row without one, and the shifted tangent [..., S].
    """
    dominant_tangent = jnp.sum(jnp.where(is_dominant, tangent, 0), axis=-1, keepdims=True)
    return dominant_tangent, jnp.where(is_dominant, 0, tangent - dominant_tangent)


class Exponentials(NamedTuple):
    """The parts of a softmax over logits z [..., S], before the division.

    Attributes:
        top: The largest logit. Its derivative is the dominant key's, or 0 in a row without one.
        values: exp(z - top).
        total: The sum of `values` over the keys.
    """

    top: Array
    values: Array
    total: Array

    @classmethod
    def of(cls, logits: Array, *, are_rounded: bool = False) -> "Exponentials":
        """Exponentiates logits that have -inf at hidden keys.

        Set `are_rounded` for logits straight from a matrix product, which do not need the care of `minus_top`.
        """
        top, values = _exponentiate(logits, are_rounded)
        return cls(top, values, jnp.sum(values, axis=-1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exponentiate(logits: Array, are_rounded: bool) -> tuple[Array, Array]:
    top = jnp.max(logits, axis=-1, initial=-jnp.inf)
    shift = finite_top(top)[..., None]
    return top, jnp.exp(logits - shift if are_rounded else minus_top(logits, shift))


@_exponentiate.defjvp
def _exponentiate_jvp(are_rounded: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    top, values, total = Exponentials.of(*primals, are_rounded=are_rounded)
    dominant_tangent, shifted_tangent = relative_to_dominant_key(*tangents, values > DOMINANT_ABOVE * total[..., None])
    return (top, values), (dominant_tangent[..., 0], values * shifted_tangent)
