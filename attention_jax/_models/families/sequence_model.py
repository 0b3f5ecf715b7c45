"""The interface that every model gives to training, decoding and analysis, and the names of a model's parameters.

Axes: `B` sentences, `T` tokens, `K` hypotheses for each sentence, `E` the embedding size, `V` the vocabulary size.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Integer, PRNGKeyArray

from attention_jax._core.conventions import widen
from attention_jax._models.families.config import ModelConfig
from attention_jax._models.nn.layers import look_up, normal_param
from attention_jax._models.nn.sequences import AnyArray, check_indices
from attention_jax.errors import InputError
from attention_jax.nn import Sequences


class SequenceModel(nnx.Module):
    """A model of target tokens given source tokens, over one shared vocabulary. `models.build` makes one.

    This class holds the embeddings and the output layer. A subclass gives `features` for the full pass, and `start`,
    `step` and `reorder` for decoding. Every array in a decoding state has B as its first axis.

    Args:
        config: The architecture.
        vocab_size: The number of tokens, V.
        rngs: The source of the initial parameters.
    """

    def __init__(self, config: ModelConfig, vocab_size: int, *, rngs: nnx.Rngs):
        self.config = config
        self.vocab_size = vocab_size
        shape = (vocab_size, config.embedding_size)
        std = config.embedding_size**-0.5
        self.embedding = normal_param(shape, std, rngs)
        has_own_table = config.has_output_layer and not config.tie_embeddings
        self.unembedding = normal_param(shape, std, rngs) if has_own_table else None

    def __call__(
        self, source: Sequences | None, inputs: Sequences | None, *, rng: PRNGKeyArray | None = None
    ) -> Float[Array, "B T V"]:
        """Predicts the token that follows each of the decoder's inputs or, in an encoder alone, the one in its place.

        Args:
            source: The encoder's tokens, or None for a decoder-only model.
            inputs: The decoder's tokens, usually `targets.shift_right(start_id)`, or None for an encoder alone.
            rng: The key for dropout, which is off without one.

        Returns:
            The logits, in float32 or wider.
        """
        return self.logits(self.features(source, inputs, rng=rng))

    def embed(
        self, ids: Integer[AnyArray, "*B"], perturbation: Float[AnyArray, "..."] | None = None
    ) -> Float[Array, "*B E"]:
        """Looks tokens up in the embedding table.

        Args:
            ids: The tokens. One outside the vocabulary raises an error or, under `jit`, gives NaN.
            perturbation: Added to the embeddings, to whose shape it must broadcast.

        Returns:
            The embeddings, not yet scaled and without position encodings.
        """
        check_indices("token id", ids, self.vocab_size, "the vocabulary size")
        embedded = look_up(self.embedding, ids)
        return embedded if perturbation is None else embedded + perturbation

    @abc.abstractmethod
    def features(
        self, source: Sequences | None, inputs: Sequences | None, *, rng: PRNGKeyArray | None = None
    ) -> Float[Array, "B T E"]:
        """Runs the model up to its output layer.

        Args:
            source: The encoder's tokens, or None for a decoder-only model.
            inputs: The decoder's tokens, or None for an encoder alone.
            rng: The key for dropout, which is off without one.

        Returns:
            The vectors that `logits` reads.
        """

    def logits(self, features: Float[AnyArray, "*B E"]) -> Float[Array, "*B V"]:
        """Applies the output layer.

        Args:
            features: What `features` returned, or any part of it.

        Returns:
            The logits, in float32 or wider.
        """
        table = self.output_table()
        flat = jnp.einsum("td,vd->tv", features.reshape(-1, features.shape[-1]), table)
        return widen(flat).reshape(*features.shape[:-1], len(table))

    def output_table(self) -> Float[AnyArray, "V E"]:
        """Gives the weights of the output layer.

        Returns:
            A row for each token. With tied embeddings, this is the embedding table.
        """
        if not self.config.has_output_layer:
            raise InputError("this model has no output layer, so it predicts no tokens; `features` gives its vectors")
        return (self.embedding if self.unembedding is None else self.unembedding)[...]

    @abc.abstractmethod
    def start(self, source: Sequences, beams: int, max_steps: int) -> Any:
        """Reads the source, to begin decoding.

        Args:
            source: The encoder's tokens or, for a decoder-only model, the prompt.
            beams: The number of hypotheses for each sentence, K.
            max_steps: The most steps that the state must have room for.

        Returns:
            A decoding state for `step` and `reorder`.
        """

    @abc.abstractmethod
    def step(
        self, state: Any, tokens: Integer[AnyArray, "B K"], steps: Integer[AnyArray, " B"]
    ) -> tuple[Float[Array, "B K V"], Any]:
        """Feeds one token to each hypothesis.

        Args:
            state: The decoding state.
            tokens: The last token of each hypothesis.
            steps: How many steps each sentence has taken so far.

        Returns:
            The logits of the next token, and the new state.
        """

    @abc.abstractmethod
    def reorder(self, state: Any, parents: Integer[AnyArray, "B K"]) -> Any:
        """Chooses which hypotheses go on.

        Args:
            state: The decoding state.
            parents: Hypothesis k of sentence b continues from its hypothesis `parents[b, k]`.

        Returns:
            The new state.
        """


def named_leaves(tree: Any) -> dict[str, Any]:
    """Returns each array of a model, or of a tree of its shape, by a name such as "encoder.blocks.0.mlp.up.kernel".

    The names do not depend on how Flax wraps a parameter, so checkpoints use them as keys.
    """
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
