"""Traces the held-out example that the scaling study's report shows. Both arms get the same one."""

from typing import Any

from attention_jax import analysis
from attention_jax._core.io.text import tidy
from attention_jax._lab.data.corpus import Corpus, Identified
from attention_jax._lab.data.encoded import without_long_pairs
from attention_jax._lab.data.texts import Texts
from attention_jax.decoding import LanguageModel, LoadedModel, Translator

_SENTENCE_WORDS = 10
_PROMPT_TOKENS = 24
_PROMPT_CHARACTERS = 200


def traced_example(trained: LoadedModel, corpus: Identified) -> dict[str, Any] | None:
    if isinstance(corpus, Texts):
        assert isinstance(trained, LanguageModel)
        return _passage(trained, corpus)
    assert isinstance(corpus, Corpus) and isinstance(trained, Translator)
    return _sentence(trained, corpus)


def _sentence(translator: Translator, corpus: Corpus) -> dict[str, Any]:
    """Traces the first held-out sentence of a readable length. Models read its reference, so their maps share axes."""
    held_out = without_long_pairs(corpus.validation, translator.tokenizer, translator.max_length)
    pairs = zip(held_out.sources, held_out.targets, strict=True)
    source, reference = min(pairs, key=lambda pair: abs(len(pair[0].split()) - _SENTENCE_WORDS))
    (trace,) = analysis.trace(translator, [source], [reference])
    return {
        "source": source,
        "reference": reference,
        "translation": translator.translate([source], beam=1)[0],
        "source_tokens": trace.source,
        "target_tokens": trace.outputs,
        "cross_attention": trace.maps["cross"].mean(axis=1),
    }


def _passage(model: LanguageModel, texts: Texts) -> dict[str, Any] | None:
    """Traces the start of the held-out text, and continues it. Returns None if the context has no room for that."""
    most_tokens = min(_PROMPT_TOKENS, model.max_length // 2)
    text = texts.validation[0].lstrip()
    # Half of a short text is left for the model to write.
    prompt = text[: min(_PROMPT_CHARACTERS, (len(text) + 1) // 2)]
    while prompt and len(model.tokenizer.encode([prompt])[0]) > most_tokens:
        prompt = prompt[:-1]
    # A space belongs to the word after it, so a prompt that ended in one would be unlike any training text.
    prompt = prompt.rpartition(" ")[0].rstrip() or prompt
    if not prompt:
        return None
    (trace,) = analysis.trace(model, [prompt])
    return {
        "prompt": prompt,
        "continuation": tidy(model.complete([prompt], beam=1)[0]),
        "tokens": trace.inputs,
        "self_attention": trace.maps["decoder"].mean(axis=1),
    }
