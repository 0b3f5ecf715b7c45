"""The saturation study: what 1/√d does at initialization, on Gaussian queries and keys. Nothing is trained.

The file has the study, then its measurements, then the verdicts on seven claims.
"""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import gradient_flow, jacobian, normalizers, scorers, stats, theory
from attention_jax._core.composition import attend_single_head
from attention_jax._core.stats.rows import SATURATED_ABOVE
from attention_jax._lab.runs.migrations import FORMAT_VERSION
from attention_jax._lab.runs.workdir import versions
from attention_jax.errors import InputError

HEAD_DIMS = (8, 64, 512, 4096)
_ARMS = ("scaled", "unscaled")
# Most measures come from independent sets, each of this many queries and keys.
_SETS = 32
_QUERIES = 64
_KEYS = 64
# The entropy of long rows comes from one wide set.
_WIDE_QUERIES = 512
_WIDE_KEYS = 4096


def saturation_study(*, seed: int = 0) -> dict[str, Any]:
    """Measures seven common claims about the scale 1/√d at the head sizes 8, 64, 512 and 4,096, and judges each.

    The components of queries and keys are standard normal, and so is the gradient that arrives at the weights.

    Args:
        seed: The seed of the random inputs, at least 0.

    Returns:
        What `attention-jax study saturation` writes to results.json. "claims" lists each claim with its "verdict" and
        what was "measured". "arms" has, for "scaled" and "unscaled", each measure at each of "head_dims". "theory" has
        what `theory` predicts for three of them, at more head sizes. "worked" has the small worked examples.

    References:
        Vaswani et al. 2017, https://arxiv.org/abs/1706.03762
    """
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}")
    rng = np.random.default_rng(seed)
    summaries = [_measure_head_size(dim, rng) for dim in HEAD_DIMS]
    results = {
        "study": "saturation",
        "format_version": FORMAT_VERSION,
        "config": {"seed": seed, "rows": _SETS * _QUERIES, "keys": _KEYS, "wide_keys": _WIDE_KEYS},
        "head_dims": list(HEAD_DIMS),
        "arms": {
            arm: {name: [summary[name][index] for summary in summaries] for name in summaries[0]}
            for index, arm in enumerate(_ARMS)
        },
        "theory": _predictions(),
        "worked": jax.tree.map(lambda x: x.tolist(), _worked_examples()),
        "versions": versions(),
    }
    return {"claims": judge_claims(results)} | results


def _measure_head_size(dim: int, rng: np.random.Generator) -> dict[str, list]:
    """Returns each measure for both arms, which share their random inputs."""
    query = rng.standard_normal((_SETS, _QUERIES, 1, dim), np.float32)
    key = rng.standard_normal((_SETS, _KEYS, 1, dim), np.float32)
    weights_gradient = rng.standard_normal((_SETS, _QUERIES, 1, _KEYS), np.float32)
    wide_key = rng.standard_normal((_WIDE_KEYS, 1, dim), np.float32)
    scales = np.array([dim**-0.5, 1], np.float32)
    return _summarize_rows(jax.device_get(_measure_rows(scales, query, key, weights_gradient, wide_key)))


@jax.jit
def _measure_rows(
    scales: Array, query: Array, key: Array, weights_gradient: Array, wide_key: Array
) -> dict[str, Array]:
    # With the identity as values, the gradient at the output is the gradient at the weights.
    value = jnp.broadcast_to(jnp.eye(_KEYS)[None, :, None], (_SETS, _KEYS, 1, _KEYS))
    queries = query.reshape(-1, query.shape[-1])

    def at_scale(scale: Array) -> dict[str, Array]:
        logits = scorers.scaled_dot(query, key, scale=scale)
        weights = normalizers.softmax(logits)
        wide_weights = normalizers.softmax(scorers.scaled_dot(queries[:_WIDE_QUERIES, None], wide_key, scale=scale))
        flow = gradient_flow.backward(query, key, value, weights_gradient, scale=scale)
        # With q = x W_Q and W_Q the identity, dW_Q = xᵀ dq. Its norm comes from two small Gram matrices.
        query_gradient = flow.query.reshape(queries.shape)
        return {
            "logit_std": jnp.std(logits),
            "kernel_gradient": jnp.sqrt(jnp.sum((queries @ queries.T) * (query_gradient @ query_gradient.T))),
            "effective_keys": stats.effective_keys(weights),
            "wide_entropy": stats.entropy(wide_weights),
            "max_weight": jnp.max(weights, axis=-1),
            "jacobian_norm": jacobian.softmax_jacobian_norm(weights),
            "query_gradient": flow.rows.query,
            "starved": flow.rows.starved,
            "concentration": stats.concentration(flow.rows.logits.reshape(-1)),
        }

    return jax.lax.map(at_scale, scales)


def _summarize_rows(measured: dict[str, np.ndarray]) -> dict[str, list]:
    rows = {name: values.reshape(len(_ARMS), -1) for name, values in measured.items()}
    means = ("logit_std", "kernel_gradient", "concentration", "starved", "wide_entropy")
    summary = {name: rows[name].mean(axis=1) for name in means} | {
        "saturated": (rows["max_weight"] > SATURATED_ABOVE).mean(axis=1),
        "mean_effective_keys": rows["effective_keys"].mean(axis=1),
        "query_gradient_quantiles": np.quantile(rows["query_gradient"], (0.1, 0.25, 0.5, 0.75, 0.9), axis=1).T,
    }
    for name in ("effective_keys", "jacobian_norm", "query_gradient"):
        summary[f"median_{name}"] = np.median(rows[name], axis=1)
    return {name: values.tolist() for name, values in summary.items()}


