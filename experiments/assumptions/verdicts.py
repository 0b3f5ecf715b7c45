"""The verdicts on claims 26 to 30."""

import numpy as np

from experiments.harness.evidence import Claim, above, below, control
from experiments.harness.plots import dots, heatmap, lines
from experiments.harness.table import Results, Table, spread

TITLE = "Lengths, signs and choices"
COMMAND = "python -m experiments.assumptions"
SUMMARY = """
Negative weights do little harm on real text, and REINFORCE trains hard attention. An unnormalized model fails at new
lengths, but so does a GRU with softmax.
"""
METHOD = """
The recurrent models are two-way GRUs with Bahdanau's attention. The toy is one bare layer of size 32, in which each of
16 tokens must find itself among the keys and name its class. The predictions were fixed before any of these runs.
"""


def findings(results: Results) -> list[Claim]:
    return [
        _length_curve(results["lengths"]),
        _unnormalized({"Copying GRU": results["copying"], "Toy": results["lookup"]}),
        _signs({"Grammar": results["signs_grammar"], "Multi30k": results["signs_multi30k"]}),
        _reinforce(results["reinforce"]),
        _alignment(results["alignment"]),
    ]


def _length_curve(runs: Table) -> Claim:
    fixed, attention = (x["bleu"] / x["bleu"][:, :1] for x in runs.groups("context").values())
    checks = {
        "It is level at first.": [
            above("From 10 to 14 words it keeps over 90% of its BLEU below 10", fixed[:, 1], 0.9, ".0%")
        ],
        "It then falls steeply.": [
            below("From 40 words up it keeps under half", fixed[:, -1], 0.5, ".0%"),
            control(above("With attention it keeps over half", attention[:, -1], 0.5, ".0%")),
        ],
    }
    table = [["BLEU, by mean source words", *(f"{x:.0f}" for x in runs["lengths"][0])]]
    table += [[name, *map(spread, x["bleu"].T)] for name, x in runs.groups("context").items()]
    table.append(["Texts", *(f"{x:.0f}" for x in runs["sentences"][0])])
    text = (
        "`configs/joined_rnn.toml`, with a state of 128, trains on Multi30k sentences joined in ones, twos and threes, "
        "and is tested on the test sentences joined in each way. The shortest sentences are also the plainest."
    )
    panels = [
        lines(
            runs.unfold("lengths", "bleu"),
            "lengths",
            "bleu",
            "context",
            title="BLEU",
            xlabel="Source words",
            yscale="log",
        )
    ]
    claim = "Without attention, BLEU is level up to some sentence length, and then falls steeply."
    return Claim(26, claim, panels, checks, text, table)


def _unnormalized(models: dict[str, Table]) -> Claim:
    fails = []
    is_the_cause = []
    for name, runs in models.items():
        softmax, none = (x["accuracy"] for x in runs.groups("normalizer").values())
        shortest, *_, longest = runs["lengths"][0]
        learned = control(above(f"{name}: its accuracy at {shortest:.0f} is over 80%", none[:, 0], 0.8, ".0%"))
        fails += [learned, below(f"{name}: at {longest:,.0f} it is under 50%", none[:, -1], 0.5, ".0%")]
        is_the_cause.append(
            above(f"{name}: with softmax it is higher at {longest:,.0f}", softmax[:, -1], none[:, -1], ".0%")
        )
    checks = {"It fails there.": fails, "A normalized model does better.": is_the_cause}
    text = (
        "`configs/generated_rnn.toml` learns to copy up to 12 letters, and each token is predicted from the true ones "
        "before it. The toy trains among 16 keys, at a rate of 0.004."
    )
    panels = [
        lines(
            runs.unfold("lengths", "accuracy"),
            "lengths",
            "accuracy",
            "normalizer",
            title=name,
            xscale="log",
            xlabel="Length",
            ylabel="Accuracy",
        )
        for name, runs in models.items()
    ]
    return Claim(27, "An unnormalized model fails at lengths that it was not trained on.", panels, checks, text)


def _signs(texts: dict[str, Table]) -> Claim:
    checks = []
    for name, runs in texts.items():
        softmax, signed = runs.groups("weights").values()
        checks.append(
            control(above(f"{name}: over 5% of the weight is negative", signed["negative_share"], 0.05, ".0%"))
        )
        margin = 0.25 * softmax["loss"].mean()
        checks.append(
            above(f"{name}: the loss is over a quarter higher", signed["loss"], softmax["loss"], ".2f", by=margin)
        )
    text = (
        "Each of two heads of size 32 takes its own softmax minus half of the other's, which adds no parameter. It is "
        "a simple form of the differential attention of Ye et al. (2024). The recipes are "
        "`configs/grammar_transformer.toml` and `configs/multi30k_tiny.toml`."
    )
    panels = [dots(runs, "weights", "loss", title=name, xlabel="Test loss") for name, runs in texts.items()]
    return Claim(28, "Weights must not be negative.", panels, checks, text)


def _reinforce(runs: Table) -> Claim:
    soft, hard = runs.groups("estimator").values()

    def log_steps_to_learn(runs: Table) -> np.ndarray:
        """A run that never gets there counts as taking all its steps."""
        return np.log10(np.where(runs["accuracy"] > 0.9, runs["steps"], runs["steps"].max()).min(axis=1))

    hard_variance, soft_variance = (np.log10(x["relative_variance"]) for x in (hard, soft))
    checks = {
        "It can be trained.": [above("Its accuracy ends over 90%", hard["accuracy"][:, -1], 0.9, ".1%")],
        "Its gradient has more variance.": [
            above(
                "log₁₀ of variance ÷ squared mean is higher than soft attention's", hard_variance, soft_variance, ".2f"
            )
        ],
        "It learns more slowly.": [
            above("log₁₀ of the steps to 90% is higher", log_steps_to_learn(hard), log_steps_to_learn(soft), ".2f")
        ],
    }
    text = (
        "In the toy, each query samples one key, with the batch's mean loss as the baseline, and is tested with its "
        "heaviest key. Both gradients are those of W_Q at the same parameters, after 50 steps of soft attention. The "
        f"rates are {soft['rate'][0]:g} and, for REINFORCE, {hard['rate'][0]:g}. Accuracy is measured every 20 steps."
    )
    panels = [
        lines(runs.unfold("steps", "accuracy"), "steps", "accuracy", "estimator", title="Accuracy", xlim=(0, 500))
    ]
    claim = "Hard attention can be trained with REINFORCE, but with more variance and more slowly than soft attention."
    return Claim(29, claim, panels, checks, text)


def _alignment(runs: Table) -> Claim:
    tasks = runs.groups("task")
    checks = [
        below(
            f"{task.capitalize()}: under 20% of its links are off the {line}",
            tasks[task]["last_layer_mean"],
            0.2,
            ".1%",
        )
        for task, line in (("copy", "diagonal"), ("reverse", "anti-diagonal"))
    ]
    text = (
        "`configs/generated_rnn.toml` trains from the same initial parameters on each task, with up to 12 letters. A "
        "link goes from an output to its heaviest source letter. The pictures are of the first seed."
    )
    panels = [
        heatmap(x.rows[0]["weights"], x.rows[0]["output"], x.rows[0]["source"], title=task.capitalize())
        for task, x in tasks.items()
    ]
    claim = "Alignment is not built in: one model learns a diagonal to copy, and an anti-diagonal to reverse."
    return Claim(30, claim, panels, checks, text)
