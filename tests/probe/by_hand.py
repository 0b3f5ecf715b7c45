"""A small causal Transformer and its statistics, worked out from its weights with no probe."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from tests import oracle

BATCH, LENGTH, WIDTH, HEADS, SIZE = 3, 7, 24, 4, 6
X = np.random.default_rng(0).normal(size=(BATCH, LENGTH, WIDTH)).astype(np.float32)
CAUSAL = np.tri(LENGTH, dtype=bool)
REAL = np.arange(LENGTH) < np.array([[7], [4], [2]])


def weights(seed, key_heads=HEADS):
    """Each head has a gain of its own, so that a probe which mixed them up would be found out."""
    rng = np.random.default_rng(seed)
    heads = {"q": HEADS, "k": key_heads, "v": key_heads}
    layer = {name: rng.normal(size=(WIDTH, count, SIZE)) / WIDTH**0.5 for name, count in heads.items()}
    layer["q"] *= np.array([0.3, 1, 3, 9])[:, None]
    layer["o"] = rng.normal(size=(HEADS, SIZE, WIDTH)) / WIDTH**0.5
    return {name: x.astype(np.float32) for name, x in layer.items()}


def loss_of(output):
    return jnp.sum(jnp.sin(output.astype(jnp.float32)))


def expected(layers, *, visible=CAUSAL, sinks=None, real=True, keep=1.0):
    """Returns each layer's statistics, with its weights as "maps". `keep` is a dropout mask for the weights."""
    shape = (len(layers), BATCH, HEADS, LENGTH, LENGTH)

    def run(at_logits, at_weights, layers):
        x, seen = X, []
        for index, layer in enumerate(layers):
            q, k, v = (jnp.einsum("btd,dnh->bnth", x, layer[name]) for name in "qkv")
            k, v = (jnp.repeat(y, HEADS // y.shape[1], axis=1) for y in (k, v))
            logits = q @ k.mT / SIZE**0.5 + at_logits[index]
            masses = jnp.where(visible, jnp.exp(logits), 0)
            total = masses.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
            p = masses / total + at_weights[index]
            x = x + jnp.einsum("bnth,nhd->btd", (p * keep) @ v, layer["o"])
            seen.append((logits, p))
        return loss_of(x), seen

    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        wide = jax.tree.map(lambda x: np.asarray(x, float), layers)
        gradients, seen = jax.device_get(jax.jit(jax.grad(run, (0, 1, 2), has_aux=True))(*np.zeros((2, *shape)), wide))
    return [_of_layer(*each, np.broadcast_to(visible, shape[1:]), real) for each in zip(seen, *gradients, strict=True)]


def _of_layer(seen, at_logits, at_weights, at_layer, visible, real):
    logits, p = seen
    keys = visible.sum(-1)
    counted = (keys > 1) & np.broadcast_to(real, (BATCH, LENGTH))[:, None]

    def mean(rows, where=counted):
        return np.mean(rows, axis=(0, 2), where=where)

    def centered_squares(x):
        return (np.where(visible, x - np.mean(x, axis=-1, keepdims=True, where=visible), 0) ** 2).sum(-1)

    late, early = (at_logits**2).sum(-1), centered_squares(at_weights)
    return {
        "maps": p,
        "rows": counted.sum((0, 2)),
        "entropy": mean(oracle.entropy(p)),
        "max_weight": mean(p.max(-1)),
        "max_logit": np.max(logits, axis=(0, 2, 3), where=visible & counted[..., None], initial=-np.inf),
        "logit_std": np.sqrt(mean(centered_squares(logits)) / mean(keys - 1)),
        "jacobian_norm": mean(oracle.jacobian_norm(p)),
        "logit_gradient": np.sqrt(mean(late, counted & (early > 0))),
        "weight_gradient": np.sqrt(mean(early, counted & (early > 0))),
        **{f"{x}_gradient": np.linalg.norm(at_layer[x[0]], axis=(0, 2)) for x in ("query", "key", "value")},
    }


def assert_matches(sites, wanted, *, rtol=2e-3, without=()):
    """`sites` are a probe's statistics or maps, in layer order."""
    for (name, site), layer in zip(sites.items(), wanted, strict=True):
        if not isinstance(site, dict):
            assert_allclose(site, layer["maps"], atol=rtol, err_msg=name)
            continue
        for statistic in layer.keys() - {"maps", *without}:
            if "gradient" not in statistic or "gradient_rows" in site:
                assert_allclose(site[statistic], layer[statistic], rtol=rtol, err_msg=f"{name} {statistic}")
