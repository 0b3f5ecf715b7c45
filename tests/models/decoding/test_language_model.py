"""Continuing and scoring with a random model, against whole passes over one window at a time."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from attention_jax import models
from attention_jax._models.decoding import scoring
from attention_jax._models.tokenization.learned import StreamTokenizer
from attention_jax.decoding import LanguageModel
from attention_jax.errors import InputError
from attention_jax.nn import Sequences

CONTEXT = 16
TEXT = "Łódź is “far”.\n\n  So is 猫, and the\tsea.\n"


@pytest.fixture(scope="module")
def loaded():
    tokenizer = StreamTokenizer.train([TEXT], 0, "bytes")
    sizes = {"width": 8, "mlp_dim": 8, "num_heads": 2, "encoder_layers": 0, "decoder_layers": 1}
    config = models.ModelConfig(**sizes, positions="learned", max_positions=CONTEXT, tie_embeddings=False)
    return LanguageModel(models.build(config, vocab_size=tokenizer.vocab_size), tokenizer, CONTEXT)


_logits = jax.jit(lambda model, inputs: model(None, inputs))


def next_log_probabilities(loaded, ids):
    logits = np.asarray(_logits(loaded.model, Sequences.pad([ids], CONTEXT)), np.float64)
    return log_softmax(logits[0, len(ids) - 1])


def greedy(loaded, ids, count):
    """Returns the next tokens. When the context is full, only its last half is read."""
    ids = list(ids)
    start = 0
    for _ in range(count):
        if len(ids) - start > CONTEXT:
            start = len(ids) - CONTEXT // 2
        ids.append(int(np.argmax(next_log_probabilities(loaded, ids[start:]))))
    return ids[-count:]


def test_a_text_goes_on_past_the_context(loaded):
    (prompt,) = loaded.tokenizer.encode(["So is"])
    expected = greedy(loaded, prompt, 25)
    ((found,),) = loaded.n_best(["So is"], 1, beam=1, max_tokens=25)
    assert found.ids == expected
    assert loaded.complete(["So is"], beam=1, max_tokens=25) == [loaded.tokenizer.decode(expected)]
    assert found.text == loaded.tokenizer.decode(expected)


def test_only_the_end_of_a_long_prompt_is_read_and_an_empty_one_begins_a_text(loaded, caplog):
    prompts = [loaded.tokenizer.encode([TEXT])[0][-CONTEXT:], [loaded.tokenizer.start_id]]
    expected = [loaded.tokenizer.decode(greedy(loaded, ids, 1)) for ids in prompts]
    assert [loaded.complete([text], beam=1, max_tokens=1)[0] for text in (TEXT, "")] == expected
    assert "Line 1 is over the limit of 16 tokens; only its end is read" in caplog.text


def test_a_context_that_does_not_slide_is_never_passed(loaded, caplog):
    strict = dataclasses.replace(loaded, truncate=False)
    ((found,),) = strict.n_best(["So is"], 1, beam=1, max_tokens=25)
    assert len(found.ids) == CONTEXT - 5
    assert "stop early" in caplog.text
    with pytest.raises(InputError, match="line 2 is longer than the model's limit of 16"):
        strict.complete(["a", TEXT])


def test_decoding_stops_at_any_of_the_tokenizers_end_ids(loaded, monkeypatch):
    free = greedy(loaded, loaded.tokenizer.encode(["So is"])[0], 8)
    monkeypatch.setattr(loaded.tokenizer, "end_ids", [0, free[3]])
    ((found,),) = loaded.n_best(["So is"], 1, beam=1, max_tokens=8)
    assert found.ids == free[: free.index(free[3]) + 1]


def test_a_sample_depends_on_its_seed_line_and_number_and_not_on_its_batch(loaded):
    together = loaded.sample(["a", "a"], samples=2, max_tokens=16, seed=3)
    assert len(set(together)) == 4
    assert loaded.sample(["a"], max_tokens=16, seed=3, line_numbers=[2]) == together[2:3]
    assert loaded.sample(["a"], max_tokens=16, seed=4) != together[:1]
    assert loaded.sample(["a"], max_tokens=16, temperature=0) == loaded.complete(["a"], beam=1, max_tokens=16)


@pytest.mark.parametrize(("context", "stride"), [(None, None), (16, 5), (7, 1)])
def test_each_token_is_scored_once_from_its_own_window(loaded, context, stride, monkeypatch):
    monkeypatch.setattr(scoring, "_TOKENS_PER_BATCH", 48)
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 2600)
    scores = loaded.score(TEXT, context=context, stride=stride)
    context = context or CONTEXT
    stride = stride or CONTEXT
    ids = [loaded.tokenizer.start_id, *loaded.tokenizer.encode([TEXT])[0]]
    nats = 0
    for index in range(1, len(ids)):
        start = max(0, math.ceil((index - context) / stride)) * stride
        nats -= next_log_probabilities(loaded, ids[start:index])[ids[index]]
    size = len(TEXT.encode())
    expected = {"loss": nats / size, "perplexity": math.exp(nats / size), "bits_per_byte": nats / size / math.log(2)}
    expected |= {"nats_per_character": nats / len(TEXT), "tokens": size, "context": context, "stride": stride}
    assert scores == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("method", "text", "options", "cause"),
    [
        ("score", "", {}, "empty"),
        ("score", [], {}, "empty"),
        ("score", "a", {"context": 17}, "only 16 positions"),
        ("score", "a", {"context": 0}, "context must be"),
        ("score", "a", {"context": 4, "stride": 5}, "stride must be"),
        ("sample", ["a"], {"temperature": math.nan}, "temperature must be"),
        ("sample", ["a"], {"top_k": 0}, "top_k must be"),
        ("sample", ["a"], {"top_p": 90}, "top_p must be"),
        ("sample", ["a"], {"seed": -1}, "seed must be"),
        ("sample", ["a"], {"samples": 10**9}, "samples must be"),
        ("complete", ["a"], {"max_tokens": 0}, "max_tokens must be"),
        ("sample", ["a"], {"max_tokens": 10**9}, "max_tokens must be from 1 to 1,000,000"),
        ("complete", ["a"], {"length_penalty": 1e9}, "length_penalty must be from 0 to 5"),
    ],
)
def test_a_bad_request_names_its_cause(loaded, method, text, options, cause):
    with pytest.raises(InputError, match=cause):
        getattr(loaded, method)(text, **options)
