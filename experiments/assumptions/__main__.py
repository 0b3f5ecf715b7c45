"""Measures claims 26 to 30: python -m experiments.assumptions [--smoke] [--workdir=W] [--data=DIR] [--only=PART]"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import analysis, data, normalizers, probes
from attention_jax.sweeps import Run
from experiments.assumptions import lookup
from experiments.harness import corpora, measures
from experiments.harness.lab import Lab, attention, levels, run_experiment
from experiments.harness.table import Row
from experiments.maps import gold_links

CONTEXTS = {"fixed vector": {"model.architecture": "rnn_none"}, "attention": {}}
# The fewest source words of each band.
BANDS = (0, 10, 15, 20, 30, 40)
RNN_RATES = (4e-3, 1e-2)
UP_TO_12 = {"data.task_max_length": 12}
EXAMPLE = "q w e r t y u i o p"


def difference_of_softmaxes(logits: Array, mask: Array | None = None) -> Array:
    """Each head's softmax, minus half of the next head's."""
    weights = normalizers.softmax(logits, mask)
    return weights - jnp.roll(weights, 1, axis=-3) / 2


def bleu_by_length(run: Run) -> Row:
    """Measures BLEU in bands of source length, over the test sentences alone and joined."""
    single = measures.that_fit_when_joined(run, corpora.unseen_pairs(run.config.data))
    pairs = [pair for count in corpora.JOINED for pair in corpora.joined(single, count)]
    hypotheses = measures.translate(run.translator, pairs)
    lengths = np.array([len(source.split()) for source, _ in pairs])
    band_of = np.digitize(lengths, BANDS)
    bands = [np.flatnonzero(band_of == band) for band in np.unique(band_of)]
    return {
        "lengths": [lengths[band].mean() for band in bands],
        "sentences": [len(band) for band in bands],
        "bleu": [measures.bleu([hypotheses[i] for i in band], [pairs[i] for i in band]) for band in bands],
    }


def accuracy_by_length(run: Run) -> Row:
    """Measures the share of tokens that are copied rightly, at the longest trained length and beyond."""
    lengths = (12, 18, 24, 48)
    accuracy = []
    for length in lengths:
        task = dataclasses.replace(run.config.data, task_pairs=500, task_min_length=length, task_max_length=length)
        pairs = [(pair.source, pair.target) for pair in data.generate_task(task)[1]]
        accuracy.append(measures.token_scores(run.translator, pairs)[1].mean())
    return {"lengths": lengths, "accuracy": accuracy}


def loss_and_signs(run: Run) -> Row:
    """Also measures the negative weights' share of all the weight in cross-attention."""
    source, inputs, target = measures.batch_of(run.translator, corpora.unseen_pairs(run.config.data)[:50])
    _, maps = _maps(run.translator.model, source, inputs)
    weights = np.asarray(maps["decoder.blocks.0.cross_attention"]).swapaxes(1, 2)[target.is_real]
    return measures.loss(run) | {"negative_share": -weights[weights < 0].sum() / abs(weights).sum()}


def alignment(run: Run) -> Row:
    (trace,) = analysis.trace(run.translator, [EXAMPLE], beam=1)
    rows, columns, weights = trace.by_word("cross")
    errors = gold_links.alignment(run.translator, gold_links.generated_gold(run.config.data))
    example = {"output": rows, "source": columns, "weights": weights.round(2)}
    return {name: errors[name] for name in ("chosen", "last_layer_mean", "diagonal")} | example


_maps = jax.jit(probes.attention_maps(lambda model, *batch: model.features(*batch)))


def experiment(lab: Lab) -> None:
    multi30k = lab.multi30k()
    lab.once("lookup", lookup.beyond_the_trained_length, lab.seeds, 1 if lab.smoke else 1000, (16, 64, 256, 1024))
    lab.once("reinforce", lookup.hard_against_soft, lab.seeds, 1 if lab.smoke else 2000)
    signs = {"weights": {"softmax": {}, "signed": attention(normalizer=difference_of_softmaxes)}}
    two_heads = {"model.num_heads": 2, "model.head_dim": 32}
    lab.sweep("signs_grammar", "grammar_transformer", signs, loss_and_signs, settings=two_heads, rates=(3e-3, 1e-2))
    settings = two_heads | lab.training_on(multi30k)
    lab.sweep("signs_multi30k", "multi30k_tiny", signs, loss_and_signs, settings=settings, rates=(3e-3, 1e-2))
    unnormalized = {"normalizer": levels("model.attention.normalizer", "softmax", "none")}
    settings = UP_TO_12 | {"data.path": "copy"}
    lab.sweep("copying", "generated_rnn", unnormalized, accuracy_by_length, settings=settings, rates=RNN_RATES)
    tasks = {"task": levels("data.path", "copy", "reverse")}
    lab.sweep("alignment", "generated_rnn", tasks, alignment, settings=UP_TO_12, rates=RNN_RATES)
    settings = {"model.width": 128} | lab.training_on(corpora.with_joined_sentences(multi30k))
    lab.sweep("lengths", "joined_rnn", {"context": CONTEXTS}, bleu_by_length, settings=settings, rates=RNN_RATES)


if __name__ == "__main__":
    run_experiment("assumptions", experiment)
