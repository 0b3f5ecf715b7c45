"""The checked arguments of fused attention, as every back end receives them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from attention_jax import masks, scorers
from attention_jax._core import conventions, modifications
from attention_jax._core.modifications import Indices, MaskMod, Mod, Pair, ScoreMod
from attention_jax._core.products import current_precision
from attention_jax.stats.rows import RowGradients


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """One call of fused attention. Its causal, window and length limits are kept as numbers, not as a T×S mask.

    Query i may see key j if -left <= j - (i + offset) <= right. The fields that are not listed here are the arguments
    of `dot_product_attention`.

    Attributes:
        traced_offset: The offset if it is an array, and otherwise None.
        static_offset: The offset if it is a Python integer, and otherwise 0.
        left: How far back a query sees, or None for no limit.
        right: How far ahead it sees, or None for no limit. It is 0 for causal attention.
        guard: Whether to zero the queries that see nothing and the keys and values that no query sees, so that NaN or
            inf in them affects no result.
        precision: The caller's `jax.default_matmul_precision`, which the backward pass restores.
        listener: A dummy input for the probes. As its gradient, the blockwise backward pass returns the norms of each
            row's gradients.
        real_shape: The numbers of queries and keys before padding, if the problem has been padded.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    scale: Array | float
    soft_cap: Array | float | None
    sink_logits: Array | None
    query_lengths: Array | None
    key_lengths: Array | None
    traced_offset: Array | None
    static_offset: int = dataclasses.field(metadata={"static": True})
    left: int | None = dataclasses.field(metadata={"static": True})
    right: int | None = dataclasses.field(metadata={"static": True})
    guard: bool = dataclasses.field(metadata={"static": True})
    precision: str | None = dataclasses.field(metadata={"static": True})
    listener: RowGradients | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    query_segments: Array | None = None
    key_segments: Array | None = None
    real_shape: tuple[int, int] | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def build(
        cls,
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
        score_mod: ScoreMod | None = None,
        mask_mod: MaskMod | None = None,
        query_segments: ArrayLike | None = None,
        key_segments: ArrayLike | None = None,
        guard: bool = True,
    ) -> "Problem":
        """Checks the arguments of `dot_product_attention`, and collects them."""
        query, key = conventions.check_query_and_key(query, key, same_size=True)
        value = conventions.check_value(value, key)
        shape = conventions.logits_shape(query, key)
        dtype = conventions.wide_type(query, key, value)
        batch_shape = shape[:-3]
        left, right = (None, None) if local_window_size is None else masks.window_sides(local_window_size)
        right = 0 if is_causal else right
        is_indexed = query_offset is not None and (score_mod is not None or mask_mod is not None)
        offset = masks.resolve_offset(shape[-2], shape[-1], query_offset) if right is not None or is_indexed else 0
        query_segments, key_segments = check_segments(query_segments, key_segments, shape)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        if jnp.ndim(scale):
            raise ValueError(f"scale has shape {jnp.shape(scale)} but must be a scalar; use jax.vmap for a sweep")
        if soft_cap is not None:
            scorers.check_cap("soft_cap", soft_cap)
            # A Python number stays one, since a kernel needs a constant.
            soft_cap = float(soft_cap) if isinstance(soft_cap, int | float) else scorers.cap_or_nan(soft_cap, dtype)
        if sink_logits is not None and jnp.asarray(sink_logits).shape != shape[-3:-2]:
            raise ValueError(f"sink_logits has shape {jnp.asarray(sink_logits).shape} but needs ({shape[-3]},)")
        problem = cls(
            query=query,
            key=key,
            value=value,
            bias=conventions.check_bias(bias, shape),
            mask=conventions.check_mask(mask, shape),
            scale=float(scale) if isinstance(scale, int | float) else jnp.asarray(scale, dtype),
            soft_cap=soft_cap,
            sink_logits=None if sink_logits is None else jnp.asarray(sink_logits, dtype),
            query_lengths=_check_lengths("query_seq_lengths", query_seq_lengths, batch_shape),
            key_lengths=_check_lengths("key_value_seq_lengths", key_value_seq_lengths, batch_shape),
            traced_offset=None if isinstance(offset, int) else offset,
            static_offset=offset if isinstance(offset, int) else 0,
            left=left,
            right=right,
            guard=guard,
            precision=current_precision(),
            score_mod=modifications.check_score_mod(score_mod, query, key, dtype, offset),
            mask_mod=modifications.check_mask_mod(mask_mod, query, key, offset),
            query_segments=query_segments,
            key_segments=key_segments,
        )
        for mod in filter(None, (problem.score_mod, problem.mask_mod)):
            if query_offset is None and shape[-2] != shape[-1] and "query" in modifications.indices_used(mod):
                raise ValueError(
                    f"{mod.kind} reads the query's index, so with {shape[-2]} queries and {shape[-1]} keys it needs "
                    "query_offset: the position of the first query among the keys, or 0 for cross-attention"
                )
            modifications.check_reads(mod, query, problem._outermost_pairs(mod))
        return problem

    def _outermost_pairs(self, mod: Mod) -> list[Pair]:
        """Pairs the first and the last query with the first and last keys that they see, if those are known."""
        *_, num_queries, num_keys = self.logits_shape
        other_mod = None if mod is self.mask_mod else self.mask_mod
        if any(x is not None for x in (self.traced_offset, self.bias, self.mask, self.query_segments, other_mod)):
            return []
        pairs: list[Pair] = []
        for index in (self.static_offset, self.static_offset + num_queries - 1):
            lowest = 0 if self.left is None else max(index - self.left, 0)
            highest = num_keys - 1 if self.right is None else min(index + self.right, num_keys - 1)
            if lowest <= highest:
                pairs += [(index, lowest), (index, highest)]
        return pairs

    def flattened(self) -> "Problem":
        """Returns the same problem with exactly one batch axis, as the back ends take it."""
        batch_shape = self.logits_shape[:-3]

        def flatten(x: Array) -> Array:
            leading = x.shape[: len(batch_shape)]
            trailing = x.shape[len(batch_shape) :]
            if math.prod(leading) == 1:
                return x.reshape(1, *trailing)
            return jnp.broadcast_to(x, batch_shape + trailing).reshape(math.prod(batch_shape), *trailing)

        batched = ["query", "key", "value", "bias", "mask", "listener"]
        batched += ["query_lengths", "key_lengths", "query_segments", "key_segments"]
        return dataclasses.replace(self, **{name: jax.tree.map(flatten, getattr(self, name)) for name in batched})

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return conventions.logits_shape(self.query, self.key)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of logits, weights and sums."""
        return conventions.wide_type(self.query, self.key, self.value)

    @property
    def offset(self) -> Array | int:
        return self.static_offset if self.traced_offset is None else self.traced_offset

    @property
    def indices(self) -> Indices:
        """What the modifications get for each logit. Padding repeats the last index, so that none is out of range."""
        indices = Indices.of(self.logits_shape)
        num_queries, num_keys = self.real_shape or self.logits_shape[-2:]
        query = jnp.minimum(indices.query, num_queries - 1) + self.offset
        return indices._replace(query=query, key=jnp.minimum(indices.key, num_keys - 1))

    @property
    def distance_limits(self) -> tuple[Array | int, Array | int]:
        """The lowest and the highest j - i at which query i may see key j."""
        *_, num_queries, num_keys = self.logits_shape
        offset = self.offset
        lowest = -num_queries if self.left is None else masks.distance_limit(offset, -self.left, num_queries, num_keys)
        highest = num_keys if self.right is None else masks.distance_limit(offset, self.right, num_queries, num_keys)
        return lowest, highest

    @property
    def may_hide_positions(self) -> bool:
        """Whether some query may see nothing, or some key may be seen by no query."""
        hiding = (self.bias, self.mask, self.mask_mod, self.query_segments, self.query_lengths, self.key_lengths)
        if any(x is not None for x in (*hiding, self.traced_offset)):
            return True
        return self.right is not None and (self.static_offset != 0 or self.query.shape[-3] != self.key.shape[-3])

    @property
    def has_learned_scoring(self) -> bool:
        """Whether an array changes the scores, whose gradient would be a sum over all of them."""
        has_arrays = self.score_mod is not None and bool(self.score_mod.numbers)
        return has_arrays or not all(isinstance(x, float | None) for x in (self.scale, self.soft_cap))

    def with_whole_mask(self) -> "Problem":
        """Returns a flattened problem with its `mask_mod` and its segments written out in its mask."""
        by_mod = None if self.mask_mod is None else modifications.make_mask(self.mask_mod, self.indices)
        by_segment = None if self.query_segments is None else masks.segments(self.query_segments, self.key_segments)
        mask = masks.combine(self.mask, by_mod, by_segment)
        return dataclasses.replace(self, mask=mask, mask_mod=None, query_segments=None, key_segments=None)

    def cap_and_modify(self, scores: Array, indices: Indices) -> Array:
        """Applies the soft-cap, and then the `score_mod`, to scores [B,N,T,S]."""
        if self.soft_cap is not None:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        return scores if self.score_mod is None else modifications.modify_scores(self.score_mod, scores, indices)

    def within_limits(self, query_index: Array, key_index: Array) -> Array | None:
        """Returns a flattened problem's limits at these indices as a mask [#B,1,#T,#S], or None if it has none."""
        query_index = query_index[None, None, :, None]
        key_index = key_index[None, None, None, :]
        lowest, highest = self.distance_limits
        return masks.combine(
            None if self.right is None else key_index <= query_index + highest,
            None if self.left is None else key_index >= query_index + lowest,
            None if self.query_lengths is None else query_index < self.query_lengths[:, None, None, None],
            None if self.key_lengths is None else key_index < self.key_lengths[:, None, None, None],
        )


