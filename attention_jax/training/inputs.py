"""From a corpus to a run's vocabulary and batches."""

import itertools

from attention_jax.data.batches import Batcher
from attention_jax.data.corpus import Split
from attention_jax.data.encoded import encode_split
from attention_jax.data.tokenizer import SubwordTokenizer
from attention_jax.training.config import Config


def learn_vocabulary(split: Split, config: Config) -> SubwordTokenizer:
    return SubwordTokenizer.train(itertools.chain(split.sources, split.targets), config.data.vocab_size)


def make_batcher(split: Split, tokenizer: SubwordTokenizer, config: Config) -> Batcher:
    return Batcher(
        encode_split(split, tokenizer, config.data),
        batch_tokens=config.training.batch_tokens,
        pack=config.training.pack and not config.model.is_recurrent,
        shapes=config.training.batch_shapes,
    )
