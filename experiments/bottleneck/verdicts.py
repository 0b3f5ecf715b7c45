"""The verdicts on claims 11 to 14."""

from typing import Any

import numpy as np

from experiments.harness.evidence import Check, Claim, above, below, control
from experiments.harness.plots import dots, lines
from experiments.harness.table import Results, Table, spread

TITLE = "The bottleneck"
COMMAND = "python -m experiments.bottleneck"
SUMMARY = """
A fixed vector lacks both capacity and a short path for the gradient. Reversing the source gives only the second, and
attention both.
"""
METHOD = """
A GRU reads the source one way, and its decoder gets the last state, that of the reversed source, or Bahdanau's
attention. `configs/generated_rnn.toml` trains on copying 3 to 24 letters and on the generated grammar;
their test sentences are split into thirds by length. `configs/joined_rnn.toml` trains at one rate on Multi30k sentences
joined in ones, twos and threes, and is tested on the same test sentences joined in each way, without those that would
pass its limit of 80 subwords. A prediction is for a task's largest state, unless it says otherwise. The
predictions were written with results of these experiments in view.
"""
FIXED = "fixed vector"
REVERSED = "reversed source"
ATTENTION = "attention"
_TASKS = {"copy": "Copy", "grammar": "Generated grammar", "multi30k": "Joined Multi30k"}


def findings(results: Results) -> list[Claim]:
    tasks = {title: results[part] for part, title in _TASKS.items()}
    largest = {title: runs.where(state_size=runs["state_size"].max()) for title, runs in tasks.items()}
    return [_length(tasks, largest), _reversal(largest), _two_failures(results), _cells(results["cells"])]


def _bleu_retained(runs: Table) -> np.ndarray:
    """Returns the long sentences' BLEU as a share of the short ones', or NaN where the short ones score under 1."""
    short, *_, long = runs["bleu_by_length"].T
    return long / np.where(short < 1, np.nan, short)


def _length(tasks: dict[str, Table], largest: dict[str, Table]) -> Claim:
    degrades = []
    does_not = []
    for task, runs in largest.items():
        fixed, attention = (_bleu_retained(runs.where(context=context)) for context in (FIXED, ATTENTION))
        degrades.append(below(f"{task}: on long sentences, it keeps under 90% of its BLEU", fixed, 0.9, ".0%"))
        does_not.append(above(f"{task}: it keeps over 90%", attention, 0.9, ".0%"))
    rare_checks, text = _rare_words(largest[_TASKS["multi30k"]])
    checks = {
        "A fixed vector degrades as sentences grow.": degrades,
        "Attention does not.": does_not,
        "A fixed vector degrades with rare words, and attention does not.": rare_checks,
    }
    sized = {
        f"{task}, state {size}": x for task, runs in tasks.items() for size, x in runs.groups("state_size").items()
    }
    table = [["BLEU at all lengths", FIXED, REVERSED, ATTENTION]]
    table += [[name, *(spread(x["bleu"]) for x in runs.groups("context").values())] for name, runs in sized.items()]
    labels: dict[str, Any] = {"xlabel": "Source words", "ylabel": "BLEU"}
    panels = [
        lines(runs.unfold("lengths", "bleu_by_length"), "lengths", "bleu_by_length", "context", title=name, **labels)
        for name, runs in sized.items()
    ]
    claim = "A fixed context vector degrades as sentences grow, and with rare words; attention does not."
    published = "17.82 BLEU without attention and 26.75 with it, on WMT14 en→fr (Bahdanau et al. 2015)."
    return Claim(11, claim, panels, checks, text, table, published)


def _rare_words(runs: Table) -> tuple[list[Check], str]:
    runs = runs.derive(ratio=lambda row: row["rare_recall"] / (row["common_recall"] or np.nan))
    fixed = runs.where(context=FIXED)
    attention = runs.where(context=ATTENTION)
    checks = [
        below("A fixed vector finds rare words under 90% as often as others", fixed["ratio"], 0.9, ".0%"),
        above("Attention finds them over 90% as often", attention["ratio"], 0.9, ".0%"),
    ]
    learned = above(
        "With attention, the translations have over 5% of the rare words", attention["rare_recall"], 0.05, ".1%"
    )
    return [control(learned), *checks], "A word is rare if the training sentences have it at most 30 times."


