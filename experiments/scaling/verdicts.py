"""The verdicts on claims 1 to 10."""

from collections.abc import Iterator

import numpy as np

from experiments.harness.evidence import VERDICTS, Claim, above, below, control, exceeds
from experiments.harness.plots import dots, lines
from experiments.harness.table import Results, Row, Table, spread

TITLE = "The scale"
COMMAND = "python -m experiments.scaling"
SUMMARY = """
The textbook numbers are right, but the gradient of W_Q is not cut off. On real text, leaving the scale out costs most
of the BLEU.
"""
METHOD = """
The scale is that of Vaswani et al. (2017). Claims 1 to 7 are measured and judged by `attention-jax study saturation`,
against their own numbers, on Gaussian queries and keys, once for each seed. The grid trains
`configs/grammar_transformer.toml` on the generated grammar, with Adam and with SGD; both clip the gradient's norm at 1.
Translation trains `configs/multi30k_transformer.toml`. The toy is one bare layer of size 128 that must find its query
among 16 keys. The predictions were written with results of these experiments in view.
"""
_OPTIMIZERS = {"adam": "Adam", "sgd": "SGD"}
# The measures that each claim about random inputs rests on, with their titles and formats.
_COLUMNS = {
    1: {"logit_std": ("Standard deviation", ".2f")},
    4: {"median_effective_keys": ("Effective keys, median", ".2f"), "mean_effective_keys": ("Mean", ".2f")},
    5: {"wide_entropy": ("Entropy in nats", ".2f")},
    7: {"starved": ("Starved rows", ".0%"), "concentration": ("Carried by the top tenth of rows", ".0%")},
}
_REMARKS = {
    4: "It is true of the median row. The mean of the unscaled rows is higher, since some are nearly tied.",
    7: (
        "The total gradient is larger without the scale. That is mostly the factor √d of the chain rule, which Adam "
        "divides out: without it the two are of one order. Many rows starve and a few carry the rest, but "
        "[mending the backward pass does not mend training](mechanism.md#backward-pass)."
    ),
}


def findings(results: Results) -> list[Claim]:
    grid = Table([row | {"optimizer": name} for part, name in _OPTIMIZERS.items() for row in results[part].rows])
    return [
        *_at_initialization(results["initialization"]),
        _stall(results),
        _onset(grid.derive(model=lambda row: f"{row['optimizer']}, {row['depth']}+{row['depth']} layers")),
        _growth(grid.where(depth=2, head_size=64, scale="scaled")),
        _trained_variance(grid.where(optimizer="Adam", depth=2), results["t5"]),
    ]


def _at_initialization(studies: Table) -> Iterator[Claim]:
    study = studies.rows[0]
    worked = study["worked"]
    arms = Table(
        [{"scale": name, "head_size": x["head_dims"]} | arm for x in studies.rows for name, arm in x["arms"].items()]
    )
    arms = arms.unfold("head_size", *study["arms"]["scaled"])
    winners = Table([{"scale": name, "gap": (8, 16), "weight": x} for name, x in worked["winner"].items()])
    example = Table([{"key": ("(1, 0)", "(0, 1)")} | worked]).unfold("key", "scores", "weights")
    by_lead = Table([worked]).unfold("lead", "jacobian_norm_by_lead")

    def panel(name: str, title: str, yscale: str = "linear") -> list:
        return [lines(arms, "head_size", name, "scale", title=title, xscale="log", yscale=yscale)]

    panels = [
        panel("logit_std", "Standard deviation of the logits", "log"),
        [lines(winners.unfold("gap", "weight"), "gap", "weight", "scale", title="The winner's weight", xticks=(8, 16))],
        [dots(example, "key", name, title=name.capitalize(), ylabel="Key") for name in ("scores", "weights")],
        panel("median_effective_keys", "Effective keys, median") + panel("mean_effective_keys", "Effective keys, mean"),
        panel("wide_entropy", "Entropy among 4,096 keys, nats"),
        [lines(by_lead, "lead", "jacobian_norm_by_lead", title="Jacobian norm", xlabel="One key's lead", yscale="log")],
        panel("kernel_gradient", "Total gradient of W_Q", "log")
        + panel("median_query_gradient", "The median row's gradient", "log")
        + panel("starved", "Share of rows that starve")
        + panel("concentration", "Share carried by the top tenth of rows"),
    ]
    tables = {number: _by_head_size(arms, columns) for number, columns in _COLUMNS.items()}
    tables[7] += _gradient_ratios(arms)
    for index, (claim, drawn) in enumerate(zip(study["claims"], panels, strict=True)):
        number = claim["number"]
        verdicts = {x["claims"][index]["verdict"] for x in studies.rows}
        # The study's "holds with conditions" is for a claim that is true of the median row, and not of the mean.
        verdict = verdicts.pop().removesuffix(" with conditions") if len(verdicts) == 1 else VERDICTS[-1]
        text = _REMARKS.get(number, "") if number in tables else claim["measured"]
        statement = claim["claim"].replace("keys, scaled attention", "keys, the median scaled row")
        yield Claim(number, statement, drawn, text=text, table=tables.get(number, ()), given_verdict=verdict)


