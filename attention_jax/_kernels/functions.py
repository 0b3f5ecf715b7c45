"""The two public functions of fused attention."""

from jax import Array
from jaxtyping import ArrayLike, Bool, Float, Integer, Real

from attention_jax._core.call import AttentionCall
from attention_jax._core.modifications import MaskMod, ScoreMod
from attention_jax._kernels import dispatch
from attention_jax.stats import RowStats


def dot_product_attention(
    query: Real[ArrayLike, "*B T N H"],
    key: Real[ArrayLike, "*B S K H"],
    value: Real[ArrayLike, "*B S K Hv"],
    bias: Real[ArrayLike, "*#B #N #T #S"] | None = None,
    mask: Bool[ArrayLike, "*#B #N #T #S"] | None = None,
    *,
    scale: Real[ArrayLike, ""] | None = None,
    is_causal: bool = False,
    query_offset: Integer[ArrayLike, ""] | None = None,
    query_seq_lengths: Integer[ArrayLike, "*B"] | None = None,
    key_value_seq_lengths: Integer[ArrayLike, "*B"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: Real[ArrayLike, ""] | None = None,
    sink_logits: Real[ArrayLike, " N"] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    query_segments: Integer[ArrayLike, "*B T"] | None = None,
    key_segments: Integer[ArrayLike, "*B S"] | None = None,
    implementation: str | None = None,
) -> Float[Array, "*B T N Hv"]:
    """Scaled dot-product attention, which for long inputs takes memory linear in the length.

        softmax(score_mod(cap(scale · QKᵀ)) + bias) V

    The arguments follow `jax.nn.dot_product_attention`, with these differences:

    - A mask or bias must have the logits' rank or be [1,T,S], and a bias must not be boolean.
    - A causal or window limit with T != S needs `query_offset`. Pass 0 for the alignment of `jax.nn`.
    - A query with no visible key gives zeros, not the mean of the values or NaN. NaN or inf in such a query, or in a
      key or value that no query may see, affects no result.
    - Without a batch axis, the lengths are scalars and not [1].
    - There is no `implementation="xla"`: use "dense". There is no `return_residual`: use `attention_with_stats`.
    - Plain `jax.jvp` of long inputs needs `implementation="blockwise_jvp"`.
    - It also takes any number of batch axes, values of another size or type, a soft-cap, sinks, segments, and
      functions that change the scores and the mask.

    Args:
        query: Q.
        key: K. The query heads are a multiple of the key heads, and consecutive ones share a key head.
        value: V.
        bias: Added to the logits; -inf hides a key. It has their rank (size-1 axes allowed), or is [1,T,S].
        mask: True = attend. Its shape follows the rule for `bias`.
        scale: The multiplier of q·k, by default 1/√H. It may be traced.
        is_causal: Whether query i sees only the keys j <= i + query_offset.
        query_offset: The position of the first query among the keys. It may be traced.
        query_seq_lengths: The number of real queries in each example. Later queries see nothing, and give zeros.
        key_value_seq_lengths: The number of real keys in each example. Later keys are hidden.
        local_window_size: (left, right), or one number for both: how far query i sees on each side of
            i + query_offset, inclusive.
        soft_cap: c in cap(z) = c · tanh(z / c). By default there is no cap.
        sink_logits: One more logit for each head's softmax, whose weight is discarded.
        score_mod: A function (logits, batch, head, query_index, key_index) -> logits, written as if for scalars. It may
            index arrays that it closes over, and those get gradients. `query_index` includes `query_offset`, which
            is required with T != S if the function reads it.
        mask_mod: Likewise, (batch, head, query_index, key_index) -> bool, with True = attend. See `mods` for both.
        query_segments: The sequence that each query belongs to, in packed rows. It sees only that sequence's keys.
        key_segments: The same for each key, by default `query_segments`.
        implementation: "dense", "blockwise", "blockwise_jvp", "cudnn" or "splash". By default it is chosen by platform
            and shape. A back end that is asked for by name either runs or raises.

    Returns:
        The output, in the value's floating-point type.

    References:
        Vaswani et al. 2017, https://arxiv.org/abs/1706.03762
        Rabe and Staats 2021, https://arxiv.org/abs/2112.05682
        Dao et al. 2022, https://arxiv.org/abs/2205.14135

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import dot_product_attention
        >>> x = jnp.zeros((3, 1, 4))
        >>> value = jnp.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
        >>> print(np.array(dot_product_attention(x, x, value, is_causal=True).ravel()).round(2))
        [1.  1.5 3. ]
    """
    return dispatch.run(AttentionCall.build(**locals())).output


def attention_with_stats(
    query: Real[ArrayLike, "*B T N H"],
    key: Real[ArrayLike, "*B S K H"],
    value: Real[ArrayLike, "*B S K Hv"],
    bias: Real[ArrayLike, "*#B #N #T #S"] | None = None,
    mask: Bool[ArrayLike, "*#B #N #T #S"] | None = None,
    *,
    scale: Real[ArrayLike, ""] | None = None,
    is_causal: bool = False,
    query_offset: Integer[ArrayLike, ""] | None = None,
    query_seq_lengths: Integer[ArrayLike, "*B"] | None = None,
    key_value_seq_lengths: Integer[ArrayLike, "*B"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    soft_cap: Real[ArrayLike, ""] | None = None,
    sink_logits: Real[ArrayLike, " N"] | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    query_segments: Integer[ArrayLike, "*B T"] | None = None,
    key_segments: Integer[ArrayLike, "*B S"] | None = None,
    implementation: str | None = None,
) -> tuple[Float[Array, "*B T N Hv"], RowStats]:
    """`dot_product_attention`, and from the same pass the statistics of each row.

    The statistics stay accurate in saturated rows. No gradient flows through them, and the output's is unchanged.
    `dot_product_attention` describes the arguments in full.

    Args:
        query: The queries.
        key: The keys.
        value: The values.
        bias: Added to the logits; -inf hides a key.
        mask: True = attend.
        scale: The multiplier of q·k, by default 1/√H.
        is_causal: Whether query i sees only the keys j <= i + query_offset.
        query_offset: The position of the first query among the keys.
        query_seq_lengths: The number of real queries in each example.
        key_value_seq_lengths: The number of real keys in each example.
        local_window_size: How far each query sees, as (left, right).
        soft_cap: c in c · tanh(z / c).
        sink_logits: One more logit for each head's softmax.
        score_mod: Changes each logit, given its indices.
        mask_mod: Says whether a query sees a key, given their indices.
        query_segments: The sequence that each query belongs to.
        key_segments: The sequence that each key belongs to.
        implementation: The back end. "cudnn" and "splash" give no statistics, and raise.

    Returns:
        The output, and a `stats.RowStats` with `entropy`, `max_weight`, `max_logit`, `logsumexp` and `jacobian_norm`,
        each [*B,N,T]. All five are NaN for a row with NaN or +inf in a visible logit.

    Example:
        >>> import jax.numpy as jnp
        >>> import numpy as np
        >>> from attention_jax import attention_with_stats
        >>> x = jnp.zeros((3, 1, 4))
        >>> output, rows = attention_with_stats(x, x, x, is_causal=True)
        >>> print(np.array(rows.entropy).round(2), np.array(rows.max_weight).round(2))
        [[0.   0.69 1.1 ]] [[1.   0.5  0.33]]
    """
    output, _, stats = dispatch.run(AttentionCall.build(**locals()).replace(returns="stats"))
    assert stats is not None
    return output, stats
