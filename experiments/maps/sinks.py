"""How much weight goes to sinks, which are tokens that carry no content."""

from collections.abc import Sequence

import numpy as np

from attention_jax import analysis
from attention_jax.decoding import LanguageModel, Translator
from experiments.harness.corpora import Pair
from experiments.harness.table import Row
from experiments.maps.words import word_class, word_of_each

_SENTENCES = 200
_PASSAGES = 8
_PASSAGE_TOKENS = 128


def in_translation(translator: Translator, pairs: Sequence[Pair], prefix: str = "") -> Row:
    """Measures medians over the references' tokens, in the last layer's cross-attention as the mean of heads.

    "sink" is the weight on the prefix, a final full stop and the end token together. A row need not sum to one, so
    "share" gives it as a part of the row's "total".
    """
    sources, targets = zip(*pairs[:_SENTENCES], strict=True)
    prefix_tokens = len(translator.encode(prefix)) - 1
    parts = []
    classes: list[str | None] = []
    for trace in analysis.trace(translator, sources, targets, prefix=prefix):
        weights = trace.weights("cross", layer=-1)
        stop = weights[:, -2] * (trace.source[-2].strip() == ".")
        parts.append([weights[:, :prefix_tokens].sum(axis=1), stop, weights[:, -1], weights.sum(axis=1)])
        classes += map(word_class, word_of_each(trace.outputs))
    on_prefix, on_stop, on_end, total = np.concatenate(parts, axis=1)
    sink = on_prefix + on_stop + on_end
    kinds = np.array(classes)
    masses = {"prefix": on_prefix, "stop": on_stop, "end": on_end, "sink": sink, "total": total, "share": sink / total}
    words = kinds.astype(bool)
    return (
        {name: np.median(mass[words]) for name, mass in masses.items()}
        | {f"sink_{kind}": np.median(sink[kinds == kind]) for kind in ("function", "content")}
        | {"most_on_end": on_end[words].max()}
    )


def on_first_token(translator: LanguageModel, pairs: Sequence[Pair]) -> list[Row]:
    """Measures the mean weight of the later tokens on the first of 128, by layer, over passages of running text."""
    tokenizer = translator.tokenizer
    sources = [source for source, _ in pairs]
    texts = [" ".join(sources[start::_PASSAGES][:_PASSAGE_TOKENS]) for start in range(min(_PASSAGES, len(pairs)))]
    passages = [tokenizer.decode(ids[:_PASSAGE_TOKENS]) for ids in tokenizer.encode(texts)]
    traces = analysis.trace(translator, passages, beam=1)
    masses = np.mean([analysis.sink_mass(trace.maps["decoder"], [0], first_query=1) for trace in traces], axis=(0, 2))
    return [{"layer": layer, "mass": mass} for layer, mass in enumerate(masses)]
