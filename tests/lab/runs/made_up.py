"""Statistics as the probes give them, for Gaussian logits of a chosen spread."""

import functools

import jax
import numpy as np

from attention_jax import jacobian, normalizers
from attention_jax._core.stats import tally
from attention_jax._core.stats.rows import RowGradients, Rows


@jax.jit
def _summary(logits, at_weights):
    at_weights -= at_weights.mean(axis=-1, keepdims=True)
    at_logits = jacobian.softmax_vjp(normalizers.softmax(logits), at_weights)
    gradients = RowGradients(*(jax.numpy.linalg.norm(x, axis=-1) for x in (at_weights, at_logits)))
    return tally.summarize(tally.of(Rows.from_logits(logits, None, normalizers.softmax), gradients))


@functools.cache
def _site(spread):
    logits, at_weights = np.random.default_rng(0).standard_normal((2, 4, 64, 32), np.float32)
    return jax.device_get(_summary(spread * logits, at_weights))


def site(spread=1.0, *, heads=4, gradients=True):
    forward = {"rows", "finite_rows", "nonfinite", *tally.FORWARD}
    return {name: x[:heads].copy() for name, x in _site(spread).items() if gradients or name in forward}
