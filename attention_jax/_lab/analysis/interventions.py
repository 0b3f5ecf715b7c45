"""Changing chosen heads' weights, to see whether the output depends on them.

`intervene` makes the changed model, and `intervention_effect` measures how far its predictions move. The tests in
`faithfulness` compare predictions in the same way, with `log_probabilities` and `total_variation`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Shaped

from attention_jax import normalizers
from attention_jax._core.call import AttentionCall, CallResult
from attention_jax._core.interception import Handler
from attention_jax._lab.analysis.tracing import Trace
from attention_jax._models.decoding.precision import full_precision
from attention_jax._probe.sites import find_sites
from attention_jax.errors import check_choice
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences

# {site: its heads, or None for all of them}
Heads = Mapping[str, Sequence[int] | None]
_CHANGES = ("uniform", "permuted", "hard", "removed")


def intervene(model: SequenceModel, heads: Heads, change: str, *, seed: int = 0) -> SequenceModel:
    """Replaces the weights of chosen heads. Weight moves only among the keys that a query may see.

    Args:
        model: The model, which is not changed.
        heads: {site: the numbers of the heads to change, or None for all of its heads}.
        change: "uniform" spreads each row's weight evenly, "permuted" shuffles it among the keys, "hard" puts it all
            on the largest logit, and "removed" makes it zero.
        seed: Seeds the shuffle of "permuted".

    Returns:
        A copy of the model, which can be decoded, traced and probed like any other.

    Example:
        >>> import jax
        >>> from attention_jax import analysis, models, probes
        >>> from attention_jax.nn import Sequences
        >>> config = models.ModelConfig(width=8, mlp_dim=8, num_heads=2, encoder_layers=0, decoder_layers=1)
        >>> site = "decoder.blocks.0.self_attention"
        >>> changed = analysis.intervene(models.build(config, vocab_size=10), {site: [1]}, "uniform")
        >>> run = probes.attention_maps(lambda model: model(None, Sequences.pad([[3, 4, 5, 6]])))
        >>> logits, maps = jax.jit(run)(changed)
        >>> maps[site][0, 1, -1].tolist()
        [0.25, 0.25, 0.25, 0.25]
    """
    check_choice("change", change, _CHANGES)
    layers = find_sites(model)
    edits = {}
    for site, chosen in heads.items():
        check_choice("site", site, layers)
        count = layers[site].num_heads
        if not all(0 <= head < count for head in chosen or ()):
            raise ValueError(f"heads of {site} are {chosen}, but it has heads 0 to {count - 1}")
        selected = np.isin(np.arange(count), range(count) if chosen is None else chosen)
        edits[site] = functools.partial(_change_heads, selected, change, seed)
    return with_edits(model, edits)


@full_precision()
def intervention_effect(
    model: SequenceModel, trace: Trace, heads: Heads, change: str, *, seed: int = 0
) -> dict[str, Shaped[np.ndarray, " T"]]:
    """Measures how each of a trace's predictions moves under `intervene`, with the earlier tokens held fixed.

    An encoder alone predicts the token in each place. For the distributions p and q, before and after the change:

        total variation = ½ Σ |p - q|,    KL = Σ p log(p / q)

    Args:
        model: The model that made the trace.
        trace: The sentence.
        heads: As in `intervene`.
        change: As in `intervene`.
        seed: As in `intervene`.

    Returns:
        For each prediction its "total_variation", its "kl" in nats, and whether its likeliest token "changed".
    """
    changed_model = intervene(model, heads, change, seed=seed)
    before = log_probabilities(model, *trace.model_inputs())
    after = log_probabilities(changed_model, *trace.model_inputs())
    effect = {
        "total_variation": total_variation(before, after),
        "kl": jnp.sum(jnp.exp(before) * (before - after), axis=-1),
        "changed": jnp.argmax(before, axis=-1) != jnp.argmax(after, axis=-1),
    }
    return jax.device_get(effect)


@jax.jit
def log_probabilities(model: SequenceModel, source: Sequences | None, inputs: Sequences | None) -> Array:
    """Returns the log-probabilities [T,V] of each predicted token, for a batch of one sentence."""
    return jax.nn.log_softmax(model(source, inputs)[0])


def total_variation(log_p: Array, log_q: Array) -> Array:
    """Returns ½ Σ |p - q| over the last axis."""
    return jnp.sum(jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)), axis=-1) / 2


def with_edits(model: SequenceModel, edits: Mapping[str, Callable[[AttentionCall], AttentionCall]]) -> SequenceModel:
    """Returns a copy of the model in which the layers at these sites change each call before they make it."""
    copy = nnx.clone(model)
    layers = find_sites(copy)
    for site, edit in edits.items():
        layers[site].handler = functools.partial(_run_edited, layers[site].handler, edit)
    return copy


def _run_edited(handler: Handler, edit: Callable[[AttentionCall], AttentionCall], call: AttentionCall) -> CallResult:
    return handler(edit(call))


def _change_heads(selected: np.ndarray, change: str, seed: int, call: AttentionCall) -> AttentionCall:
    """Returns the call with a normalizer that changes the weights of the heads that `selected` [N] marks."""

    def normalizer(logits: Array, mask: Array | None) -> Array:
        weights = call.normalize(logits, mask)
        changed: Any = 0
        if change == "permuted":
            changed = _permute(weights, jnp.broadcast_to(True if mask is None else mask, weights.shape), seed)
        elif change != "removed":
            changed = (normalizers.uniform if change == "uniform" else normalizers.hardmax)(logits, mask)
        return jnp.where(selected[None, :, None, None], changed, weights)

    return call.replace(normalizer=normalizer, implementation=None)


def _permute(weights: Array, visible: Array, seed: int) -> Array:
    """Shuffles each row's weights among its visible keys."""
    # Both sorts put the visible keys first: the first in a random order, and the second in their own.
    shuffled = jnp.argsort(jnp.where(visible, jax.random.uniform(jax.random.key(seed), weights.shape), 2), axis=-1)
    ranks = jnp.argsort(jnp.argsort(~visible, axis=-1, stable=True), axis=-1)
    return jnp.take_along_axis(weights, jnp.take_along_axis(shuffled, ranks, axis=-1), axis=-1)
