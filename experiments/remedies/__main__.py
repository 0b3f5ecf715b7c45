"""Trains with each remedy at four learning rates: python -m experiments.remedies [--smoke] [--workdir=W]"""

import numpy as np

from attention_jax.sweeps import Run
from experiments.harness import measures
from experiments.harness.lab import Lab, attention, run_experiment
from experiments.harness.table import Row

# The range of Wortsman et al. (2023).
RATES = (3e-4, 3e-3, 3e-2, 3e-1)
SCALES = {
    "No scale": attention(scorer="dot"),
    "1/√d": attention(scorer="scaled_dot"),
    "Scale in the initializer": attention(scorer="dot", scale_in_init=True),
    "μP, 1/d": attention(scorer="mup_dot"),
}
ADDITIONS = {
    "QK-norm": attention(qk_norm=True),
    "Soft-cap": attention(soft_cap=50),
    "σReparam": attention(sigma_reparam=True),
    "QK-clip": attention(qk_clip=100),
    "Scalable softmax": attention(normalizer="scalable_softmax", learn_normalizer=True),
    "Sink logit": attention(normalizer="softmax_with_sink", learn_normalizer=True),
    "Sigmoid": attention(normalizer="sigmoid"),
    "1.5-entmax": attention(normalizer="entmax15"),
    "Output gate": attention(output_gate=True),
}
# In place of the scale, two of them get a second setting. Both norms at a gain of d^(-1/4) start as 1/√d does, and the
# unscaled logits pass a τ of 10 at once, but 100 only later.
STAND_INS = ADDITIONS | {
    "QK-norm, gain d^(-1/4)": attention(qk_norm=True, qk_norm_gain=64**-0.25),
    "QK-clip, τ = 10": attention(qk_clip=10),
}


def stability(run: Run) -> Row:
    return measures.loss(run) | {
        "largest_logit": measures.probed(run, "max_logit", np.max)[-1],
        "last_entropy": measures.probed(run, "entropy")[-1],
    }


def experiment(lab: Lab) -> None:
    """The additions go on top of 1/√d, as they are published. The second sweep tries them in its place."""
    recipe = "grammar_transformer"
    lab.sweep("rates", recipe, {"remedy": SCALES | ADDITIONS}, stability, rates=RATES, choose_rate=False)
    # The usual scale is the one arm that changes the scorer back.
    arms = {name: SCALES[name] for name in ("No scale", "1/√d")} | STAND_INS
    lab.sweep("unscaled", recipe, {"remedy": arms}, stability, settings=SCALES["No scale"], rates=(3e-3, 1e-2))


if __name__ == "__main__":
    run_experiment("remedies", experiment)
