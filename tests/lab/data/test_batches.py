import itertools

import numpy as np
import pytest

from attention_jax._lab.data.batches import Batcher, Cursor
from attention_jax._lab.data.corpus import load_corpus
from attention_jax._lab.data.encoded import encode_split
from attention_jax._models.tokenization.learned import SubwordTokenizer
from attention_jax.data import DataConfig

CONFIG = DataConfig(task_pairs=1000)


@pytest.fixture(scope="module")
def split():
    return load_corpus(CONFIG).train


@pytest.fixture(scope="module")
def tokenizer(split):
    return SubwordTokenizer.train(split.sources + split.targets, 500)


def sentences(tokenizer, tokens):
    starts = np.flatnonzero(tokens.positions[tokens.is_real] == 0)
    return [tokenizer.decode(ids) for ids in np.split(tokens.ids[tokens.is_real], starts[1:])]


@pytest.mark.parametrize(("pack", "shapes"), [(True, 5), (False, 5), (False, 1)])
def test_an_epoch_has_each_pair_once_in_few_shapes(split, tokenizer, pack, shapes):
    batches = Batcher(encode_split(split, tokenizer, CONFIG), batch_tokens=256, pack=pack, shapes=shapes).one_pass()
    sides = [(sentences(tokenizer, batch.source), sentences(tokenizer, batch.target)) for batch in batches]
    pairs = [pair for sources, targets in sides for pair in zip(sources, targets, strict=True)]
    assert sorted(pairs) == sorted(zip(split.sources, split.targets, strict=True))
    assert len({(batch.source.ids.shape, batch.target.ids.shape) for batch in batches}) <= shapes


def test_a_stream_resumes_from_its_cursor_across_epochs(split, tokenizer):
    batcher = Batcher(encode_split(split, tokenizer, CONFIG), batch_tokens=4096, pack=True, shapes=5)
    whole = list(itertools.islice(batcher.stream(3, Cursor()), 20))
    assert whole[-1][1].epoch > 1
    for (_, cursor), following in itertools.pairwise(whole):
        np.testing.assert_equal(next(batcher.stream(3, cursor)), following)


def test_each_epoch_and_each_seed_has_an_order_of_its_own(split, tokenizer):
    batcher = Batcher(encode_split(split, tokenizer, CONFIG), batch_tokens=4096, pack=True, shapes=5)
    first_batches = [next(batcher.stream(seed, Cursor(epoch)))[0] for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert len({batch.source.ids.tobytes() for batch in first_batches}) == 3
