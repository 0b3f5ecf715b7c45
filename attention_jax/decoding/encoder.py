"""An encoder alone, with its tokenizer."""

import dataclasses

from attention_jax.decoding.lengths import encode_whole
from attention_jax.models import SequenceModel
from attention_jax.tokenization.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Encoder:
    """An encoder-only model such as BERT, with its tokenizer. It reads text, for the analyses, and writes none.

    Attributes:
        model: Runs as `model.features(source, None)`.
        tokenizer: Turns text into the model's tokens, and back.
        max_length: The most tokens in a text.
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
        return encode_whole(self.tokenizer, sentence, self.max_length, line=line)