def check_segments(
    query_segments: ArrayLike | None, key_segments: ArrayLike | None, shape: tuple[int, ...]
) -> tuple[Array | None, Array | None]:
    """Checks the segments against logits [*B,N,T,S]. The keys have the queries' segments unless they have their own."""
    if query_segments is None:
        if key_segments is not None:
            raise ValueError("key_segments needs query_segments")
        return None, None
    checked = []
    given = {"query_segments": query_segments, "key_segments": query_segments if key_segments is None else key_segments}
    for (name, segments), length in zip(given.items(), shape[-2:], strict=True):
        segments = jnp.asarray(segments)
        if not jnp.issubdtype(segments.dtype, jnp.integer):
            raise TypeError(f"{name} has type {segments.dtype} but must hold integers")
        if segments.shape != (*shape[:-3], length):
            raise ValueError(f"{name} has shape {segments.shape} but needs {(*shape[:-3], length)}")
        checked.append(segments)
    return checked[0], checked[1]


def _check_lengths(name: str, lengths: ArrayLike | None, batch_shape: tuple[int, ...]) -> Array | None:
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} has type {lengths.dtype} but must hold integers")
    if lengths.shape != batch_shape:
        raise ValueError(f"{name} has shape {lengths.shape} but needs the batch shape {batch_shape}")
    return lengths.astype(jnp.int32)
