"""What the trainer, the decoder and the analyses ask of a model."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax._core.conventions import widen
from attention_jax.models.config import ModelConfig
from attention_jax.nn import Sequences
from attention_jax.nn.layers import look_up, normal_param
from attention_jax.nn.sequences import check_indices


class SequenceModel(nnx.Module):
    """A model of target tokens given source tokens, over one shared vocabulary.

    Decoding keeps K hypotheses for each of B sentences. Every array in a decoding state has B as its first axis.
    """

    def __init__(self, config: ModelConfig, vocab_size: int, *, rngs: nnx.Rngs):
        self.config, self.vocab_size = config, vocab_size
        shape, std = (vocab_size, config.embedding_size), config.embedding_size**-0.5
        self.embedding = normal_param(shape, std, rngs)
        self.unembedding = None if config.tie_embeddings else normal_param(shape, std, rngs)

    def __call__(self, source: Sequences | None, inputs: Sequences, *, rng: Array | None = None) -> Array:
        """Logits [B,T,V] of the token after each of the decoder's `inputs`. Dropout is on only with an `rng`.

        A decoder-only model takes `source=None`.
        """
        return self.logits(self.features(source, inputs, rng=rng))

    def logits(self, features: Array) -> Array:
        table = self.output_table()
        flat = jnp.einsum("td,vd->tv", features.reshape(-1, features.shape[-1]), table)
        return widen(flat).reshape(*features.shape[:-1], len(table))

    def output_table(self) -> Array:
        return (self.embedding if self.unembedding is None else self.unembedding)[...]

    def embed(self, ids: Array, perturbation: Array | None = None) -> Array:
        check_indices("token id", ids, self.vocab_size, "the vocabulary size")
        embedded = look_up(self.embedding, ids)
        return embedded if perturbation is None else embedded + perturbation

    @abc.abstractmethod
    def features(self, source: Sequences | None, inputs: Sequences, *, rng: Array | None = None) -> Array:
        """What the output layer reads, [B,T,embedding size]."""

    @abc.abstractmethod
    def start(self, source: Sequences, beams: int, max_steps: int) -> Any:
        """Reads the source, and returns a decoding state with room for `max_steps` steps."""

    @abc.abstractmethod
    def step(self, state: Any, tokens: Array, steps: Array) -> tuple[Array, Any]:
        """Feeds tokens [B,K], each sentence having taken `steps` [B] steps; returns logits [B,K,V] and the state."""

    @abc.abstractmethod
    def reorder(self, state: Any, parents: Array) -> Any:
        """Lets hypothesis k of each sentence continue from its hypothesis `parents[b, k]`."""


def named_leaves(tree: Any) -> dict[str, Any]:
    """Names such as "encoder.blocks.0.mlp.up.kernel", which do not depend on how Flax wraps a parameter."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
