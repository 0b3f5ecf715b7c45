"""The parameters that a spec's scorer, normalizer and local window need, and the pure functions bound to them."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import meshes, scorers
from attention_jax.conventions import Normalizer, Scorer, widen
from attention_jax.nn.layers import Dense, normal_param
from attention_jax.nn.spec import DOT_SCORERS, NORMALIZERS, AttentionSpec


class Scoring(nnx.Module):
    """Turns a spec's names into functions."""

    def __init__(self, spec: AttentionSpec, num_heads: int, head_dim: int, *, rngs: nnx.Rngs):
        self.spec = spec
        std = head_dim**-0.5
        # A bilinear form starts where scaled dot does, with logits of unit variance.
        self.kernel = normal_param((num_heads, head_dim, head_dim), std**2, rngs) if spec.scorer == "general" else None
        self.vector = normal_param((num_heads, head_dim), std, rngs) if spec.scorer == "additive" else None
        self.log_temperature = nnx.Param(jnp.zeros(num_heads)) if spec.learn_temperature else None
        self.normalizer_shift = nnx.Param(jnp.zeros(num_heads)) if spec.learn_normalizer else None

    def bind_scorer(self, query: Array) -> tuple[Array, Scorer]:
        """Returns the query too: folding a temperature or kernel into it keeps a dot product fusable."""
        spec, size = self.spec, query.shape[-1]
        learned = None if self.log_temperature is None else jnp.exp(-widen(self.log_temperature[...]))
        scorer: Scorer
        if spec.scorer in (*DOT_SCORERS, "general"):
            if self.kernel is not None:
                query = jnp.einsum("btnh,nhk->btnk", query, self.kernel[...], out_sharding=meshes.sharding_of(query))
            if learned is not None:
                query = query * learned[None, None, :, None].astype(query.dtype)
            scale = {"scaled_dot": size**-0.5, "mup_dot": 1 / size}.get(str(spec.scorer), 1.0)
            scorer = functools.partial(scorers.scaled_dot, scale=scale / spec.temperature)
        else:
            factor = (1.0 if learned is None else learned[None, :, None, None]) / spec.temperature
            scorer = functools.partial(_tempered, scorer=self._other_scorer(), factor=factor)
        return query, scorer if spec.soft_cap is None else scorers.soft_capped(scorer, cap=spec.soft_cap)

    def bind_normalizer(self) -> Normalizer:
        spec = self.spec
        if callable(spec.normalizer):
            return spec.normalizer
        if spec.normalizer_option is None:
            return NORMALIZERS[spec.normalizer]
        value = getattr(spec, spec.normalizer_option)
        if self.normalizer_shift is not None:
            shift = widen(self.normalizer_shift[...])[:, None, None]
            # α must stay above 1, so it is α - 1 that is learned, on a logarithmic scale.
            value = 1 + (value - 1) * jnp.exp(shift) if spec.normalizer == "entmax" else value + shift
        return functools.partial(NORMALIZERS[spec.normalizer], **{spec.normalizer_option: value})

    def _other_scorer(self) -> Scorer:
        if self.vector is not None:
            return functools.partial(scorers.additive, vector=self.vector[...])
        return self.spec.scorer if callable(self.spec.scorer) else scorers.cosine


class CenterPredictor(nnx.Module):
    """Where Luong's predictive window lies, as a share of the source: sigmoid(vᵀ tanh(W x)). [B,T,D] -> [B,N,T]."""

    def __init__(self, in_dim: int, num_heads: int, *, rngs: nnx.Rngs):
        self.hidden = Dense(in_dim, in_dim, rngs=rngs)
        self.output = Dense(in_dim, num_heads, gain=1 / math.sqrt(2), rngs=rngs)

    def __call__(self, inputs: Array) -> Array:
        return jax.nn.sigmoid(widen(self.output(jnp.tanh(self.hidden(inputs))))).swapaxes(1, 2)


def _tempered(query: Array, key: Array, *, scorer: Scorer, factor: Array | float) -> Array:
    return scorer(query, key) * factor
