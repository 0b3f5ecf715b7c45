"""What 1/√d does at initialization, measured on Gaussian queries and keys. Nothing is trained."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import gradient_flow, jacobian, normalizers, scorers, stats
from attention_jax._core.composition import attend_single_head
from attention_jax.errors import InputError
from attention_jax.runs.workdir import FORMAT_VERSION, versions
from attention_jax.stats.rows import SATURATED_ABOVE

HEAD_DIMS = (8, 64, 512, 4096)
# Independent sets of keys, queries for each, and keys in a set; then the same for the one wide set.
_SETS, _QUERIES, _KEYS = 32, 64, 64
_WIDE_QUERIES, _WIDE_KEYS = 512, 4096
_ARMS = ("scaled", "unscaled")


def saturation_study(*, seed: int = 0) -> dict[str, Any]:
    """Measures seven common claims about the scale over a range of head sizes d, and judges each.

    Components of queries and keys are standard normal, and so is the gradient that arrives at the weights.
    """
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}")
    rng, by_dim = np.random.default_rng(seed), []
    for dim in HEAD_DIMS:
        shapes = [(_SETS, n, 1, size) for n, size in ((_QUERIES, dim), (_KEYS, dim), (_QUERIES, _KEYS))]
        arrays = [rng.standard_normal(shape, np.float32) for shape in (*shapes, (_WIDE_KEYS, 1, dim))]
        by_dim.append(_summarize(jax.device_get(_measure(np.array([dim**-0.5, 1], np.float32), *arrays))))
    results = {
        "study": "saturation",
        "format_version": FORMAT_VERSION,
        "config": {"seed": seed, "rows": _SETS * _QUERIES, "keys": _KEYS, "wide_keys": _WIDE_KEYS},
        "head_dims": list(HEAD_DIMS),
        "arms": {arm: {name: [at[name][i] for at in by_dim] for name in by_dim[0]} for i, arm in enumerate(_ARMS)},
        "worked": jax.tree.map(lambda x: x.tolist(), _worked_examples()),
        "versions": versions(),
    }
    return {"claims": judge_claims(results)} | results


@jax.jit
def _measure(scales: Array, query: Array, key: Array, at_weights: Array, wide_key: Array) -> dict[str, Array]:
    # With the identity as values, the gradient at the output is the gradient at the weights.
    value = jnp.broadcast_to(jnp.eye(_KEYS)[None, :, None], (_SETS, _KEYS, 1, _KEYS))
    queries = query.reshape(-1, query.shape[-1])

    def at_scale(scale: Array) -> dict[str, Array]:
        logits = scorers.scaled_dot(query, key, scale=scale)
        weights = normalizers.softmax(logits)
        wide = normalizers.softmax(scorers.scaled_dot(queries[:_WIDE_QUERIES, None], wide_key, scale=scale))
        flow = gradient_flow.backward(query, key, value, at_weights, scale=scale)
        # With q = x W_Q and W_Q the identity, dW_Q = xᵀ dq. Its norm comes from two small Gram matrices.
        at_query = flow.query.reshape(queries.shape)
        return {
            "logit_std": jnp.std(logits),
            "kernel_gradient": jnp.sqrt(jnp.sum((queries @ queries.T) * (at_query @ at_query.T))),
            "effective_keys": stats.effective_keys(weights),
            "wide_entropy": stats.entropy(wide),
            "max_weight": jnp.max(weights, axis=-1),
            "jacobian_norm": jacobian.softmax_jacobian_norm(weights),
            "query_gradient": flow.rows.query,
            "starved": flow.rows.starved,
            "concentration": stats.concentration(flow.rows.logits.reshape(-1)),
        }

    return jax.lax.map(at_scale, scales)


def _summarize(measured: dict[str, np.ndarray]) -> dict[str, list]:
    rows = {name: x.reshape(len(_ARMS), -1) for name, x in measured.items()}
    means = ("logit_std", "kernel_gradient", "concentration", "starved", "wide_entropy")
    summary = {name: rows[name].mean(axis=1) for name in means} | {
        "saturated": (rows["max_weight"] > SATURATED_ABOVE).mean(axis=1),
        "mean_effective_keys": rows["effective_keys"].mean(axis=1),
        "query_gradient_quantiles": np.quantile(rows["query_gradient"], (0.1, 0.25, 0.5, 0.75, 0.9), axis=1).T,
    }
    for name in ("effective_keys", "jacobian_norm", "query_gradient"):
        summary[f"median_{name}"] = np.median(rows[name], axis=1)
    return {name: x.tolist() for name, x in summary.items()}


@jax.jit
def _worked_examples() -> dict[str, Any]:
    gaps, eye = jnp.array([8.0, 16.0]), jnp.eye(2)
    two_keys = jnp.stack([gaps, 0 * gaps], axis=-1)
    output, weights = attend_single_head(eye[:1], eye, eye)
    lead = jnp.linspace(0, 40, 21)
    one_ahead = normalizers.softmax(jnp.zeros((len(lead), _KEYS)).at[:, 0].set(lead))
    return {
        "winner": {
            arm: normalizers.softmax(two_keys * scale)[:, 0] for arm, scale in zip(_ARMS, (64**-0.5, 1), strict=True)
        },
        "scores": scorers.scaled_dot(eye[:1, None], eye[:, None])[0, 0],
        "weights": weights[0],
        "output": output[0],
        "lead": lead,
        "jacobian_norm_by_lead": jacobian.softmax_jacobian_norm(one_ahead),
        "jacobian_norm_wide_uniform": jacobian.softmax_jacobian_norm(jnp.full(_WIDE_KEYS, 1 / _WIDE_KEYS)),
    }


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
