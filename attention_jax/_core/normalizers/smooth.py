"""Softmax and its smooth relatives."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Real

from attention_jax._core.normalizers.rows import (
    compiled,
    count_visible,
    masked_logits,
    per_row,
    row_shift,
    visible_logits,
)
from attention_jax._core.numerics import DOMINANT_ABOVE, divide_or_zero, minus_top, relative_to_dominant_key


@compiled
def softmax(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """The softmax over each row's visible keys. Its gradient stays accurate in saturated rows.

        p = exp(z) / Σ exp(z)

    Args:
        logits: The scores z. A logit of -inf hides its key.
        mask: True = attend. It has the logits' rank (size-1 axes allowed), or is [1,T,S].

    Returns:
        The weights, in float32 or wider. Each row sums to one, or is all zeros if it has no visible key.

    References:
        Bridle 1990, https://doi.org/10.1007/978-3-642-76153-9_28

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import normalizers
        >>> logits = jnp.array([1.0, 0.0, 5.0])
        >>> print(np.array(normalizers.softmax(logits, mask=jnp.array([True, True, False]))).round(2))
        [0.73 0.27 0.  ]
    """
    return _softmax(masked_logits(logits, mask))


@compiled
def softmax_with_sink(
    logits: Real[ArrayLike, "*rows S"],
    mask: Bool[ArrayLike, "... #S"] | None = None,
    *,
    sink_logit: Real[ArrayLike, "..."] = 0.0,
) -> Float[Array, "*rows S"]:
    """A softmax with one more logit b, whose weight is discarded, so that a head can attend to nothing.

        p = exp(z) / (exp(b) + Σ exp(z))

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.
        sink_logit: b. It is a scalar, or broadcasts to [*rows, 1], such as [N,1,1] for one per head. The default of 0
            gives Miller's softmax-1.

    Returns:
        The weights. A row may sum to less than one.

    References:
        Miller 2023, https://www.evanmiller.org/attention-is-off-by-one.html

    Example:
        >>> import jax.numpy as jnp
        >>> from attention_jax import normalizers
        >>> print(normalizers.softmax_with_sink(jnp.zeros(3)))
        [0.25 0.25 0.25]
    """
    return weights_and_sink(logits, mask, sink_logit)[0]


def weights_and_sink(logits: ArrayLike, mask: ArrayLike | None, sink_logit: ArrayLike) -> tuple[Array, Array]:
    """Returns the weights of the keys [..., S] and the weight of the sink [..., 1]."""
    masked = masked_logits(logits, mask)
    sink = jnp.broadcast_to(per_row("sink_logit", sink_logit, masked), (*masked.shape[:-1], 1))
    weights = _softmax(jnp.concatenate([masked, sink], axis=-1))
    return weights[..., :-1], weights[..., -1:]


@compiled
def scalable_softmax(
    logits: Real[ArrayLike, "*rows S"],
    mask: Bool[ArrayLike, "... #S"] | None = None,
    *,
    strength: Real[ArrayLike, "..."] = 1.0,
) -> Float[Array, "*rows S"]:
    """A softmax that sharpens with the number n of visible keys, so that long rows do not flatten.

        p = softmax(s · ln n · z)

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.
        strength: s. It is a scalar, or broadcasts to [*rows, 1], such as [N,1,1] for one per head.

    Returns:
        The weights.

    References:
        Nakanishi 2025, https://arxiv.org/abs/2501.19399
    """
    logits, visible = visible_logits(logits, mask)
    return softmax(length_gain(logits, visible, strength) * logits, visible)


def length_gain(logits: Array, visible: Array, strength: ArrayLike) -> Array:
    """Returns the factor s · ln n of `scalable_softmax` for each row, [..., 1]."""
    return per_row("strength", strength, logits) * jnp.log(count_visible(visible, logits.dtype))


@compiled
def sigmoid(
    logits: Real[ArrayLike, "*rows S"], mask: Bool[ArrayLike, "... #S"] | None = None
) -> Float[Array, "*rows S"]:
    """Weighs each key on its own, so that keys do not compete.

        p = sigmoid(z - ln n),    for n visible keys

    Args:
        logits: The scores z.
        mask: True = attend, shaped as for `softmax`.

    Returns:
        The weights, each between 0 and 1. A row need not sum to one.

    References:
        Ramapuram et al. 2024, https://arxiv.org/abs/2409.04431
    """
    logits, visible = visible_logits(logits, mask)
    return jnp.where(visible, jax.nn.sigmoid(logits - jnp.log(count_visible(visible, logits.dtype))), 0)


@jax.custom_jvp
def _softmax(masked: Array) -> Array:
    exponentials = jnp.exp(minus_top(masked, row_shift(masked)))
    return divide_or_zero(exponentials, jnp.sum(exponentials, axis=-1, keepdims=True))


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The tangent uses only the weights, so the backward pass stores one array in place of three.
    weights = _softmax(*primals)
    _, tangent = relative_to_dominant_key(*tangents, weights > DOMINANT_ABOVE)
    return weights, weights * (tangent - jnp.sum(weights * tangent, axis=-1, keepdims=True))