def _by_head_size(arms: Table, columns: dict[str, tuple[str, str]]) -> list[list[str]]:
    table = [["Head size", *(f"{size:,}" for size in arms.groups("head_size"))]]
    for name, (title, style) in columns.items():
        for scale, own in arms.groups("scale").items():
            table.append([f"{title}, {scale}", *(spread(x[name], style) for x in own.groups("head_size").values())])
    return table


def _gradient_ratios(arms: Table) -> list[list[str]]:
    ratios = {
        size: x.where(scale="unscaled")["kernel_gradient"] / x.where(scale="scaled")["kernel_gradient"]
        for size, x in arms.groups("head_size").items()
    }
    return [
        ["Gradient of W_Q, unscaled ÷ scaled", *map(spread, ratios.values())],
        ["The same ÷ √d", *(spread(x / size**0.5, ".2f") for size, x in ratios.items())],
    ]


def _stall(results: Results) -> Claim:
    runs = results["translation"]
    toy = results["retrieval"]
    unscaled = runs.where(scale="unscaled")
    translation = [
        above(
            f"Heads {heads}: BLEU is higher with the scale",
            arms.where(scale="scaled")["bleu"],
            arms.where(scale="unscaled")["bleu"],
        )
        for heads, arms in runs.groups("heads").items()
    ]
    scaled_toy, unscaled_toy = (x["accuracy"] for x in toy.groups("scale").values())
    longer = results["longer"]
    checks = {
        "On Multi30k, it falls far behind in 900 steps.": translation,
        "On the grammar, it stalls for good.": [
            above(
                "After 3,000 steps, ten times the grid's, its loss is still over 1",
                longer.where(scale="unscaled")["loss"],
                1,
                ".2f",
            )
        ],
        "It falls behind on a toy.": [
            above("The accuracy is 5 points higher with the scale", scaled_toy, unscaled_toy, ".1%", by=0.05)
        ],
        "Its output looks normal.": [
            above("On Multi30k it has over 80% of the references' length", unscaled["length_ratio"], 0.8, ".0%"),
            above("Over 90% of its translations are distinct", unscaled["distinct"], 0.9, ".0%"),
        ],
    }
    scaled_loss = spread(longer.where(scale="scaled")["loss"], ".2f")
    text = f"After 3,000 steps on the grammar, the scaled model's loss is {scaled_loss}."
    runs = runs.derive(arm=lambda row: f"{row['heads']}, {row['scale']}")
    panels = [
        dots(runs, "arm", "bleu", title="BLEU on Multi30k"),
        dots(runs, "arm", "last_starved", title="Share of starved rows, last step"),
        dots(toy, "scale", "accuracy", title="The toy's accuracy"),
        dots(longer, "scale", "loss", title="Test loss on the grammar after 3,000 steps"),
    ]
    return Claim(8, "Unscaled, training stalls though outputs look normal.", panels, checks, text)


