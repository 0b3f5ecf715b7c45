"""The one attention layer that serves every model."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import masks
from attention_jax import positions as position_encodings
from attention_jax._core.conventions import check_mask
from attention_jax.nn.layers import Dense, Norm, dropout
from attention_jax.nn.memory import Memory
from attention_jax.nn.request import AttentionFn, Request, attend_as_requested
from attention_jax.nn.spec import AttentionSpec, CenterPredictor, Scoring
from attention_jax.normalizers.wrappers import local_gaussian


class Attention(nnx.Module):
    """Multi-head attention: W_O · attend(W_Q x, W_K m, W_V m) (Vaswani et al. 2017), as `spec` says.

    The memory is projected in a step of its own, `project_memory`. That one mechanism gives Bahdanau's precomputed
    keys, cached cross-attention and the key-value cache.

    Args:
        spec: How to attend.
        width: The size of the inputs and of the output.
        num_heads: N.
        head_dim: H; by default width / N.
        key_heads: K, for grouped heads (Ainslie et al. 2023); by default N.
        memory_dim: The size of the memory, which makes this a cross-attention layer.
        project: If false, heads are slices of the inputs and the memory, as in the recurrent models. The additive
            scorer still projects queries and keys, since that is part of its formula.
        rotary: Rotate queries and keys by their positions.
        use_bias: Give the projections biases.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        *,
        width: int,
        num_heads: int,
        head_dim: int | None = None,
        key_heads: int | None = None,
        memory_dim: int | None = None,
        project: bool = True,
        rotary: bool = False,
        use_bias: bool = False,
        rngs: nnx.Rngs,
    ):
        key_heads = key_heads or num_heads
        if num_heads % key_heads:
            raise ValueError(f"num_heads is {num_heads}, which must be a multiple of key_heads {key_heads}")
        if head_dim is None and width % num_heads:
            raise ValueError(f"width {width} is no multiple of num_heads {num_heads}: give head_dim")
        head_dim = head_dim or width // num_heads
        inner, key_inner, source_dim = num_heads * head_dim, key_heads * head_dim, memory_dim or width
        if not project and not inner == key_inner == width == source_dim:
            raise ValueError(f"without projections, the heads and the memory must each have the width, {width}")
        self.spec, self.num_heads, self.key_heads, self.head_dim = spec, num_heads, key_heads, head_dim
        self.width = width
        self.is_cross, self.rotary = memory_dim is not None, rotary
        self.attention_fn: AttentionFn = attend_as_requested

        dense = functools.partial(Dense, use_bias=use_bias, sigma_reparam=spec.sigma_reparam, rngs=rngs)
        scores_projections = project or spec.scorer == "additive"
        query_gain = head_dim**-0.5 if spec.scale_in_init else 1.0
        self.query = dense(width, inner, gain=query_gain) if scores_projections else None
        self.key = dense(source_dim, key_inner) if scores_projections else None
        self.value = dense(source_dim, key_inner) if project else None
        self.out = dense(inner, width) if project else None
        self.query_norm = Norm(head_dim, rms=True) if spec.qk_norm else None
        self.key_norm = Norm(head_dim, rms=True) if spec.qk_norm else None
        self.gate = Dense(width, inner, rngs=rngs) if spec.output_gate else None
        predicts = self.is_cross and spec.local == "predictive"
        self.center = CenterPredictor(width, num_heads, rngs=rngs) if predicts else None
        self.scoring = Scoring(spec, num_heads, head_dim, rngs=rngs)

    def project_memory(self, memory: Array, positions: Array | None = None) -> Memory:
        """[B,S,D] -> keys and values. `positions` is [B,S], by default 0, 1, 2, ..."""
        positions = _check_inputs("memory", memory, positions)
        key = self._prepare(self._split_heads(self.key, memory), self.key_norm, positions)
        return Memory(key, self._split_heads(self.value, memory), positions)

    def __call__(
        self,
        inputs: Array,
        memory: Memory | None = None,
        *,
        positions: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        is_causal: bool = False,
        is_real: Array | None = None,
        rng: Array | None = None,
    ) -> Array:
        """[B,T,width] -> [B,T,width], attending to `memory`, or to the inputs themselves.

        `positions` [B,T] places the queries; with a memory, causality and windows compare it with the memory's.
        `is_real` [B,T] keeps padded queries out of the probes' statistics. Dropout is on only with an `rng`.
        """
        if memory is None and self.is_cross:
            raise ValueError("a layer built with memory_dim needs memory=layer.project_memory(...)")
        if is_causal and positions is None and memory is not None and memory.key.shape[1] != inputs.shape[1]:
            raise ValueError("causal attention to a memory of another length needs the queries' positions")
        positions = _check_inputs("inputs", inputs, positions)
        window, gaussian = None if self.is_cross else self.spec.window, None
        if memory is None:
            memory = self.project_memory(inputs, positions)
        else:
            mask = check_mask(mask, (len(inputs), self.num_heads, inputs.shape[1], memory.key.shape[1]))
            distance = position_encodings.key_minus_query(positions, memory.positions)[:, None]
            if is_causal:
                mask = masks.combine(mask, distance <= 0)
            if window is not None:
                mask = masks.combine(mask, abs(distance) <= min(window, jnp.iinfo(distance.dtype).max))
            window, is_causal = None, False
            if self.is_cross and self.spec.local is not None:
                mask, gaussian = self._local_window(inputs, positions, memory, mask)

        def reweight(weights: Array) -> Array:
            return dropout(weights if gaussian is None else weights * gaussian, self.spec.dropout, rng)

        query = self._prepare(self._split_heads(self.query, inputs), self.query_norm, positions)
        query, scorer = self.scoring.bind_scorer(query)
        request = Request(
            scorer=scorer,
            normalizer=self.scoring.bind_normalizer(),
            bias=bias,
            mask=mask,
            is_causal=is_causal,
            window=window,
            reweight=reweight if gaussian is not None or (rng is not None and self.spec.dropout) else None,
            is_real=is_real,
            implementation=self.spec.implementation,
        )
        output = self.attention_fn(query, memory.key, memory.value, request).reshape(*inputs.shape[:2], -1)
        if self.gate is not None:
            output *= jax.nn.sigmoid(self.gate(inputs))
        return output if self.out is None else self.out(output)

    def _split_heads(self, projection: Dense | None, x: Array) -> Array:
        x = x if projection is None else projection(x)
        return x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)

    def _prepare(self, heads: Array, norm: Norm | None, positions: Array) -> Array:
        heads = heads if norm is None else norm(heads)
        return position_encodings.rotary(heads, positions) if self.rotary else heads

    def _local_window(
        self, inputs: Array, positions: Array, memory: Memory, mask: Array | None
    ) -> tuple[Array | None, Array | None]:
        keys = memory.positions[:, None, None, :]
        last = jnp.max(keys if mask is None else jnp.where(mask, keys, 0), axis=-1)
        centers = jnp.minimum(positions[:, None], last) if self.center is None else last * self.center(inputs)
        distance, half_width = keys - centers[..., None], self.spec.local_half_width
        gaussian = None if self.center is None else local_gaussian(distance, half_width)
        return masks.combine(mask, abs(distance) <= half_width), gaussian


def _check_inputs(name: str, x: Array, positions: Array | None) -> Array:
    if x.ndim != 3:
        raise ValueError(f"{name} has shape {x.shape} but needs [batch, length, features]")
    return jnp.broadcast_to(jnp.arange(x.shape[1], dtype=jnp.int32) if positions is None else positions, x.shape[:2])
