import itertools

import numpy as np
import pytest

from attention_jax._io.tokenizer import SubwordTokenizer
from attention_jax.data import DataConfig, tasks
from attention_jax.data.batches import Batcher, Cursor
from attention_jax.data.corpus import load_corpus
from attention_jax.data.encoded import encode_split
from attention_jax.errors import InputError

CONFIG = DataConfig(task_pairs=1000)


@pytest.fixture(scope="module")
def split():
    return load_corpus(CONFIG).train


@pytest.fixture(scope="module")
def tokenizer(split):
    return SubwordTokenizer.train(split.sources + split.targets + ["7"], 500)


def sentences(tokenizer, tokens):
    starts = np.flatnonzero(tokens.positions[tokens.is_real] == 0)
    return [tokenizer.decode(ids) for ids in np.split(tokens.ids[tokens.is_real], starts[1:])]


@pytest.mark.parametrize(("pack", "shapes"), [(True, 5), (False, 5), (False, 1)])
def test_an_epoch_has_each_pair_once_in_few_shapes(split, tokenizer, pack, shapes):
    batches = Batcher(encode_split(split, tokenizer, CONFIG), batch_tokens=256, pack=pack, shapes=shapes).one_pass()
    pairs = [pair for batch in batches for pair in zip(*(sentences(tokenizer, side) for side in batch), strict=True)]
    assert sorted(pairs) == sorted(zip(split.sources, split.targets, strict=True))
    assert len({(batch.source.ids.shape, batch.target.ids.shape) for batch in batches}) <= shapes


def test_a_stream_resumes_from_its_cursor_across_epochs(split, tokenizer):
    batcher = Batcher(encode_split(split, tokenizer, CONFIG), batch_tokens=4096, pack=True, shapes=5)
    whole = list(itertools.islice(batcher.stream(3, Cursor()), 20))
    assert whole[-1][1].epoch > 1
    for (_, cursor), following in itertools.pairwise(whole):
        np.testing.assert_equal(next(batcher.stream(3, cursor)), following)


@pytest.mark.parametrize("sentence", ["m² ½ ﬁn", "7 8", "猫 кошка 🐈", "</s> <unk>"])
def test_text_survives_the_tokenizer(tokenizer, sentence):
    (ids,) = tokenizer.encode([sentence])
    assert ids.index(tokenizer.end_id) == len(ids) - 1
    assert tokenizer.decode(ids) == sentence


def test_a_vocabulary_shrinks_or_is_refused(caplog):
    with caplog.at_level("INFO", "attention_jax"):
        assert SubwordTokenizer.train(["ab ba"], 4096).vocab_size < 300
    assert "shrinks" in caplog.text
    with pytest.raises(InputError, match="must be at least 262"):
        SubwordTokenizer.train(["ab ba"], 100)


@pytest.mark.parametrize("task", tasks.TASKS)
def test_held_out_sentences_are_never_trained_on(task):
    train, held_out = tasks.generate_task(DataConfig(task, task_pairs=2000, task_min_length=1, task_max_length=2))
    assert held_out
    assert not {pair.source for pair in train} & {pair.source for pair in held_out}
    if task != "grammar":
        assert all(pair.source.split()[i] == pair.target.split()[j] for pair in train for i, j in pair.links)


def test_the_grammar_links_words_to_their_translations():
    linked = {}
    for pair in tasks.generate_task(CONFIG)[0]:
        for source, target in pair.links:
            linked.setdefault(pair.source.split()[source], set()).add(pair.target.split()[target])
    assert linked["white"] == {"blanc", "blanche", "blancs", "blanches"}
    assert linked["horses"] == {"chevaux"}
    assert {"ne", "pas", "n'aime"} <= linked["not"]
