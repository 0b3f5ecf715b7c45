"""Our scorers and normalizers inside stock Flax attention layers."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import normalizers, scorers
from attention_jax._core import composition
from attention_jax._core.conventions import Normalizer, Scorer, check_mask, logits_shape, repeat_heads, widen
from attention_jax.nn.request import AttentionFn, Request, attend_as_requested


@dataclasses.dataclass(frozen=True)
class FlaxAttentionFn:
    """Translates Flax's call into a `Request`. Linen passes only the arguments that this signature names.

    With `is_stock` it stands in for Flax's own function, and like that averages all values for a query that sees none.
    """

    scorer: Scorer = scorers.scaled_dot
    normalizer: Normalizer = normalizers.softmax
    attention_fn: AttentionFn = attend_as_requested
    is_stock: bool = False

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        is_causal: bool = False,
    ) -> Array:
        if dtype is not None:
            query, key, value = (x.astype(dtype) for x in (query, key, value))
        shape = logits_shape(query, key)
        mask = None if mask is None else check_mask(_to_rank(jnp.asarray(mask) != 0, len(shape)), shape)
        sees = _sees_a_key(mask, shape, is_causal) if self.is_stock and mask is not None else None
        drops = dropout_rate > 0 and not deterministic

        def reweight(weights: Array) -> Array:
            if sees is not None:
                weights = jnp.where(sees[..., None], weights, 1 / shape[-1])
            if module is not None:
                collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
                module.sow(collection, "attention_weights", weights.astype(query.dtype))
            if not drops:
                return weights
            # Flax's own draw, so that a probe leaves a stock model's dropout as it was.
            drawn = (1,) * (len(shape) - 2) + shape[-2:] if broadcast_dropout else shape
            assert dropout_rng is not None
            return weights * jax.random.bernoulli(dropout_rng, 1 - dropout_rate, drawn) / (1 - dropout_rate)

        request = Request(
            scorer=self.scorer,
            normalizer=self.normalizer,
            bias=None if bias is None else _to_rank(bias, len(shape)),
            mask=mask,
            is_causal=is_causal,
            # Flax aligns the first query with the first key, whatever the lengths.
            query_offset=0,
            reweight=reweight if drops or module is not None else None,
        )
        inputs = (query, key, value) if self.is_stock else composition.zero_unseen(query, key, value, mask)
        with contextlib.nullcontext() if precision is None else jax.default_matmul_precision(_name_of(precision)):
            output = self.attention_fn(*inputs, request)
        if sees is None or request.reweight is not None:
            return output
        average = jnp.mean(widen(repeat_heads(value, shape[-3])), axis=-3, keepdims=True)
        return jnp.where(jnp.swapaxes(sees, -1, -2)[..., None], output, average.astype(output.dtype))


def flax_attention_fn(
    *, scorer: Scorer = scorers.scaled_dot, normalizer: Normalizer = normalizers.softmax
) -> FlaxAttentionFn:
    """An `attention_fn` for `flax.nnx.MultiHeadAttention` or `flax.linen.MultiHeadDotProductAttention`.

    It takes Flax's masks (nonzero = attend) and follows the layer's dropout settings. Unlike Flax's own function, it
    gives zeros for a query with no visible key.
    """
    return FlaxAttentionFn(scorer, normalizer)


def _sees_a_key(mask: Array, shape: tuple[int, ...], is_causal: bool) -> Array:
    """[*B,N,T], with size-1 axes. A padding mask is not expanded to T×S."""
    sees = jnp.any(mask, axis=-1)
    if not is_causal:
        return sees
    return sees & (jnp.argmax(mask, axis=-1) <= _to_rank(jnp.arange(shape[-2]), sees.ndim))


def _name_of(precision: Any) -> str:
    """Flax takes any `jax.lax.PrecisionLike`, but JAX sets a default only by name. A pair gets its higher precision."""
    if isinstance(precision, tuple | list):
        return max(map(jax.lax.Precision, precision), key=lambda each: each.value).name.lower()
    if isinstance(precision, jax.lax.DotAlgorithm):
        return "highest"
    if isinstance(precision, str) and precision in jax.lax.DotAlgorithmPreset.__members__:
        precision = jax.lax.DotAlgorithmPreset[precision]
    if isinstance(precision, jax.lax.DotAlgorithmPreset):
        return "default" if precision.name == "DEFAULT" else precision.name
    return jax.lax.Precision(precision).name.lower()


def _to_rank(x: Array, rank: int) -> Array:
    """Flax's masks and biases broadcast from the right."""
    return x.reshape((1,) * (rank - x.ndim) + x.shape)
