"""Measures claims 1 to 10: python -m experiments.scaling [--smoke] [--workdir=W] [--data=DIR]"""

import jax
import numpy as np

from attention_jax import probes, studies
from attention_jax.decoding import Translator
from attention_jax.sweeps import Run
from experiments.harness import corpora, measures
from experiments.harness.lab import Factors, Lab, attention, levels, run_experiment
from experiments.harness.table import Row
from experiments.scaling import retrieval

SCALES = {"scaled": attention(scorer="scaled_dot"), "unscaled": attention(scorer="dot")}
GRID: Factors = {
    "depth": {depth: {"model.encoder_layers": depth, "model.decoder_layers": depth} for depth in (1, 2)},
    "head_size": levels("model.head_dim", 4, 16, 64, 256),
    "scale": SCALES,
}
RATES = {"adam": (3e-3, 1e-2), "sgd": (0.3, 1.0)}
HEADS = {"4 × 32": {"model.num_heads": 4}, "1 × 128": {"model.num_heads": 1}}


def at_initialization(seeds: range) -> list[Row]:
    found = {seed: studies.saturation_study(seed=seed) for seed in seeds}
    return [
        {"seed": seed} | {key: x[key] for key in ("claims", "head_dims", "arms", "worked")} for seed, x in found.items()
    ]


def loss_and_growth(run: Run) -> Row:
    first = {f"first_{name}": measures.probed(run, name)[0] for name in ("saturated", "starved")}
    curves = {f"{x}_curve": measures.probed(run, x) for x in ("logit_std", "entropy", "query_norm", "key_norm")}
    steps = [line["step"] for line in run.metrics if "attention" in line]
    return measures.loss(run) | first | curves | {"steps": steps}


def translation_quality(run: Run) -> Row:
    """Measures BLEU, and whether the output looks normal: its length, and the share of distinct translations."""
    pairs = corpora.unseen_pairs(run.config.data)
    hypotheses = measures.translate(run.translator, pairs)
    return {
        "bleu": measures.bleu(hypotheses, pairs),
        "length_ratio": sum(len(x.split()) for x in hypotheses) / sum(len(x.split()) for _, x in pairs),
        "distinct": len(set(hypotheses)) / len(hypotheses),
        "last_starved": measures.probed(run, "starved")[-1],
    }


def retrieval_toy(seeds: range, steps: int) -> list[Row]:
    accuracy = jax.jit(retrieval.accuracy, static_argnums=2)
    return [
        {"scale": name, "seed": seed, "accuracy": accuracy(scale, seed, steps)}
        for name, scale in zip(SCALES, (retrieval.SIZE**-0.5, 1.0), strict=True)
        for seed in seeds
    ]


def trained_scores(translator: Translator, pairs: list[corpora.Pair]) -> list[Row]:
    """Measures each layer's spread of logits, position bias included, and the norm of W_K divided by that of W_Q."""
    source, inputs, _ = measures.batch_of(translator, [(corpora.T5_PREFIX + source, x) for source, x in pairs[:32]])
    _, sites = jax.jit(probes.observe(lambda model, *batch: model.features(*batch)))(translator.model, source, inputs)
    norms = probes.projection_norms(translator.model)
    return [
        {
            "site": site,
            "head_size": translator.model.config.head_size,
            "logit_std": np.mean(sites[site]["logit_std"]),
            "key_over_query": np.linalg.norm(norms[site]["key"]) / np.linalg.norm(norms[site]["query"]),
        }
        for site in sites
    ]


def experiment(lab: Lab) -> None:
    multi30k = lab.multi30k()
    lab.once("initialization", at_initialization, lab.seeds)
    lab.once("retrieval", retrieval_toy, lab.seeds, 1 if lab.smoke else 900)
    lab.once("t5", lambda pairs: trained_scores(lab.pretrained(corpora.T5), pairs), multi30k["test"])
    for optimizer, rates in RATES.items():
        settings = {"training.optimizer": optimizer}
        lab.sweep(optimizer, "grammar_transformer", GRID, loss_and_growth, settings=settings, rates=rates)
    longer = {"training.steps": 3000, "training.probe_every": 3000, "training.checkpoint_every": 3000}
    lab.sweep("longer", "grammar_transformer", {"scale": SCALES}, measures.loss, settings=longer, rates=RATES["adam"])
    lab.sweep(
        "translation",
        "multi30k_transformer",
        {"heads": HEADS, "scale": SCALES},
        translation_quality,
        settings=lab.training_on(multi30k),
        rates=(1.5e-3, 4e-3),
    )


if __name__ == "__main__":
    run_experiment("scaling", experiment)
