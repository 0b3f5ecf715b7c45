"""How spread out attention is, by row and by head. Entropy is in nats, and an empty row's statistics are 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from attention_jax.conventions import check_mask, widen
from attention_jax.numerics import divide_or_zero, is_top

__all__ = ["HeadStats", "RowStats", "concentration", "effective_keys", "entropy", "per_head"]

SATURATED_ABOVE = 0.99
STARVED_BELOW = 1e-3
TOP_SHARE = 0.1


class RowStats(NamedTuple):
    """Statistics of each row of attention, each [*B,N,T]. `logsumexp` includes a sink's logit."""

    entropy: Array
    max_weight: Array
    max_logit: Array
    logsumexp: Array
    jacobian_norm: Array


class HeadStats(NamedTuple):
    """Means over each head's rows, each [N]. `saturated` is the share of rows whose largest weight exceeds 0.99."""

    entropy: Array
    effective_keys: Array
    max_weight: Array
    saturated: Array
    rows: Array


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


def per_head(weights: ArrayLike, mask: ArrayLike | None = None) -> HeadStats:
    """Summarizes weights [*B,N,T,S] by head.

    Empty rows are left out, and so are rows that `mask` gives fewer than two keys, which have no choice to make.
    """
    weights = widen(weights)
    if weights.ndim < 3:
        raise ValueError(f"weights has shape {weights.shape} but needs [*batch, heads, queries, keys]")
    mask = check_mask(mask, weights.shape)
    visible = jnp.broadcast_to(True if mask is None else mask, weights.shape)
    counted = (jnp.sum(visible, axis=-1) >= 2) & jnp.any(weights != 0, axis=-1)
    rows = sum_by_head(jnp.ones(counted.shape, weights.dtype), counted)
    largest = jnp.max(weights, axis=-1, initial=0)
    by_row = (entropy(weights), effective_keys(weights), largest, largest > SATURATED_ABOVE)
    means = [divide_or_zero(sum_by_head(x, counted), rows) for x in by_row]
    return HeadStats(*means, rows=rows)  # type: ignore[misc]


def concentration(row_norms: ArrayLike) -> Array:
    """The share of the squared gradient that the top 10% of rows carry: 0.1 if all are equal, 1 at most.

    `row_norms` is [..., rows]; the result is [...]. A row on the boundary counts in part.
    """
    row_norms = widen(row_norms)
    largest = jnp.max(row_norms, axis=-1, keepdims=True, initial=0)
    squares = -jnp.sort(-(divide_or_zero(row_norms, largest) ** 2), axis=-1)
    parts = jnp.clip(TOP_SHARE * squares.shape[-1] - jnp.arange(squares.shape[-1]), 0, 1)
    return divide_or_zero(squares @ parts.astype(squares.dtype), jnp.sum(squares, axis=-1))


def sum_by_head(x: Array, counted: Array) -> Array:
    """[*B,N,T] -> [N], over the counted rows."""
    return jnp.sum(jnp.where(counted, x, 0), axis=(*range(x.ndim - 2), -1))


def center_rows(x: Array, visible: Array) -> Array:
    """Subtracts each row's mean over its visible keys, and zeroes the hidden ones."""
    x = jnp.where(visible, x, 0)
    mean = divide_or_zero(jnp.sum(x, axis=-1, keepdims=True), jnp.sum(visible, -1, keepdims=True, dtype=x.dtype))
    return jnp.where(visible, x - mean, 0)
