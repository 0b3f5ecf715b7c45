"""What 1/√d does at initialization, measured on Gaussian queries and keys. Nothing is trained."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import gradient_flow, jacobian, normalizers, scorers, stats
from attention_jax.composition import attend_single_head
from attention_jax.errors import InputError
from attention_jax.stats.rows import SATURATED_ABOVE
from attention_jax.studies.claims import judge_claims
from attention_jax.training.provenance import FORMAT_VERSION, versions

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
