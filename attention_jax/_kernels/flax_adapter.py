"""Our scorers and normalizers inside stock Flax attention layers."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import normalizers, scorers
from attention_jax._core.call import AttentionCall, Caller
from attention_jax._core.conventions import Normalizer, Scorer, check_mask, logits_shape, repeat_heads, widen
from attention_jax._core.equivalents import call_options
from attention_jax._kernels import dispatch


@dataclasses.dataclass(frozen=True)
class FlaxAttentionFn:
    """Translates Flax's call into an `AttentionCall`. Linen passes only the arguments that `__call__` names.

    With `is_stock` it stands in for Flax's own function. Like that function, it then gives a query that sees no key
    the mean of all values. `site` is the layer's path, while its model is intercepted.
    """

    scorer: Scorer = scorers.scaled_dot
    normalizer: Normalizer = normalizers.softmax
    is_stock: bool = False
    site: str | None = None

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
        sees_a_key = _sees_a_key(mask, shape, is_causal) if self.is_stock and mask is not None else None
        has_dropout = dropout_rate > 0 and not deterministic

        def reweight(weights: Array) -> Array:
            if sees_a_key is not None:
                weights = jnp.where(sees_a_key[..., None], weights, 1 / shape[-1])
            if module is not None:
                collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
                module.sow(collection, "attention_weights", weights.astype(query.dtype))
            if not has_dropout:
                return weights
            # The mask is drawn as Flax draws it, so that a probe leaves a stock model's dropout as it was.
            mask_shape = (1,) * (len(shape) - 2) + shape[-2:] if broadcast_dropout else shape
            assert dropout_rng is not None
            return weights * jax.random.bernoulli(dropout_rng, 1 - dropout_rate, mask_shape) / (1 - dropout_rate)

        with contextlib.nullcontext() if precision is None else jax.default_matmul_precision(_name_of(precision)):
            call = AttentionCall.build(
                query,
                key,
                value,
                None if bias is None else _to_rank(bias, len(shape)),
                mask,
                is_causal=is_causal,
                # Flax aligns the first query with the first key, whatever the lengths.
                query_offset=0,
                **call_options(self.scorer, self.normalizer, shape[-3]),
            ).replace(
                reweight=reweight if has_dropout or module is not None else None,
                caller=Caller(self.site),
                guard=not self.is_stock,
            )
            output = dispatch.run(call).output
        if sees_a_key is None or call.reweight is not None:
            return output
        average = jnp.mean(widen(repeat_heads(value, shape[-3])), axis=-3, keepdims=True)
        return jnp.where(jnp.swapaxes(sees_a_key, -1, -2)[..., None], output, average.astype(output.dtype))


def flax_attention_fn(
    *, scorer: Scorer = scorers.scaled_dot, normalizer: Normalizer = normalizers.softmax
) -> FlaxAttentionFn:
    """Puts a scorer and a normalizer into a stock Flax attention layer.

    The result takes Flax's masks (nonzero = attend) and follows the layer's dropout settings. Unlike Flax's own
    function, it gives zeros for a query with no visible key.

    Args:
        scorer: Turns queries and keys into logits.
        normalizer: Turns logits into weights.

    Returns:
        An `attention_fn` for `flax.nnx.MultiHeadAttention` or `flax.linen.MultiHeadDotProductAttention`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attention_jax import normalizers
        >>> from attention_jax.nn import flax_attention_fn
        >>> sparse = flax_attention_fn(normalizer=normalizers.sparsemax)
        >>> layer = nnx.MultiHeadAttention(2, 8, attention_fn=sparse, decode=False, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 3, 8))).shape
        (1, 3, 8)
    """
    return FlaxAttentionFn(scorer, normalizer)


def _sees_a_key(mask: Array, shape: tuple[int, ...], is_causal: bool) -> Array:
    """Whether each query sees any key, as [*B,N,T] with size-1 axes. A padding mask is not expanded to T×S."""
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
    """Adds leading axes, because Flax's masks and biases broadcast from the right."""
    return x.reshape((1,) * (rank - x.ndim) + x.shape)
