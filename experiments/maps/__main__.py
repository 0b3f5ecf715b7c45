"""python -m experiments.maps [--smoke] [--workdir=W] [--data=DIR] [--gold=DIR]"""

import functools
from pathlib import Path

from absl import flags

from attention_jax import analysis
from attention_jax.decoding import Translator
from experiments.harness import corpora, measures
from experiments.harness.corpora import T5, T5_PREFIX
from experiments.harness.lab import Lab, Row, Run, attention, conduct
from experiments.maps import faithfulness, gold_links, sinks

_GOLD = flags.DEFINE_string(
    "gold", None, "A folder of English-French gold links, as experiments.alignment takes. Without it, T5 is not scored."
)
FLAN_T5, GPT2 = "google/flan-t5-small", "openai-community/gpt2"
# The example of Bahdanau et al. (2015).
EXAMPLE = "The agreement on the European Economic Area was signed in August 1992."
NORMALIZERS = {
    "softmax": {},
    "sink logit": attention(normalizer="softmax_with_sink", learn_normalizer=True),
    "sigmoid": attention(normalizer="sigmoid"),
}


def example(translator: Translator) -> list[Row]:
    """The last layer's mean by word: a source word's tokens are summed, and an output word's averaged."""
    (trace,) = analysis.trace(translator, [EXAMPLE], prefix=T5_PREFIX)
    rows, columns, weights = trace.by_word("cross", layer=-1)
    return [{"source": columns, "output": rows, "weights": weights.round(3)}]


def experiment(lab: Lab) -> None:
    multi30k = lab.multi30k()
    pairs, t5 = corpora.read_pairs(multi30k, "test"), functools.cache(lambda: lab.pretrained(T5))
    explain = functools.partial(faithfulness.of_last_layer, pairs=pairs, search_steps=1 if lab.smoke else 200)

    def pretrained_sinks() -> list[Row]:
        return [
            {"model": name} | sinks.in_translation(lab.pretrained(name), pairs, T5_PREFIX) for name in (T5, FLAN_T5)
        ]

    def alignment(run: Run) -> Row:
        return gold_links.alignment(run.translator, gold_links.generated_gold(run.config.data))

    lab.once("example", lambda: example(t5()))
    if _GOLD.value:
        lab.once(
            "t5_alignment", lambda: [gold_links.alignment(t5(), gold_links.read_gold(Path(_GOLD.value)), T5_PREFIX)]
        )
    lab.once("pretrained_sinks", pretrained_sinks)
    lab.once("first_token", lambda: sinks.on_first_token(lab.pretrained(GPT2), pairs))
    lab.once("t5_faithfulness", lambda: [explain(t5(), prefix=T5_PREFIX)])
    lab.sweep("alignment", "grammar_transformer", {}, alignment)
    sweep = functools.partial(lab.sweep, recipe="multi30k_transformer", settings=corpora.english_to_french(multi30k))
    sweep(
        "sinks",
        factors={"normalizer": NORMALIZERS},
        measure=lambda run: measures.greedy_bleu(run) | sinks.in_translation(run.translator, pairs),
    )
    sweep("faithfulness", factors={}, measure=lambda run: explain(run.translator))


if __name__ == "__main__":
    conduct("maps", experiment)
