"""Measures claims 11 to 14: python -m experiments.bottleneck [--smoke] [--workdir=W] [--data=DIR]"""

import collections
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from attention_jax import models, probes
from attention_jax.nn import Sequences
from attention_jax.sweeps import Run
from experiments.harness import corpora, measures
from experiments.harness.corpora import JOINED
from experiments.harness.lab import Lab, levels, run_experiment
from experiments.harness.table import Row

# The encoder reads one way, since reversing the source would make no difference to one that reads both ways.
ONE_WAY = {"model.bidirectional": False}
CONTEXTS: dict[str, dict[str, Any]] = {
    "fixed vector": ONE_WAY | {"model.architecture": "rnn_none"},
    "reversed source": ONE_WAY | {"model.architecture": "rnn_none", "model.reverse_source": True},
    "attention": ONE_WAY,
}
RATES = (4e-3, 1e-2)
_BANDS = 3
_END_WORDS = 3
_GRADIENT_SENTENCES = 20
# A word is rare if the training text has it at most this often.
_RARE = 30


def by_length(run: Run) -> Row:
    """Measures BLEU in each third of the sentences by length, and the accuracy at both ends of the longest third."""
    pairs = sorted(corpora.unseen_pairs(run.config.data), key=lambda pair: len(pair[0].split()))
    hypotheses = measures.translate(run.translator, pairs)
    bands = [slice(band[0], band[-1] + 1) for band in np.array_split(np.arange(len(pairs)), _BANDS)]
    return _accuracy_at_ends(run, pairs[bands[-1]]) | {
        "bleu": measures.bleu(hypotheses, pairs),
        "lengths": [np.mean([len(source.split()) for source, _ in pairs[band]]) for band in bands],
        "bleu_by_length": [measures.bleu(hypotheses[band], pairs[band]) for band in bands],
    }


def by_sentences_joined(run: Run) -> Row:
    """Measures BLEU on the same test sentences alone and joined, so that only their length differs."""
    single = measures.that_fit_when_joined(run, corpora.unseen_pairs(run.config.data))
    groups = [corpora.joined(single, count) for count in JOINED]
    hypotheses = [measures.translate(run.translator, pairs) for pairs in groups]
    scores = list(map(measures.bleu, hypotheses, groups))
    return (
        _accuracy_at_ends(run, groups[-1])
        | _recall_by_frequency(hypotheses[0], single, Path(run.config.data.path))
        | {
            "bleu": np.mean(scores),
            "lengths": [np.mean([len(source.split()) for source, _ in pairs]) for pairs in groups],
            "bleu_by_length": scores,
        }
    )


def gradient_by_distance(run: Run) -> Row:
    """Measures the gradient of the first output's loss at each source word, from the last one read to the first."""
    pairs = sorted(corpora.unseen_pairs(run.config.data), key=lambda pair: -len(pair[0].split()))
    batch = measures.batch_of(run.translator, pairs[:_GRADIENT_SENTENCES])
    words = int(batch[0].is_real.sum(axis=1).min()) - 1
    trained = run.translator.model
    fresh = models.build(run.config.model, vocab_size=trained.vocab_size, seed=run.config.training.seed)
    row = measures.greedy_bleu(run)
    for name, model in (("initial_gradient", fresh), ("trained_gradient", trained)):
        norms = np.asarray(_position_gradients(model, *batch)[1])
        in_order = np.array(
            [x[real][:-1] for x, real in zip(norms, batch[0].is_real, strict=True) if real.sum() == words + 1]
        )
        row[name] = np.median(in_order, axis=0)[:: 1 if run.config.model.reverse_source else -1]
    return row


def _first_token_loss(model: models.SequenceModel, source: Sequences, inputs: Sequences, target: Sequences) -> Array:
    logits = model(source, jax.tree.map(lambda x: x[:, :1], inputs))[:, 0]
    return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), target.ids[:, :1], axis=1).sum()


_position_gradients = jax.jit(probes.position_gradients(_first_token_loss))


def _accuracy_at_ends(run: Run, pairs: list[corpora.Pair]) -> Row:
    """Measures the accuracy of each target's first and last few tokens, without the end token."""
    rows = [row.compressed()[:-1] for row in measures.token_scores(run.translator, pairs)[1]]
    return {
        "early_accuracy": np.mean([row[:_END_WORDS].mean() for row in rows]),
        "late_accuracy": np.mean([row[-_END_WORDS:].mean() for row in rows]),
    }


def _recall_by_frequency(hypotheses: list[str], pairs: list[corpora.Pair], corpus: Path) -> Row:
    """Measures the share of the references' rare words that the translations have, and that of their other words."""

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    counts = collections.Counter(word for _, target in corpora.read_pairs(corpus, "train") for word in words(target))
    found: dict[bool, list[bool]] = {True: [], False: []}
    for hypothesis, (_, reference) in zip(hypotheses, pairs, strict=True):
        for word in words(reference):
            # The joined corpus holds each sentence once for each length.
            found[counts[word] <= _RARE * len(JOINED)].append(word in words(hypothesis))
    return {
        name: sum(found[rare]) / max(len(found[rare]), 1)
        for name, rare in (("rare_recall", True), ("common_recall", False))
    }


def experiment(lab: Lab) -> None:
    def sized(*widths: int) -> dict:
        return {"state_size": levels("model.width", *widths), "context": CONTEXTS}

    copy = {"data.path": "copy"}
    splits = corpora.with_joined_sentences(lab.multi30k())
    lab.sweep("copy", "generated_rnn", sized(32, 64, 128), by_length, settings=copy, rates=RATES)
    cells = {cell: CONTEXTS["fixed vector"] | {"model.cell": cell} for cell in ("plain", "lstm", "gru")}
    cells |= {f"gru, {context}": CONTEXTS[context] for context in ("reversed source", "attention")}
    lab.sweep("cells", "generated_rnn", {"cell": cells}, gradient_by_distance, settings=copy, rates=RATES)
    lab.sweep("grammar", "generated_rnn", sized(32, 64), by_length, rates=RATES)
    lab.sweep("multi30k", "joined_rnn", sized(64, 128), by_sentences_joined, settings=lab.training_on(splits))


if __name__ == "__main__":
    run_experiment("bottleneck", experiment)