def _reversal(largest: dict[str, Table]) -> Claim:
    helps = []
    early_most = []
    panels = []
    for task, runs in largest.items():
        fixed = runs.where(context=FIXED)
        backward = runs.where(context=REVERSED)
        gains = {end: 100 * (backward[f"{end}_accuracy"] - fixed[f"{end}_accuracy"]) for end in ("early", "late")}
        helps.append(above(f"{task}: reversal raises BLEU", backward["bleu"], fixed["bleu"]))
        early_most.append(above(f"{task}: early tokens gain more points than late ones", gains["early"], gains["late"]))
        ends = Table([{"end": end, "gain": gain} for end, by_seed in gains.items() for gain in by_seed])
        panels.append(dots(ends, "end", "gain", title=task, xlabel="Points of accuracy gained by reversal"))
    text = "These are the first and last three tokens of the long sentences, each given the true tokens before it."
    claim = "Reversing the source helps the fixed-vector model, early output words most."
    checks = {"It helps.": helps, "It helps early words most.": early_most}
    return Claim(12, claim, panels, checks, text, published="25.9 → 30.6 BLEU (Sutskever et al. 2014).")


def _two_failures(results: Results) -> Claim:
    copy = results["copy"]
    names = {"gru": FIXED, f"gru, {REVERSED}": REVERSED, f"gru, {ATTENTION}": ATTENTION}
    small, large = (copy.where(state_size=size) for size in (copy["state_size"].min(), copy["state_size"].max()))
    # A gradient is stored by its distance from the last word read, and is wanted here in the source's order.
    paths = results["cells"].among("cell", *names).derive(context=lambda row: names[row["cell"]])
    paths = paths.derive(gradient=lambda row: row["initial_gradient"][:: 1 if row["context"] == REVERSED else -1])
    first = {context: np.log10(x["gradient"][:, 0]) for context, x in paths.groups("context").items()}
    checks = [
        above(
            "Capacity: a fixed vector's BLEU rises with the state",
            large.where(context=FIXED)["bleu"],
            small.where(context=FIXED)["bleu"],
        ),
        above("Path: reversal raises log₁₀ of the first word's gradient", first[REVERSED], first[FIXED]),
        below(
            "Reversed, long sentences still keep under 90% of the BLEU",
            _bleu_retained(large.where(context=REVERSED)),
            0.9,
            ".0%",
        ),
        above("Attention raises the first word's gradient too", first[ATTENTION], first[FIXED]),
        above(
            "Attention with the smallest state beats reversal with the largest",
            small.where(context=ATTENTION)["bleu"],
            large.where(context=REVERSED)["bleu"],
        ),
    ]
    panels = [
        lines(copy, "state_size", "bleu", "context", title="BLEU", xscale="log"),
        lines(
            paths.unfold("gradient"),
            "index",
            "gradient",
            "context",
            title="Gradient of the first output",
            xlabel="Source word",
            yscale="log",
        ),
    ]
    claim = "Capacity and the gradient's path are two failures; reversal touches only the second, attention mends both."
    text = (
        "The task is copying. The gradient is that of the first output's loss, at initialization, with a state of 64."
    )
    return Claim(13, claim, panels, checks, text)


def _cells(runs: Table) -> Claim:
    cells = runs.among("cell", "plain", "lstm", "gru")
    checks = {}
    panels = []
    for column, when in (("initial_gradient", "At initialization"), ("trained_gradient", "Trained")):
        reach = {cell: np.log10(x[column][:, -1] / x[column][:, 0]) for cell, x in cells.groups("cell").items()}
        checks[f"{when}, it does."] = [
            above(f"More reaches back in {cell.upper()} than in the plain cell", reach[cell], reach["plain"])
            for cell in ("gru", "lstm")
        ]
        labels: dict[str, Any] = {"title": f"Gradient, {when.lower()}", "xlabel": "Words from the end of the source"}
        panels.append(lines(cells.unfold(column), "index", column, "cell", yscale="log", **labels))
    panels.append(dots(cells, "cell", "bleu", title="BLEU"))
    text = (
        "A figure is log₁₀ of the gradient at the first source word ÷ that at the last, for the first output's loss, "
        "when a fixed-vector model copies the longest sources. The LSTM's forget gate starts with a bias of 1, and the "
        "GRU's gates with none."
    )
    return Claim(14, "A gated cell carries gradient further than a plain recurrent one.", panels, checks, text)
