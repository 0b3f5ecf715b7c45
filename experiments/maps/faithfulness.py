"""Whether the last layer's cross-attention explains the predictions."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from attention_jax import analysis
from attention_jax.decoding import Translator
from experiments.harness import measures
from experiments.harness.corpora import Pair
from experiments.harness.table import Row

_IMPORTANCE_SENTENCES = 8
_ADVERSARIAL_SENTENCES = 2
_ACCURACY_SENTENCES = 100


def of_last_layer(translator: Translator, pairs: Sequence[Pair], prefix: str = "", *, search_steps: int) -> Row:
    """Compares the weights with token importance, searches for adversarial weights, and tries uniform ones."""
    pairs = [(prefix + source, target) for source, target in pairs]
    model = translator.model
    sources, targets = zip(*_commonest_shape(translator, pairs), strict=True)
    traces = analysis.trace(translator, sources, targets)
    site = traces[0].sites["cross"][-1]
    importances = [analysis.importance(model, trace) for trace in traces]
    adversarial = [
        analysis.adversarial_weights(model, trace, site, steps=search_steps)
        for trace in traces[:_ADVERSARIAL_SENTENCES]
    ]
    uniform = dataclasses.replace(translator, model=analysis.intervene(model, {site: None}, "uniform"))
    accuracies = [measures.token_scores(each, pairs[:_ACCURACY_SENTENCES])[1].mean() for each in (translator, uniform)]

    def pooled(results: list[dict[str, np.ndarray]], name: str) -> float:
        return float(np.nanmean([result[name] for result in results]))

    return {
        "sentences": len(traces),
        "gradient_correlation": pooled(importances, "gradient_correlation"),
        "leave_one_out_correlation": pooled(importances, "leave_one_out_correlation"),
        "same_top_token": np.mean(
            [x["attention"].argmax(axis=1) == x["leave_one_out"].argmax(axis=1) for x in importances]
        ),
        "divergence": pooled(adversarial, "divergence"),
        "total_variation": pooled(adversarial, "total_variation"),
        "accuracy": accuracies[0],
        "uniform_accuracy": accuracies[1],
    }


def _commonest_shape(translator: Translator, pairs: Sequence[Pair]) -> list[Pair]:
    """Returns a few pairs that all have the same lengths, so that they share their compiled programs."""
    by_shape = collections.defaultdict(list)
    for pair in pairs:
        by_shape[tuple(map(len, translator.tokenizer.encode(pair)))].append(pair)
    return max(by_shape.values(), key=len)[:_IMPORTANCE_SENTENCES]