def _onset(grid: Table) -> Claim:
    cells = [
        _harm(arms) | {"model": model, "head_size": size}
        for model, runs in grid.groups("model").items()
        for size, arms in runs.groups("head_size").items()
    ]
    harm = Table(cells)
    sizes = harm.groups("head_size")
    table: list[list] = [
        ["Head size", *sizes],
        ["Saturated rows", *(f"{x['saturated'].mean():.0%}" for x in sizes.values())],
    ]
    table += [[model, *(cell["text"] for cell in x.rows)] for model, x in harm.groups("model").items()]
    harmed = [size for size, x in sizes.items() if all(cell["hurts"] for cell in x.rows)]
    answer = f"the harm is clear for every optimizer and depth at {', '.join(map(str, harmed)) or 'no size'}"
    text = (
        "Each cell has the test loss with the scale, then without; it is bold where the second is clearly higher, on a "
        "logarithmic scale. Saturation is the unscaled model's at the first step. It rises with the head size, as the "
        "harm does, but [does not predict it](mechanism.md#saturation)."
    )
    panels = [
        lines(runs, "head_size", "loss", "scale", title=model, xscale="log", yscale="log", ylabel="Test loss")
        for model, runs in grid.groups("model").items()
    ]
    claim = "At which head sizes does removing the scale hurt?"
    return Claim("where_it_hurts", claim, panels, text=text, table=table, given_verdict=answer)


def _harm(arms: Table) -> Row:
    scaled, unscaled = (arms.where(scale=scale) for scale in ("scaled", "unscaled"))
    log_scaled = np.log(scaled["loss"])
    log_unscaled = np.log(unscaled["loss"])
    hurts = exceeds(log_unscaled, log_scaled)
    text = f"{spread(scaled['loss'], '.2f')} → {spread(unscaled['loss'], '.2f')}"
    return {
        "hurts": hurts,
        "saturated": unscaled["first_saturated"].mean(),
        "text": f"**{text}**" if hurts else text,
    }


def _growth(runs: Table) -> Claim:
    checks = [
        below(
            "At the first step, under 1% of rows are saturated",
            runs.where(optimizer="Adam")["first_saturated"],
            0.01,
            ".1%",
        )
    ]
    for optimizer, x in runs.groups("optimizer").items():
        checks.append(
            below(
                f"{optimizer}: entropy ends lower than it began",
                x["entropy_curve"][:, -1],
                x["entropy_curve"][:, 0],
                ".2f",
            )
        )
        for name, column in (("W_Q", "query_norm_curve"), ("W_K", "key_norm_curve")):
            checks.append(
                above(f"{optimizer}: the norm of {name} ends higher", x[column][:, -1], x[column][:, 0], ".2f")
            )
    titles = {"entropy_curve": "Entropy, nats", "query_norm_curve": "Norm of W_Q", "key_norm_curve": "Norm of W_K"}
    curves = runs.unfold("steps", *titles)
    panels = [lines(curves, "steps", name, "optimizer", title=title) for name, title in titles.items()]
    claim = "With the scale, entropy is high at step 0 and falls as the norms of W_Q and W_K rise."
    return Claim(9, claim, panels, checks, "These are means over the layers of the grid's 2+2 model with head size 64.")


def _trained_variance(runs: Table, t5: Table) -> Claim:
    scaled, unscaled = (runs.where(head_size=64, scale=scale)["logit_std_curve"] for scale in ("scaled", "unscaled"))
    kinds = t5.derive(kind=lambda row: "cross" if "cross" in row["site"] else row["site"].split(".")[0])
    cross = kinds.where(kind="cross")
    root = cross["head_size"][0] ** 0.5
    checks = [
        control(below("Scaled, d = 64: logits start with a spread under 1.25", scaled[:, 0], 1.25, ".2f")),
        above("They end with a spread over 1.25", scaled[:, -1], 1.25, ".2f"),
        above(
            "Unscaled, the spread moves by over 25%, up or down", abs(unscaled[:, -1] / unscaled[:, 0] - 1), 0.25, ".0%"
        ),
        below(
            f"t5-small has no scale, yet its cross-attention's spread is under √d = {root:g} in every layer",
            cross["logit_std"].max(),
            root,
        ),
    ]
    text = (
        f"In t5-small's cross-attention, which has no position bias, the spread is {cross['logit_std'].min():.1f} to "
        f"{cross['logit_std'].max():.1f}. In its median layer, "
        f"W_K is {np.median(t5['key_over_query']):.1f} times as large "
        "as W_Q. The spread is the standard deviation within a row."
    )
    curves = runs.where(head_size=64).unfold("steps", "logit_std_curve")
    panels = [
        lines(curves, "steps", "logit_std_curve", "scale", title="Spread of our logits, d = 64", yscale="log"),
        dots(kinds, "kind", "logit_std", title="Spread of t5-small's logits, a dot for each layer"),
    ]
    return Claim(10, "The variance argument describes initialization only, not a trained model.", panels, checks, text)
