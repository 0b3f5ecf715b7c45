"""A pretrained decoder's loss against transformers', and its text in chunks against the text at once."""

import numpy as np
import pytest
import tokenizers
from scipy.special import log_softmax

from attention_jax._models.tokenization.pretrained import HubTokenizer, SpecialIds
from attention_jax.loading import load
from tests.models.pretrained import reference
from tests.models.pretrained.folders import GPT2, GPT2_CONFIG, write_model

WORDS = ["the", " sea", " ", "   ", "\n", "\n\n", "'s", "1234567", "猫", "…", " Łódź", "=" * 40, "\t", "."]
TEXT = "".join(np.random.default_rng(0).choice(WORDS, 3000))


def train_backend(splitter):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=200, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([TEXT], trainer)
    return backend


@pytest.mark.parametrize(("template", "start"), [("$A", 1), ("<s> $A", 0), ("<s> $A </s>", 0), ("$A </s>", 1)])
@pytest.mark.parametrize("splitter", [tokenizers.pre_tokenizers.ByteLevel, tokenizers.pre_tokenizers.Metaspace])
def test_chunks_give_the_tokens_of_the_whole_text_after_one_start_token(splitter, template, start, monkeypatch):
    monkeypatch.setattr("attention_jax._models.tokenization.tokenizer.CHUNK_CHARACTERS", 600)
    backend = train_backend(splitter())
    expected = [start, *backend.encode(TEXT).ids]
    specials = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    assert HubTokenizer(backend, SpecialIds(1, 1, (1,))).encode_corpus([TEXT])[0].tolist() == expected


@pytest.mark.parametrize("stride", [8, 3])
def test_every_window_begins_with_the_start_token_that_the_tokenizer_adds(tmp_path, stride):
    path = str(write_model(tmp_path, GPT2_CONFIG, GPT2) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    text = " ".join("the black jacket fell on a big pond")
    ids = backend.encode(text).ids
    backend.post_processor = tokenizers.processors.TemplateProcessing("<pad> $A", special_tokens=[("<pad>", 0)])
    backend.save(path)
    nats = []
    for index, token in enumerate(ids):
        start = next(start for start in range(0, len(ids), stride) if index < start + 8)
        nats.append(-log_softmax(reference.gpt2_logits(GPT2, [0, *ids[start:index]])[-1])[token])
    scores = load(tmp_path).score(text, context=8, stride=stride)
    assert (scores["tokens"], scores["loss"]) == (len(ids), pytest.approx(np.mean(nats), rel=1e-6))


@pytest.mark.long
def test_the_loss_is_that_of_transformers(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    backend = train_backend(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False))
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 33}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path)
    backend.save(str(tmp_path / "tokenizer.json"))
    ids = torch.tensor([[0, *backend.encode(TEXT[:1000]).ids]])
    nats = 0.0
    for start in range(0, ids.shape[1] - 17, 16):
        window = ids[:, start : start + 33]
        labels = window.clone()
        labels[:, : 17 if start else 1] = -100
        nats += theirs(window, labels=labels).loss.item() * (labels >= 0).sum().item()
    scores = load(tmp_path).score(TEXT[:1000], context=32, stride=16)
    assert scores["tokens"] == ids.shape[1] - 1
    assert scores["loss"] == pytest.approx(nats / scores["tokens"], rel=1e-5)
