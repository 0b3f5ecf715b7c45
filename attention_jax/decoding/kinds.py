"""Choosing the class that fits a model."""

from attention_jax.decoding.encoder import Encoder
from attention_jax.decoding.language_model import LanguageModel
from attention_jax.decoding.translator import Translator
from attention_jax.models import SequenceModel
from attention_jax.tokenization.tokenizer import Tokenizer


def with_tokenizer(
    model: SequenceModel, tokenizer: Tokenizer, max_length: int, *, truncate: bool = True
) -> Translator | Encoder:
    """Returns an `Encoder` for an encoder alone, a `LanguageModel` for a decoder alone, and else a `Translator`."""
    if model.config.is_encoder_only:
        return Encoder(model, tokenizer, max_length)
    if model.config.is_decoder_only:
        return LanguageModel(model, tokenizer, max_length, truncate)
    return Translator(model, tokenizer, max_length, truncate)
