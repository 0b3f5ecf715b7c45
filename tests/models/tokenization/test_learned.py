"""The tokenizers that the trainer learns, for translation and for language models."""

import random

import pytest

from attention_jax._models.tokenization import learned
from attention_jax._models.tokenization.learned import UNITS, DocumentTokenizer, StreamTokenizer, SubwordTokenizer
from attention_jax.errors import InputError

PLAY = "ROMEO:\nShe speaks, été.\n\n    O, speak again!\n" * 20
# SentencePiece gives a meaning of its own to most of these.
AWKWARD = ["▁", "▅", "<unk>", "</s>", "<0x41>", "\t", "\r", "\0", "\n", " ", "  ", "\xa0", "\u2028", "⁇", "�"]
AWKWARD += ["a", "speak", "m²", "ﬁ", "e\u0301", "猫", "🐈"]


def awkward_text(seed):
    return "".join(random.Random(seed).choices(AWKWARD, k=300))


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("corpus", [PLAY, awkward_text(0), "x"], ids=["a play", "awkward", "one letter"])
def test_any_text_comes_back_exactly(corpus, unit):
    tokenizer = StreamTokenizer.train([corpus], 400, unit)
    for text in ("", " ", " a ", *map(awkward_text, range(5))):
        (ids,) = tokenizer.encode([text])
        assert tokenizer.decode(ids) == text
        assert "".join(tokenizer.pieces(ids)) == text
    assert tokenizer.decode([tokenizer.start_id]) == "\n"


def test_each_unit_gives_its_own_number_of_tokens():
    lengths = {unit: len(StreamTokenizer.train([PLAY], 400, unit).encode([PLAY])[0]) for unit in UNITS}
    assert lengths["bytes"] == len(PLAY.encode())
    assert lengths["characters"] == len(PLAY)
    assert lengths["subwords"] < len(PLAY) / 2


def test_only_a_document_has_special_tokens():
    stream, documents = (kind.train(["ab"], 400, "characters") for kind in (StreamTokenizer, DocumentTokenizer))
    assert stream.pieces(stream.encode_corpus(["ab"])[0]) == ["\n", "a", "b"]
    assert documents.pieces(documents.encode_corpus(["ab"])[0]) == [" <s>", "a", "b", " </s>"]
    assert documents.pieces(documents.encode(["ab"])[0]) == [" <s>", "a", "b"]


def test_a_text_in_parts_gives_the_tokens_of_the_whole(monkeypatch):
    tokenizer = StreamTokenizer.train([PLAY], 400)
    whole = tokenizer.encode([PLAY])[0]
    monkeypatch.setattr(learned, "CHUNK_CHARACTERS", 16)
    assert tokenizer.encode([PLAY])[0] == whole
    assert tokenizer.encode_corpus([PLAY])[0][1:].tolist() == whole
    without_spaces = "speak" * 100
    assert max(map(len, learned._chunks(without_spaces))) == 32
    assert tokenizer.decode(tokenizer.encode([without_spaces])[0]) == without_spaces


def test_a_large_alphabet_leaves_room_for_subwords():
    rare = "".join(map(chr, range(0x4E00, 0x4E00 + 1000)))
    tokenizer = StreamTokenizer.train([rare + " 龍鳳" * 50], 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.pieces(tokenizer.encode([" 龍鳳"])[0]) == [" 龍鳳"]
    assert len(tokenizer.encode([rare[-1]])[0]) == 3
    assert tokenizer.decode(tokenizer.encode([rare])[0]) == rare


def test_a_vocabulary_without_room_for_the_texts_ascii_is_refused():
    with pytest.raises(InputError, match=r"data\.vocab_size is 100 but must be at least 262"):
        StreamTokenizer.train(["ab ba"], 100)


@pytest.fixture(scope="module")
def tokenizer():
    return SubwordTokenizer.train(["the cat sees 7 cats", "le chat voit 7 chats"], 300)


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


@pytest.mark.parametrize(("unit", "length"), [("characters", 6), ("bytes", 8)])
def test_a_translators_tokens_can_be_characters_or_bytes(unit, length):
    """A sentence also has a space before it, and the end token."""
    tokenizer = SubwordTokenizer.train(["un été", "un été"], 4096, unit)
    (ids,) = tokenizer.encode(["un été"])
    assert len(ids) == length + 2
    assert tokenizer.decode(ids) == "un été"


def test_pieces_spell_characters_that_the_vocabulary_lacks(tokenizer):
    (ids,) = tokenizer.encode(["Z 中"])
    assert "".join(tokenizer.pieces(ids)) == " Z 中 </s>"
