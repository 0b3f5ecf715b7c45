"""Scaled dot-product attention that need not hold its weights."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from attention_jax.fused import dispatch
from attention_jax.fused.problem import Problem
from attention_jax.stats import RowStats


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: ArrayLike | None = None,
    sink_logits: ArrayLike | None = None,
    implementation: str | None = None,
) -> Array:
    """softmax(cap(scale · QKᵀ) + bias) V, in memory linear in the length (Rabe and Staats 2021; Dao et al. 2022).

    Args:
        query: [*B,T,N,H].
        key: [*B,S,K,H], with N a multiple of K.
        value: [*B,S,K,Hv].
        bias: Added to the logits; -inf hides a key. It has their rank (size-1 axes allowed), or is [1,T,S].
        mask: Boolean, True = attend, shaped like `bias`.
        scale: A scalar multiplier, by default 1/√H.
        is_causal: Query i sees the keys j <= i + query_offset.
        query_offset: The position of the first query among the keys. Causal or windowed T != S needs it.
        query_seq_lengths: Integers [*B]. Later queries see nothing, and give zeros.
        key_value_seq_lengths: Integers [*B]. Later keys are hidden.
        local_window_size: (left, right), inclusive, around i + query_offset.
        soft_cap: c in c·tanh(z/c).
        sink_logits: [N]. Each head's softmax gets one more logit, which has no value.
        implementation: "dense", "blockwise", "blockwise_jvp" or "cudnn"; by default chosen by platform and shape.
            One asked for by name runs or raises. Plain `jax.jvp` of long inputs needs "blockwise_jvp".

    Returns:
        The output [*B,T,N,Hv], in the value's type.
    """
    return dispatch.solve(_problem(**locals()), implementation)


def attention_with_stats(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_offset: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: ArrayLike | None = None,
    sink_logits: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[Array, RowStats]:
    """`dot_product_attention`, and from the same pass the statistics of each row, each [*B,N,T].

    They are `entropy`, `max_weight`, `max_logit`, `logsumexp` and `jacobian_norm`, and stay accurate in saturated
    rows. All are NaN for a row with NaN or +inf in a visible logit. They are measurements, so no gradient flows
    through them; the output's gradient is the usual one.
    """
    return dispatch.solve_with_stats(_problem(**locals()), implementation)


def _problem(*, implementation: str | None, **arguments: Any) -> Problem:
    """Takes a public function's arguments whole, so that none can be left out on the way."""
    return Problem.build(**arguments)
