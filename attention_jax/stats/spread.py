"""How evenly weight is spread over a row's keys, and gradient over a head's rows."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax._core.conventions import widen
from attention_jax._core.numerics import divide_or_zero, is_top

TOP_SHARE = 0.1


def entropy(weights: ArrayLike) -> Array:
    """-Σ p ln p, where p is the weights renormalized to sum to one (Shannon 1948). [..., S] -> [...].

    The gradient is finite at zero weights. A row with a negative weight has no entropy, and gives NaN.
    """
    weights = widen(weights)
    shares = divide_or_zero(weights, jnp.sum(weights, axis=-1, keepdims=True))
    others = jnp.where(is_top(shares), 0, shares)
    rest = jnp.sum(others, axis=-1)
    # The top share rounds to 1 long before its term stops mattering, so its logarithm comes from the others.
    top_term = (1 - rest) * jnp.log1p(-jnp.clip(rest, 0, None))
    nats = 0 - top_term - jnp.sum(others * jnp.log(jnp.where(others > 0, others, 1)), axis=-1)
    return jnp.where(jnp.any(weights < 0, axis=-1), jnp.nan, nats)


def effective_keys(weights: ArrayLike) -> Array:
    """exp(entropy): how many keys a uniform row of the same entropy has. [..., S] -> [...]."""
    return jnp.where(jnp.any(jnp.asarray(weights) != 0, axis=-1), jnp.exp(entropy(weights)), 0)


def concentration(row_norms: ArrayLike) -> Array:
    """The share of the squared gradient that the top 10% of rows carry: 0.1 if all are equal, 1 at most.

    `row_norms` is [..., rows]; the result is [...]. A row on the boundary counts in part.
    """
    row_norms = widen(row_norms)
    largest = jnp.max(row_norms, axis=-1, keepdims=True, initial=0)
    squares = -jnp.sort(-(divide_or_zero(row_norms, largest) ** 2), axis=-1)
    parts = jnp.clip(TOP_SHARE * squares.shape[-1] - jnp.arange(squares.shape[-1]), 0, 1)
    return divide_or_zero(squares @ parts.astype(squares.dtype), jnp.sum(squares, axis=-1))
