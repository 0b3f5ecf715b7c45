"""A model with its tokenizer: text in and out, by beam search or sampling, and the loss of a text."""

from typing import Any

from attention_jax._models.decoding.language_model import Continuation, LanguageModel
from attention_jax._models.decoding.loaded_model import Encoder, LoadedModel
from attention_jax._models.decoding.translator import Translation, Translator
from attention_jax._models.tokenization.tokenizer import Tokenizer
from attention_jax.models import SequenceModel

__all__ = ["Continuation", "Encoder", "LanguageModel", "LoadedModel", "Translation", "Translator"]


# The class of the result depends on the model. Declared as a union, it would have every caller narrow it.
def with_tokenizer(model: SequenceModel, tokenizer: Tokenizer, max_length: int, *, truncate: bool = True) -> Any:
    """Returns an `Encoder` for an encoder alone, a `LanguageModel` for a decoder alone, and else a `Translator`."""
    if model.config.is_decoder_only:
        return LanguageModel(model, tokenizer, max_length, truncate)
    return (Encoder if model.config.is_encoder_only else Translator)(model, tokenizer, max_length)
