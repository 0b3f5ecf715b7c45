"""Measures claims 15 to 20: python -m experiments.ablations [--smoke] [--workdir=W]

It starts with half a minute of timing, so let nothing else run then.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import positions, scorers
from attention_jax.sweeps import Run
from experiments.ablations import costs, properties
from experiments.harness import corpora, measures
from experiments.harness.lab import Factors, Lab, attention, levels, run_experiment
from experiments.harness.table import Row


def query_only(query: Array, key: Array) -> Array:
    """Luong's location score, W q, with a sinusoid for each position as the rows of W. It ignores the keys' content."""
    places = positions.sinusoidal(jnp.arange(key.shape[-3]), key.shape[-1])
    return scorers.dot(query, jnp.broadcast_to(places[:, None], key.shape))


def key_only(query: Array, key: Array) -> Array:
    """A scorer that ignores the queries' content, so each key has one score for the whole output."""
    return scorers.dot(jnp.ones_like(query), key)


# Ablations start from the better of the two dot products, by validation loss on the grammar.
DOT = attention(scorer="scaled_dot")
WINDOW = DOT | attention(local="monotonic", local_half_width=2)
SCORERS = {name: attention(scorer=name) for name in ("additive", "general", "scaled_dot", "cosine", "dot")}
ABLATIONS = {
    "fixed vector": {"model.architecture": "rnn_none"},
    "uniform": DOT | attention(normalizer="uniform"),
    "window": WINDOW,
    "unnormalized": DOT | attention(normalizer="none"),
    "hard": DOT | attention(normalizer="hardmax"),
    "straight-through": DOT | attention(normalizer="straight_through"),
    "key only": attention(scorer=key_only),
    "query only": attention(scorer=query_only),
}
RATES = (4e-3, 1e-2)


def order_blindness(run: Run) -> Row:
    """Measures BLEU, and the largest change in a logit when each source's tokens are shuffled."""
    source, inputs, target = measures.batch_of(run.translator, corpora.unseen_pairs(run.config.data)[:50])
    draws = np.where(source.is_real, np.random.default_rng(0).random(source.ids.shape), 2)
    shuffled = source._replace(ids=np.take_along_axis(source.ids, np.argsort(draws), axis=1))
    before, after = (_logits(run.translator.model, each, inputs)[target.is_real] for each in (source, shuffled))
    return measures.greedy_bleu(run) | {"logit_change": abs(before - after).max()}


_logits = jax.jit(lambda model, *batch: model(*batch))


def experiment(lab: Lab) -> None:
    lab.once("scorer_cost", costs.of_scorers, 8 if lab.smoke else 256)
    lab.once("length_cost", costs.against_length, (8,) if lab.smoke else (256, 512, 1024, 2048, 4096))
    lab.once("sizes", properties.unequal_sizes)
    lab.once("context", properties.context_sizes)
    lab.once("gradients", properties.scorer_gradients)
    lab.sweep("grammar", "generated_rnn", {"attention": SCORERS | ABLATIONS}, measures.greedy_bleu, rates=RATES)
    order: Factors = {
        "task": levels("data.path", "copy", "reverse"),
        "attention": {"scaled_dot": DOT, "window": WINDOW},
    }
    lab.sweep("word_order", "generated_rnn", order, measures.greedy_bleu, rates=RATES)
    encodings = {"positions": levels("model.positions", "none", "sinusoidal")}
    lab.sweep("positions", "grammar_transformer", encodings, order_blindness, rates=(3e-3, 1e-2))


if __name__ == "__main__":
    run_experiment("ablations", experiment)
