"""Sequence models: the Transformer, with an encoder, a decoder or both, and the recurrent encoder-decoders."""

from flax import nnx

from attention_jax._models.families.config import ModelConfig
from attention_jax._models.families.rnn import RecurrentModel
from attention_jax._models.families.sequence_model import SequenceModel
from attention_jax._models.families.transformer import Transformer

__all__ = ["ModelConfig", "SequenceModel", "build"]


def build(config: ModelConfig, *, vocab_size: int, seed: int = 0) -> SequenceModel:
    """Builds a model with fresh random parameters.

    Args:
        config: The architecture.
        vocab_size: The number of tokens, which source and target share.
        seed: Seeds the parameters. Configs that differ in no parameter's shape start from the same parameters.

    Returns:
        A Transformer or a recurrent model.

    Example:
        >>> import jax
        >>> from attention_jax import models
        >>> from attention_jax.nn import Sequences
        >>> config = models.ModelConfig(width=8, mlp_dim=8, encoder_layers=1, decoder_layers=1)
        >>> model = models.build(config, vocab_size=10)
        >>> source, target = Sequences.pad([[4, 5, 6, 1]]), Sequences.pad([[7, 8, 1]])
        >>> jax.jit(lambda model: model(source, target.shift_right(0)))(model).shape
        (1, 3, 10)
    """
    family = RecurrentModel if config.is_recurrent else Transformer
    return family(config, vocab_size, rngs=nnx.Rngs(seed))