def _predictions() -> dict[str, Any]:
    """Returns the theory's values at each power of two from the smallest head size to the largest."""
    dims = 2 ** np.arange(int(math.log2(HEAD_DIMS[0])), int(math.log2(HEAD_DIMS[-1])) + 1)
    arms = {
        arm: {
            "wide_entropy": theory.expected_entropy(_WIDE_KEYS, logit_std),
            "saturated": theory.saturated_share_bound(_KEYS, logit_std, above=SATURATED_ABOVE),
        }
        for arm, logit_std in zip(_ARMS, (np.ones(len(dims)), np.sqrt(dims)), strict=True)
    }
    ratio = theory.expected_query_gradient_ratio(_KEYS, dims)
    return jax.tree.map(np.ndarray.tolist, {"head_dims": dims, "arms": arms, "kernel_gradient_ratio": ratio})


@jax.jit
def _worked_examples() -> dict[str, Any]:
    """Computes the examples of claims 2, 3 and 6, which need no random input."""
    gaps = jnp.array([8.0, 16.0])
    two_keys = jnp.stack([gaps, 0 * gaps], axis=-1)
    eye = jnp.eye(2)
    output, weights = attend_single_head(eye[:1], eye, eye)
    lead = jnp.linspace(0, 40, 21)
    one_key_ahead = normalizers.softmax(jnp.zeros((len(lead), _KEYS)).at[:, 0].set(lead))
    return {
        "winner": {
            arm: normalizers.softmax(two_keys * scale)[:, 0] for arm, scale in zip(_ARMS, (64**-0.5, 1), strict=True)
        },
        "scores": scorers.scaled_dot(eye[:1, None], eye[:, None])[0, 0],
        "weights": weights[0],
        "output": output[0],
        "lead": lead,
        "jacobian_norm_by_lead": jacobian.softmax_jacobian_norm(one_key_ahead),
        "jacobian_norm_wide_uniform": jacobian.softmax_jacobian_norm(jnp.full(_WIDE_KEYS, 1 / _WIDE_KEYS)),
    }


def judge_claims(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns each claim with its "verdict" and what was "measured". A claim is held to the numbers that it states."""
    dims = results["head_dims"]
    at_512 = dims.index(512)
    scaled = results["arms"]["scaled"]
    unscaled = results["arms"]["unscaled"]
    worked = results["worked"]
    winner = worked["winner"]
    norms = worked["jacobian_norm_by_lead"]
    max_entropy = math.log(results["config"]["wide_keys"])
    ratios = np.divide(unscaled["kernel_gradient"], scaled["kernel_gradient"])
    claims = [
        (
            "With unit-variance components, q·k has standard deviation √d.",
            _verdict(np.allclose(unscaled["logit_std"], np.sqrt(dims), rtol=0.05)),
            f"It is {_listed(unscaled['logit_std'])} at d = {_listed(dims, 'd')}.",
        ),
        (
            "At d = 64, gaps of 8 and 16 put 0.9997 and about 1 on the winner; once scaled, 0.731 and 0.881.",
            _verdict(np.allclose(winner["unscaled"] + winner["scaled"], [0.9997, 1, 0.731, 0.881], atol=5e-4)),
            f"The winner gets {_listed(winner['unscaled'], '.4f')}; scaled, {_listed(winner['scaled'])}.",
        ),
        (
            "q = (1, 0) against keys and values (1, 0), (0, 1) gives weights and output (0.6698, 0.3302).",
            _verdict(np.allclose([worked["weights"], worked["output"]], [0.6698, 0.3302], atol=1e-4)),
            "We get "
            + "; ".join(f"{name} ({_listed(worked[name], '.4f')})" for name in ("scores", "weights", "output"))
            + ".",
        ),
        (
            "Among 64 keys, scaled attention spreads over about 41 at every d; unscaled, over 1.01 at d = 512.",
            _verdict(
                np.allclose(scaled["median_effective_keys"], 41, rtol=0.1)
                and unscaled["median_effective_keys"][at_512] < 1.05,
                unconditional=unscaled["mean_effective_keys"][at_512] < 1.05,
            ),
            f"Medians: {_listed(scaled['median_effective_keys'])}; "
            f"unscaled {unscaled['median_effective_keys'][at_512]:.2f}. "
            f"The unscaled mean is {unscaled['mean_effective_keys'][at_512]:.2f}.",
        ),
        (
            f"Among 4,096 keys at d = 512, unscaled entropy collapses; scaled stays near ln n = {max_entropy:.2f}.",
            _verdict(
                unscaled["wide_entropy"][at_512]
                < 0.1 * max_entropy
                < 0.9 * max_entropy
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
            f"At d = {_listed(dims, 'd')}, the gradient of W_Q is "
            f"{_listed(ratios)} times as large without the scale, while "
            f"{_listed(unscaled['starved'], '.0%')} of rows starve, and the top tenth of rows carries "
            f"{_listed(unscaled['concentration'], '.0%')} of it (scaled: {_listed(scaled['concentration'], '.0%')}).",
        ),
    ]
    return [
        {"number": number, "claim": claim, "verdict": verdict, "measured": measured}
        for number, (claim, verdict, measured) in enumerate(claims, 1)
    ]


def _verdict(holds: object, *, unconditional: bool = True) -> str:
    if not holds:
        return "fails"
    return "holds" if unconditional else "holds with conditions"


def _listed(values: Iterable[float], style: str = ".3g") -> str:
    return ", ".join(format(value, style) for value in values)
