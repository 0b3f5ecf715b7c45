"""Normalizers that give exact zeros, and have a closed form.

The *support* of a row is the keys with a positive weight. Each normalizer finds it by a sort that carries no gradient,
then computes the threshold τ as a smooth function of the logits in it. Autodiff therefore gives exact derivatives, in
forward and reverse mode and beyond the first order.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax._core.normalizers.rows import compiled, count_visible, shifted_logits, sum_where

# Both closed forms give zero to anything more than 1 below the row's top, so lower values can be raised to this.
_FLOOR = -2.0


@compiled
def sparsemax(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """The probability distribution that is nearest to the logits, in Euclidean distance.

        p = max(z - τ, 0),    with τ such that the row sums to one

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        The weights, which can be exactly zero.

    References:
        Martins and Astudillo 2016, https://arxiv.org/abs/1602.02068

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import normalizers
        >>> print(normalizers.sparsemax(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
    """
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.maximum(shifted, _FLOOR)
    ordered, ranks = _sort_descending(shifted)
    support = visible & _unsort_support(shifted, ordered, ranks * ordered > jnp.cumsum(ordered, axis=-1) - 1)
    threshold = (sum_where(shifted, support) - 1) / count_visible(support, shifted.dtype)
    return _positive_part(shifted - threshold, support)


@compiled
def entmax15(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """`entmax` at α = 1.5, between softmax and sparsemax, computed in closed form.

        p = max(z/2 - τ, 0)²,    with τ such that the row sums to one

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        The weights, which can be exactly zero.

    References:
        Peters et al. 2019, https://arxiv.org/abs/1905.05702
    """
    shifted, visible = shifted_logits(logits, mask)
    shifted = jnp.maximum(shifted / 2, _FLOOR)
    ordered, ranks = _sort_descending(shifted)
    # A key is in the support if the keys above it would sum to less than one with the threshold at that key.
    mass = jnp.cumsum(ordered**2, axis=-1) - 2 * ordered * jnp.cumsum(ordered, axis=-1) + ranks * ordered**2
    support = visible & _unsort_support(shifted, ordered, mass < 1)
    size = count_visible(support, shifted.dtype)
    mean = sum_where(shifted, support) / size
    threshold = mean - jnp.sqrt((1 - sum_where((shifted - mean) ** 2, support)) / size)
    return _positive_part(shifted - threshold, support) ** 2


def _positive_part(x: Array, support: Array) -> Array:
    # NaN is kept, so that a NaN logit shows in the result and does not pass for a key outside the support.
    return jnp.where((support & (x > 0)) | jnp.isnan(x), x, 0)


def _sort_descending(x: Array) -> tuple[Array, Array]:
    """Returns each row from largest to smallest, without a gradient, and the ranks 1..S."""
    ordered = -jnp.sort(-jax.lax.stop_gradient(x), axis=-1)
    return ordered, jnp.cumsum(jnp.ones_like(ordered), axis=-1)


def _unsort_support(x: Array, ordered: Array, ordered_support: Array) -> Array:
    """Marks the entries of `x` that are not below the smallest of its sorted values in the support."""
    return ~(x < jnp.min(ordered, axis=-1, keepdims=True, where=ordered_support, initial=0))
