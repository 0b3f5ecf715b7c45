"""Seven common claims about the scale, judged against the saturation study's measurements."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def judge_claims(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Each claim with its "verdict" and what was "measured". The expected numbers are those that the claim states."""
    dims, worked = results["head_dims"], results["worked"]
    scaled, unscaled = results["arms"]["scaled"], results["arms"]["unscaled"]
    at_512, most_entropy = dims.index(512), math.log(results["config"]["wide_keys"])
    norms, winner = worked["jacobian_norm_by_lead"], worked["winner"]
    ratios = np.divide(unscaled["kernel_gradient"], scaled["kernel_gradient"])
    claims = [
        (
            "With unit-variance components, q·k has standard deviation √d.",
            _verdict(np.allclose(unscaled["logit_std"], np.sqrt(dims), rtol=0.05)),
            f"It is {_list(unscaled['logit_std'])} at d = {_list(dims, 'd')}.",
        ),
        (
            "At d = 64, gaps of 8 and 16 put 0.9997 and about 1 on the winner; once scaled, 0.731 and 0.881.",
            _verdict(np.allclose(winner["unscaled"] + winner["scaled"], [0.9997, 1, 0.731, 0.881], atol=5e-4)),
            f"The winner gets {_list(winner['unscaled'], '.4f')}; scaled, {_list(winner['scaled'])}.",
        ),
        (
            "q = (1, 0) against keys and values (1, 0), (0, 1) gives weights and output (0.6698, 0.3302).",
            _verdict(np.allclose([worked["weights"], worked["output"]], [0.6698, 0.3302], atol=1e-4)),
            "We get "
            + "; ".join(f"{name} ({_list(worked[name], '.4f')})" for name in ("scores", "weights", "output"))
            + ".",
        ),
        (
            "Among 64 keys, scaled attention spreads over about 41 at every d; unscaled, over 1.01 at d = 512.",
            _verdict(
                np.allclose(scaled["median_effective_keys"], 41, rtol=0.1)
                and unscaled["median_effective_keys"][at_512] < 1.05,
                unconditional=unscaled["mean_effective_keys"][at_512] < 1.05,
            ),
            f"Medians: {_list(scaled['median_effective_keys'])}; "
            f"unscaled {unscaled['median_effective_keys'][at_512]:.2f}. "
            f"The unscaled mean is {unscaled['mean_effective_keys'][at_512]:.2f}.",
        ),
        (
            f"Among 4,096 keys at d = 512, unscaled entropy collapses; scaled stays near ln n = {most_entropy:.2f}.",
            _verdict(
                unscaled["wide_entropy"][at_512]
                < 0.1 * most_entropy
                < 0.9 * most_entropy
                < scaled["wide_entropy"][at_512]
            ),
            f"It is {unscaled['wide_entropy'][at_512]:.2f} against {scaled['wide_entropy'][at_512]:.2f} nats.",
        ),
        (
            "The softmax Jacobian vanishes as the weights become one-hot.",
            _verdict(norms[-1] < 1e-6 * max(norms)),
            f"Its norm falls from {max(norms):.2f} to {norms[-1]:.1e} at a lead of {worked['lead'][-1]:.0f}. "
            f"It is also only {worked['jacobian_norm_wide_uniform']:.3f} for 4,096 equal weights, "
            "so it does not measure saturation alone.",
        ),
        (
            "Dropping the scale cuts W_Q and W_K off from the gradient.",
            _verdict(all(ratios < 1)),
            f"At d = {_list(dims, 'd')}, the gradient of W_Q is "
            f"{_list(ratios)} times as large without the scale, while "
            f"{_list(unscaled['starved'], '.0%')} of rows starve, and the top tenth of rows carries "
            f"{_list(unscaled['concentration'], '.0%')} of it (scaled: {_list(scaled['concentration'], '.0%')}).",
        ),
    ]
    return [
        {"number": number, "claim": claim, "verdict": verdict, "measured": measured}
        for number, (claim, verdict, measured) in enumerate(claims, 1)
    ]


def _verdict(holds: object, *, unconditional: bool = True) -> str:
    return "fails" if not holds else "holds" if unconditional else "holds with conditions"


def _list(values: Iterable[float], style: str = ".3g") -> str:
    return ", ".join(format(value, style) for value in values)
