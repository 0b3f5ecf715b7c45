"""Changing chosen heads' weights, to see whether the output depends on them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax import normalizers
from attention_jax.analysis.tracing import Trace
from attention_jax.errors import check_choice
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.nn.request import Request
from attention_jax.probes.sites import find_sites, with_edits

# {site: its heads, or None for all of them}
Heads = Mapping[str, Sequence[int] | None]
_CHANGES = ("uniform", "permuted", "hard", "removed")


def intervene(model: SequenceModel, heads: Heads, change: str, *, seed: int = 0) -> SequenceModel:
    """A copy of the model in which the chosen heads' weights are "uniform", "permuted", "hard" or "removed".

    Weights move only among the keys that a query may see. The copy can be decoded, traced and probed like any model.
    """
    check_choice("change", change, _CHANGES)
    layers, edits = find_sites(model), {}
    for site, chosen in heads.items():
        check_choice("site", site, layers)
        count = layers[site].num_heads
        if not all(0 <= head < count for head in chosen or ()):
            raise ValueError(f"heads of {site} are {chosen}, but it has heads 0 to {count - 1}")
        selected = np.isin(np.arange(count), range(count) if chosen is None else chosen)
        edits[site] = functools.partial(_change_heads, selected, change, seed)
    return with_edits(model, edits)


def intervention_effect(
    model: SequenceModel, trace: Trace, heads: Heads, change: str, *, seed: int = 0
) -> dict[str, np.ndarray]:
    """How each of the trace's predictions moves under `intervene`, the earlier tokens being held fixed.

    Returns arrays [T]: the "total_variation" and "kl" between the two distributions over the next token, and
    "changed", whether the likeliest token differs.
    """
    before, after = (
        log_probabilities(each, *trace.model_inputs()) for each in (model, intervene(model, heads, change, seed=seed))
    )
    effect = {
        "total_variation": total_variation(before, after),
        "kl": jnp.sum(jnp.exp(before) * (before - after), axis=-1),
        "changed": jnp.argmax(before, axis=-1) != jnp.argmax(after, axis=-1),
    }
    return jax.device_get(effect)


def _change_heads(selected: np.ndarray, change: str, seed: int, request: Request) -> Request:
    def normalizer(logits: Array, mask: Array | None) -> Array:
        weights = request.normalizer(logits, mask)
        changed: Any = 0
        if change == "permuted":
            changed = _permute(weights, jnp.broadcast_to(True if mask is None else mask, weights.shape), seed)
        elif change != "removed":
            changed = (normalizers.uniform if change == "uniform" else normalizers.hardmax)(logits, mask)
        return jnp.where(selected[None, :, None, None], changed, weights)

    return dataclasses.replace(request, normalizer=normalizer, implementation=None)


def _permute(weights: Array, visible: Array, seed: int) -> Array:
    """Both sorts put the visible keys first: one in a random order, one in their own."""
    shuffled = jnp.argsort(jnp.where(visible, jax.random.uniform(jax.random.key(seed), weights.shape), 2), axis=-1)
    ranks = jnp.argsort(jnp.argsort(~visible, axis=-1, stable=True), axis=-1)
    return jnp.take_along_axis(weights, jnp.take_along_axis(shuffled, ranks, axis=-1), axis=-1)


@jax.jit
def log_probabilities(model: SequenceModel, source: Sequences | None, inputs: Sequences) -> Array:
    """[T,V], for a batch of one."""
    return jax.nn.log_softmax(model(source, inputs)[0])


def total_variation(log_p: Array, log_q: Array) -> Array:
    return jnp.sum(jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)), axis=-1) / 2
