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

_COMPARED, _ATTACKED, _SCORED = 8, 2, 100


def of_last_layer(translator: Translator, pairs: Sequence[Pair], prefix: str = "", *, search_steps: int) -> Row:
    """Importance on eight sentences, adversarial weights on two, and uniform weights on a hundred."""
    pairs = [(prefix + source, target) for source, target in pairs]
    model, traces = (
        translator.model,
        analysis.trace(translator, *zip(*_commonest_shape(translator, pairs), strict=True)),
    )
    site = traces[0].sites["cross"][-1]
    found = [analysis.importance(model, trace) for trace in traces]
    others = [analysis.adversarial_weights(model, trace, site, steps=search_steps) for trace in traces[:_ATTACKED]]
    flattened = dataclasses.replace(translator, model=analysis.intervene(model, {site: None}, "uniform"))
    accuracies = [measures.token_scores(each, pairs[:_SCORED])[1].mean() for each in (translator, flattened)]

    def pooled(results: list[dict[str, np.ndarray]], name: str) -> float:
        return float(np.nanmean([result[name] for result in results]))

    return {
        "sentences": len(traces),
        "gradient_correlation": pooled(found, "gradient_correlation"),
        "leave_one_out_correlation": pooled(found, "leave_one_out_correlation"),
        "same_top_token": np.mean([x["attention"].argmax(axis=1) == x["leave_one_out"].argmax(axis=1) for x in found]),
        "divergence": pooled(others, "divergence"),
        "total_variation": pooled(others, "total_variation"),
        "accuracy": accuracies[0],
        "uniform_accuracy": accuracies[1],
    }


def _commonest_shape(translator: Translator, pairs: Sequence[Pair]) -> list[Pair]:
    """Sentences of the same lengths share their compiled programs."""
    by_shape = collections.defaultdict(list)
    for pair in pairs:
        by_shape[tuple(map(len, translator.tokenizer.encode(pair)))].append(pair)
    return max(by_shape.values(), key=len)[:_COMPARED]
