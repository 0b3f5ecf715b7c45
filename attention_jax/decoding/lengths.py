"""Holding a text to the number of tokens that a model can read."""

import logging

from attention_jax._io.text import tidy
from attention_jax.errors import InputError
from attention_jax.models import ModelConfig
from attention_jax.tokenization.tokenizer import Tokenizer

# No tokenizer averages this many characters to a token, so text past it need not be read.
CHARACTERS_PER_TOKEN = 64
# The time of attention grows as the square of this.
MAX_CONTEXT = 2**18
_logger = logging.getLogger(__name__)


def encode_whole(tokenizer: Tokenizer, sentence: str, max_length: int, *, line: int) -> list[int]:
    """Returns the sentence's ids, or raises if there are too many."""
    most_characters = CHARACTERS_PER_TOKEN * max_length
    sentence = sentence if len(sentence) <= most_characters else tidy(sentence)
    (ids,) = tokenizer.encode([sentence[:most_characters]])
    if len(ids) > max_length or len(sentence) > most_characters:
        raise too_long(f"line {line}", max_length)
    return ids


def too_long(what: str, max_length: int) -> InputError:
    return InputError(
        f"{what} is longer than the model's limit of {max_length} tokens; split it or, unless the model's positions "
        "are learned, raise the limit with --context"
    )


def check_context(config: ModelConfig, own_length: int, context: int) -> None:
    """Checks that a model which was made for `own_length` tokens can read `context` at once."""
    limit = max(MAX_CONTEXT, own_length)
    if context > own_length and config.positions == "learned" and not config.is_recurrent:
        raise InputError(f"context is {context}, but the model has learned only {own_length} positions")
    if not 1 <= context <= limit:
        raise InputError(f"context must be from 1 to {limit:,} tokens, got {context:,}")
    if context > own_length:
        _logger.info("The context, %d, is longer than the model's own, %d", context, own_length)
