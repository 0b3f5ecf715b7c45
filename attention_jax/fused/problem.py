"""The checked arguments of fused attention, as every back end receives them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike

from attention_jax import masks, scorers
from attention_jax._core import conventions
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
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    scale: Array | float
    soft_cap: Array | None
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
        offset = 0 if right is None else masks.resolve_offset(shape[-2], shape[-1], query_offset)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        if jnp.ndim(scale):
            raise ValueError(f"scale has shape {jnp.shape(scale)} but must be a scalar; use jax.vmap for a sweep")
        if soft_cap is not None:
            scorers.check_cap("soft_cap", soft_cap)
        if sink_logits is not None and jnp.asarray(sink_logits).shape != shape[-3:-2]:
            raise ValueError(f"sink_logits has shape {jnp.asarray(sink_logits).shape} but needs ({shape[-3]},)")
        return cls(
            query=query,
            key=key,
            value=value,
            bias=conventions.check_bias(bias, shape),
            mask=conventions.check_mask(mask, shape),
            scale=float(scale) if isinstance(scale, int | float) else jnp.asarray(scale, dtype),
            soft_cap=None if soft_cap is None else scorers.cap_or_nan(soft_cap, dtype),
            sink_logits=None if sink_logits is None else jnp.asarray(sink_logits, dtype),
            query_lengths=_check_lengths("query_seq_lengths", query_seq_lengths, batch_shape),
            key_lengths=_check_lengths("key_value_seq_lengths", key_value_seq_lengths, batch_shape),
            traced_offset=None if isinstance(offset, int) else offset,
            static_offset=offset if isinstance(offset, int) else 0,
            left=left,
            right=right,
            guard=guard,
            precision=current_precision(),
        )

    def flattened(self) -> "Problem":
        """Returns the same problem with exactly one batch axis, as the back ends take it."""
        batch_shape = self.logits_shape[:-3]

        def flatten(x: Array) -> Array:
            leading = x.shape[: len(batch_shape)]
            trailing = x.shape[len(batch_shape) :]
            if math.prod(leading) == 1:
                return x.reshape(1, *trailing)
            return jnp.broadcast_to(x, batch_shape + trailing).reshape(math.prod(batch_shape), *trailing)

        batched = ("query", "key", "value", "bias", "mask", "query_lengths", "key_lengths", "listener")
        return dataclasses.replace(self, **{name: jax.tree.map(flatten, getattr(self, name)) for name in batched})

    @property
    def logits_shape(self) -> tuple[int, ...]:
        return conventions.logits_shape(self.query, self.key)

    @property
    def dtype(self) -> jnp.dtype:
        """The type of logits, weights and sums."""
        return conventions.wide_type(self.query, self.key, self.value)

    @property
    def distance_limits(self) -> tuple[Array | int, Array | int]:
        """The lowest and the highest j - i at which query i may see key j."""
        *_, num_queries, num_keys = self.logits_shape
        offset = self.static_offset if self.traced_offset is None else self.traced_offset
        lowest = -num_queries if self.left is None else masks.distance_limit(offset, -self.left, num_queries, num_keys)
        highest = num_keys if self.right is None else masks.distance_limit(offset, self.right, num_queries, num_keys)
        return lowest, highest

    @property
    def may_hide_positions(self) -> bool:
        """Whether some query may see nothing, or some key may be seen by no query."""
        if any(x is not None for x in (self.bias, self.mask, self.query_lengths, self.key_lengths, self.traced_offset)):
            return True
        return self.right is not None and (self.static_offset != 0 or self.query.shape[-3] != self.key.shape[-3])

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


def _check_lengths(name: str, lengths: ArrayLike | None, batch_shape: tuple[int, ...]) -> Array | None:
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} has type {lengths.dtype} but must hold integers")
    if lengths.shape != batch_shape:
        raise ValueError(f"{name} has shape {lengths.shape} but needs the batch shape {batch_shape}")
    return lengths.astype(jnp.int32)
