"""Results about the heads of pretrained models."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from attention_jax import probes
from attention_jax.decoding import LanguageModel, Translator
from attention_jax.nn import Sequences
from experiments.harness import measures
from experiments.harness.corpora import T5_PREFIX, Pair
from experiments.harness.table import Row

# Each figure is measured on this many separate texts, which gives its spread.
_TEXTS = 3
_PASSAGES = 8
_PASSAGE_TOKENS = 64
_SINK_ABOVE = 0.3
_LINES = 30
_SENTENCES = 50
_maps = jax.jit(probes.attention_maps(lambda model, inputs: model.features(None, inputs)))


def sink_shares(model: LanguageModel, pairs: Sequence[Pair]) -> list[Row]:
    """Measures the share of heads whose mean weight on the first of 64 tokens is over 0.3."""
    count = _TEXTS * _PASSAGES
    texts = [" ".join(source for source, _ in np.roll(pairs, -start, 0)[::count]) for start in range(count)]
    passages = [ids[:_PASSAGE_TOKENS] for ids in model.tokenizer.encode(texts)]
    rows = []
    for text in range(_TEXTS):
        _, maps = _maps(model.model, Sequences.pad(passages[text::_TEXTS]))
        on_first = np.array([weights[..., 0].mean(axis=-1) for weights in maps.values()])
        rows.append({"text": text, "share": np.mean(on_first > _SINK_ABOVE)})
    return rows


def known_heads(model: LanguageModel, pairs: Sequence[Pair]) -> list[Row]:
    """Returns every head's two scores, [layers, heads], from what `attention-jax probe` runs."""
    rows = []
    for text in range(_TEXTS):
        lines = [source for source, _ in pairs[text::_TEXTS][:_LINES]]
        sites = probes.probe_text(model, lines, gradients=False)["sites"]
        rows.append({"text": text} | {x: [site[x] for site in sites.values()] for x in ("induction", "previous_token")})
    return rows


def removals(translator: Translator, pairs: Sequence[Pair]) -> list[Row]:
    """Removes each head of the encoder in turn, and measures the change in the loss as a share of the loss."""
    pairs = [(T5_PREFIX + source, target) for source, target in pairs[:_SENTENCES]]
    whole = measures.token_scores(translator, pairs)[0].sum(axis=1)
    rows = []
    for layer in range(translator.model.config.encoder_layers):
        for head in range(translator.model.config.num_heads):
            reduced = dataclasses.replace(translator, model=_without_head(translator.model, layer, head))
            changes = (measures.token_scores(reduced, pairs)[0].sum(axis=1) - whole) / whole.mean()
            error = changes.std(ddof=1) / np.sqrt(len(pairs))
            rows.append({"layer": layer, "head": head, "change": changes.mean(), "standard_error": error})
    return rows


def _without_head(model: Any, layer: int, head: int) -> Any:
    """Zeroes the head's rows of W_O. Unlike `analysis.intervene`, that needs no new compilation for each head."""
    model = nnx.clone(model)
    attention = model.encoder.blocks[layer].self_attention
    rows = slice(head * attention.head_dim, (head + 1) * attention.head_dim)
    attention.out.kernel[...] = attention.out.kernel[...].at[rows].set(0)
    return model
