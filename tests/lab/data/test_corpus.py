import pytest

from attention_jax._lab.data.corpus import load_corpus
from attention_jax.data import DataConfig
from attention_jax.errors import InputError
from tests.files import saved


def paired(tmp_path, source, target):
    for name, content in {"train.en": source, "train.fr": target, "val.en": "v\n", "val.fr": "w\n"}.items():
        saved(tmp_path, content, name)
    return DataConfig(str(tmp_path), "en", "fr")


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("inner", ["\r", "\u2028", "\x85", "\f", "\t"])
def test_odd_whitespace_does_not_end_a_sentence(tmp_path, inner, end):
    config = paired(tmp_path, f"a{inner}b{end}c{end}", "x\ny\n")
    assert load_corpus(config).train.sources == ["a b", "c"]


def test_files_of_different_lengths(tmp_path):
    with pytest.raises(InputError, match=r"train\.en has 3 lines but .*train\.fr has 2"):
        load_corpus(paired(tmp_path, "a\nb\nc\n", "x\ny\n"))
    assert load_corpus(paired(tmp_path, "a\nb\n\n \n", "x\ny\n")).train.targets == ["x", "y"]


def test_a_blank_line_drops_its_pair_and_is_counted(tmp_path, caplog):
    train = load_corpus(paired(tmp_path, "a\n\nc\nd\n", "x\ny\nz\n \n")).train
    assert (train.sources, train.targets, train.lines) == (["a", "c"], ["x", "z"], [1, 3])
    assert "Dropped 2 pairs" in caplog.text


def test_a_table_holds_out_sources_that_training_never_sees(tmp_path):
    path = saved(tmp_path, "en,fr\n" + "".join(f"s{i % 50},t{i}\n" for i in range(100)))
    corpus = load_corpus(DataConfig(str(path), "en", "fr"))
    assert (len(corpus.train.sources), len(corpus.validation.sources)) == (90, 10)
    assert not set(corpus.train.sources) & set(corpus.validation.sources)
