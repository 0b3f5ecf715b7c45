"""Measures claims 21 to 25: python -m experiments.maps [--smoke] [--workdir=W] [--data=DIR] [--gold=DIR]"""

import functools
from pathlib import Path

from absl import flags

from attention_jax import analysis
from attention_jax.decoding import Translator
from attention_jax.sweeps import Run
from experiments.harness import corpora, measures
from experiments.harness.corpora import GPT2, T5, T5_PREFIX
from experiments.harness.lab import Lab, attention, run_experiment
from experiments.harness.table import Row
from experiments.maps import faithfulness, gold_links, idling, sinks

_GOLD = flags.DEFINE_string(
    "gold", None, "A folder of English-French gold links, as experiments.alignment takes. Without it, T5 is not scored."
)
FLAN_T5 = "google/flan-t5-small"
# The example of Bahdanau et al. (2015).
EXAMPLE = "The agreement on the European Economic Area was signed in August 1992."
NORMALIZERS = {
    "softmax": {},
    "sink logit": attention(normalizer="softmax_with_sink", learn_normalizer=True),
    "sigmoid": attention(normalizer="sigmoid"),
}


def example(translator: Translator) -> list[Row]:
    """Returns the last layer's mean map by word. A source word's tokens are summed, and an output word's averaged."""
    (trace,) = analysis.trace(translator, [EXAMPLE], prefix=T5_PREFIX)
    rows, columns, weights = trace.by_word("cross", layer=-1)
    return [{"source": columns, "output": rows, "weights": weights.round(3)}]


def idling_toy(seeds: range, steps: int) -> list[Row]:
    return [
        {"normalizer": name, "seed": seed} | idling.idle_weights(name, seed, steps)
        for name in NORMALIZERS
        for seed in seeds
    ]


def alignment(run: Run) -> Row:
    return gold_links.alignment(run.translator, gold_links.generated_gold(run.config.data))


def experiment(lab: Lab) -> None:
    multi30k = lab.multi30k()
    pairs = multi30k["test"]
    gold = gold_links.read_gold(Path(_GOLD.value)) if _GOLD.value else None
    t5 = functools.cache(lambda: lab.pretrained(T5))
    explain = functools.partial(faithfulness.of_last_layer, search_steps=1 if lab.smoke else 200)

    def pretrained_sinks(pairs: list[corpora.Pair]) -> list[Row]:
        models = {T5: t5(), FLAN_T5: lab.pretrained(FLAN_T5)}
        return [{"model": name} | sinks.in_translation(model, pairs, T5_PREFIX) for name, model in models.items()]

    lab.once("idling", idling_toy, lab.seeds, 1 if lab.smoke else 3000)
    lab.once("example", lambda: example(t5()))
    if gold:
        lab.once("t5_alignment", lambda gold: [gold_links.alignment(t5(), gold, T5_PREFIX)], gold)
    lab.once("pretrained_sinks", pretrained_sinks, pairs)
    lab.once("first_token", lambda pairs: sinks.on_first_token(lab.pretrained(GPT2), pairs), pairs)
    lab.once("t5_faithfulness", lambda pairs: [explain(t5(), pairs, T5_PREFIX)], pairs)
    lab.sweep("alignment", "grammar_transformer", {}, alignment)
    sweep = functools.partial(lab.sweep, recipe="multi30k_transformer", settings=lab.training_on(multi30k))
    sweep(
        "sinks",
        factors={"normalizer": NORMALIZERS},
        measure=lambda run: measures.greedy_bleu(run) | sinks.in_translation(run.translator, pairs),
    )
    sweep("faithfulness", factors={}, measure=lambda run: explain(run.translator, pairs))


if __name__ == "__main__":
    run_experiment("maps", experiment)
