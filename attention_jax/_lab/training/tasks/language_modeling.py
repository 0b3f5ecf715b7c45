"""Language modeling: a decoder alone predicts each token of a text from those before it."""

import math
from typing import Any

import numpy as np

from attention_jax._lab.config.schema import Config
from attention_jax._lab.data.batches import Batches
from attention_jax._lab.data.texts import load_texts
from attention_jax._lab.data.windows import DocumentBatcher, StreamBatcher
from attention_jax._models.tokenization.learned import DocumentTokenizer, StreamTokenizer, TextTokenizer
from attention_jax.decoding import LanguageModel


class LanguageModelingTask:
    """The `Task` of one long text, or of documents."""

    name = "language_modeling"
    score_names = ("perplexity", "nats_per_character", "bits_per_byte")

    def __init__(self, config: Config):
        self._config = config
        self.corpus = load_texts(config.data)

    def learn_vocabulary(self) -> TextTokenizer:
        kind = StreamTokenizer if self.corpus.is_stream else DocumentTokenizer
        return kind.train(self.corpus.train, self._config.data.vocab_size, self._config.data.tokens)

    def batches(self, tokenizer: TextTokenizer) -> tuple[Batches, Batches]:
        return self._batcher(self.corpus.train, tokenizer), self._batcher(self.corpus.validation, tokenizer)

    def scores(self, trained: LanguageModel, validation_loss: float | None) -> dict[str, Any]:
        """Restates the loss. Per character and per byte, it can be compared between vocabularies."""
        if validation_loss is None:
            return dict.fromkeys(self.score_names)
        texts = self.corpus.validation
        # Every token but a text's first is predicted.
        nats = validation_loss * sum(len(ids) - 1 for ids in trained.tokenizer.encode_corpus(texts))
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(validation_loss))
        return {
            "perplexity": perplexity,
            "nats_per_character": nats / sum(map(len, texts)),
            "bits_per_byte": nats / math.log(2) / sum(len(text.encode()) for text in texts),
        }

    def _batcher(self, texts: list[str], tokenizer: TextTokenizer) -> Batches:
        context = self._config.data.max_length
        training = self._config.training
        encoded = tokenizer.encode_corpus(texts)
        if self.corpus.is_stream:
            return StreamBatcher(encoded[0], context=context, batch_tokens=training.batch_tokens)
        return DocumentBatcher(
            encoded,
            context=context,
            batch_tokens=training.batch_tokens,
            pack=training.pack,
            shapes=training.batch_shapes,
        )
