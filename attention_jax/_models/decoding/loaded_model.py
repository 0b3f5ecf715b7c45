"""What every model with a tokenizer has, and the limit on the tokens that it reads."""

import dataclasses
import logging

from attention_jax._core.io.text import tidy
from attention_jax._models.tokenization.tokenizer import Tokenizer
from attention_jax.errors import InputError
from attention_jax.models import SequenceModel

# No tokenizer averages this many characters to a token, so text past it need not be read.
CHARACTERS_PER_TOKEN = 64
# The time of attention grows as the square of this.
_MAX_CONTEXT = 2**18
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A model with its tokenizer. `attention_jax.loading.load` returns a `Translator`, `LanguageModel` or `Encoder`.

    Attributes:
        model: The network and its parameters.
        tokenizer: Turns text into the model's tokens, and back.
        max_length: The most tokens that the model reads at once.
    """

    model: SequenceModel
    tokenizer: Tokenizer
    max_length: int

    def encode(self, sentence: str, *, line: int = 1) -> list[int]:
        """Tokenizes a text. One over `max_length` is refused.

        Args:
            sentence: The text.
            line: The line number to name in an error.

        Returns:
            The ids that the model reads, with its special tokens.
        """
        most_characters = CHARACTERS_PER_TOKEN * self.max_length
        sentence = sentence if len(sentence) <= most_characters else tidy(sentence)
        (ids,) = self.tokenizer.encode([sentence[:most_characters]])
        if len(ids) > self.max_length or len(sentence) > most_characters:
            raise too_long(f"line {line}", self.max_length)
        return ids

    def check_context(self, context: int) -> None:
        """Raises unless the model can read `context` tokens at once, in place of `max_length`."""
        config = self.model.config
        limit = max(_MAX_CONTEXT, self.max_length)
        if context > self.max_length and config.positions == "learned" and not config.is_recurrent:
            raise InputError(f"context is {context}, but the model has learned only {self.max_length} positions")
        if not 1 <= context <= limit:
            raise InputError(f"context must be from 1 to {limit:,} tokens, got {context:,}")
        if context > self.max_length:
            _logger.info("The context, %d, is longer than the model's own, %d", context, self.max_length)


class Encoder(LoadedModel):
    """An encoder alone, such as BERT. It reads text for the analyses, as `model.features(source, None)`."""


def too_long(what: str, max_length: int) -> InputError:
    return InputError(
        f"{what} is longer than the model's limit of {max_length} tokens; split it or, unless the model's positions "
        "are learned, raise the limit with --context"
    )
