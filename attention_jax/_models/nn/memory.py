"""Projected keys and values: computed once for cross-attention, or grown step by step in a cache."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Integer, Real

from attention_jax._models.nn.sequences import AnyArray, check_indices

# The position of a slot that is not written yet. Self-attention hides such slots.
UNWRITTEN = 2**30


class Memory(NamedTuple):
    """The keys and values that a layer attends to. `Attention.project_memory` makes one.

    Attributes:
        key: The projected keys, already normalized and rotated if the layer does that.
        value: The projected values.
        positions: Each key's position, for causality and windows.
    """

    key: Real[AnyArray, "B S K H"]
    value: Real[AnyArray, "B S K Hv"]
    positions: Real[AnyArray, "B S"]


class Cache(NamedTuple):
    """A `Memory` with C slots to grow into, for decoding one step at a time.

    Attributes:
        key: The keys, with their axes in the order in which the product with the queries reads them.
        value: The values, with their axes in the order in which the product with the weights reads them.
        positions: The position of the key in each slot.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attention_jax.nn import Attention, AttentionSpec, Cache
        >>> layer = Attention(AttentionSpec(), width=8, num_heads=2, rngs=nnx.Rngs(0))
        >>> x = jnp.sin(jnp.arange(24.0)).reshape(1, 3, 8)
        >>> cache = Cache.empty(batch=1, slots=3, key_heads=2, head_dim=4, dtype=x.dtype)
        >>> for step in range(3):
        ...     token, position = x[:, step : step + 1], jnp.array([[step]])
        ...     cache = cache.write(layer.project_memory(token, position), slots=position)
        ...     output = layer(token, cache.read(), positions=position)
        >>> bool(jnp.allclose(output, layer(x, is_causal=True)[:, -1:], atol=1e-2))
        True
    """

    key: Real[AnyArray, "B K H C"]
    value: Real[AnyArray, "B K C Hv"]
    positions: Real[AnyArray, "B C"]

    @classmethod
    def empty(cls, batch: int, slots: int, key_heads: int, head_dim: int, dtype: jnp.dtype) -> "Cache":
        """Makes a cache in which nothing is written yet.

        Args:
            batch: The number of examples, B.
            slots: The most keys that an example can store, C.
            key_heads: The number of key heads, K.
            head_dim: The size of a key and of a value.
            dtype: The type of the keys and values.

        Returns:
            A cache whose slots self-attention does not see until they are written.
        """
        value = jnp.zeros((batch, key_heads, slots, head_dim), dtype)
        return cls(value.mT, value, jnp.full((batch, slots), UNWRITTEN, jnp.int32))

    @classmethod
    def holding(cls, memory: Memory) -> "Cache":
        """Makes a full cache from a memory, so that a decoding loop transposes it once and not at every step.

        Args:
            memory: The keys and values to store.

        Returns:
            A cache with one slot for each of the memory's keys.
        """
        return cls(jnp.moveaxis(memory.key, 1, 3), memory.value.swapaxes(1, 2), memory.positions)

    def write(self, new: Memory, slots: Integer[AnyArray, "#B #S"]) -> "Cache":
        """Stores new keys and values.

        Args:
            new: The keys and values to store.
            slots: Where to store each of them. A slot past the end raises an error or, under `jit`, turns that
                example's results into NaN.

        Returns:
            A new cache; this one is unchanged.
        """
        batch, key_heads, capacity, _ = self.value.shape
        check_indices("cache slot", slots, capacity, "the cache's capacity")
        overflows = (slots >= capacity)[:, :, None, None]
        slots = jnp.minimum(slots, capacity - 1)
        rows = jnp.arange(batch)[:, None]
        # These three indices broadcast to [B,S,K].
        example = rows[..., None]
        head = jnp.arange(key_heads)[None, None]
        slot = slots[..., None]
        return Cache(
            self.key.at[example, head, :, slot].set(new.key),
            self.value.at[example, head, slot].set(jnp.where(overflows, jnp.nan, new.value)),
            self.positions.at[rows, slots].set(new.positions),
        )

    def read(self) -> Memory:
        """Gives the cache the layout that a layer takes.

        Returns:
            A memory with a key for every slot, written or not.
        """
        return Memory(jnp.moveaxis(self.key, 3, 1), self.value.swapaxes(1, 2), self.positions)
