"""How evenly weight is spread over a row's keys, and gradient over a head's rows."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Float, Real

from attention_jax._core.conventions import widen
from attention_jax._core.numerics import divide_or_zero, is_top

# Concentration is measured on this share of the rows.
TOP_SHARE = 0.1


def entropy(weights: Real[ArrayLike, "*rows S"]) -> Float[Array, "*rows"]:
    """The entropy of each row. It is accurate in saturated rows, and its gradient is finite at zero weights.

        -Σ p ln p

    Args:
        weights: Each row is renormalized to sum to one, which gives p.

    Returns:
        The entropy in nats. It is 0 for a row of zeros, and NaN for a row with a negative weight.

    References:
        Shannon 1948, https://doi.org/10.1002/j.1538-7305.1948.tb01338.x

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import stats
        >>> print(np.array(stats.entropy(jnp.array([[0.5, 0.5], [1.0, 0.0]]))).round(2))
        [0.69 0.  ]
    """
    weights = widen(weights)
    shares = divide_or_zero(weights, jnp.sum(weights, axis=-1, keepdims=True))
    others = jnp.where(is_top(shares), 0, shares)
    rest = jnp.sum(others, axis=-1)
    # The top share rounds to 1 long before its term stops mattering, so its logarithm comes from the others.
    top_term = (1 - rest) * jnp.log1p(-jnp.clip(rest, 0, None))
    nats = 0 - top_term - jnp.sum(others * jnp.log(jnp.where(others > 0, others, 1)), axis=-1)
    return jnp.where(jnp.any(weights < 0, axis=-1), jnp.nan, nats)


def effective_keys(weights: Real[ArrayLike, "*rows S"]) -> Float[Array, "*rows"]:
    """The number of keys in a uniform row that has the same entropy.

        exp(entropy)

    Args:
        weights: As in `entropy`.

    Returns:
        A number from 1 to S. It is 0 for a row of zeros, and NaN for a row with a negative weight.
    """
    return jnp.where(jnp.any(jnp.asarray(weights) != 0, axis=-1), jnp.exp(entropy(weights)), 0)


def concentration(row_norms: Real[ArrayLike, "*B rows"]) -> Float[Array, "*B"]:
    """The share of the squared gradient that the top 10% of rows carry.

        Σ norm² over the top 10% of rows / Σ norm² over all rows

    A row on the boundary of the top 10% counts in part.

    Args:
        row_norms: The norm of each row's gradient.

    Returns:
        A number from 0.1, if all rows are equal, to 1. It is 0 if all norms are 0.

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import stats
        >>> print(f"{stats.concentration(jnp.ones(10).at[0].set(3.0)):.2f}")
        0.50
    """
    row_norms = widen(row_norms)
    largest = jnp.max(row_norms, axis=-1, keepdims=True, initial=0)
    squares = -jnp.sort(-(divide_or_zero(row_norms, largest) ** 2), axis=-1)
    share_in_top = jnp.clip(TOP_SHARE * squares.shape[-1] - jnp.arange(squares.shape[-1]), 0, 1)
    return divide_or_zero(squares @ share_in_top.astype(squares.dtype), jnp.sum(squares, axis=-1))
