"""Two tests of whether attention weights explain a prediction (Jain and Wallace 2019)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from attention_jax._core.call import AttentionCall
from attention_jax._core.io.progress import progress_bar
from attention_jax._lab.analysis.interventions import log_probabilities, total_variation, with_edits
from attention_jax._lab.analysis.tracing import Trace
from attention_jax._models.decoding.precision import full_precision
from attention_jax._probe.sites import find_sites
from attention_jax.errors import check_choice
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.probes import attention_maps

_LEARNING_RATE = 0.1
# The weight of a change in the predictions, against the divergence that the search maximizes.
_CHANGE_PENALTY = 20.0


@full_precision()
def importance(
    model: SequenceModel, trace: Trace, *, layer: int | None = -1, head: int | None = None
) -> dict[str, Float[np.ndarray, "..."]]:
    """Compares cross-attention with two other measures of how much each prediction depends on each source token.

    For a decoder-only model, self-attention and the earlier tokens take their place. For an encoder alone, they
    are self-attention and the other tokens.

    Args:
        model: The model that made the trace.
        trace: The sentence and its attention.
        layer: The layer whose attention is compared, or None for the mean over layers.
        head: The head whose attention is compared, or None for the mean over heads.

    Returns:
        - "attention" [T,S], of the chosen layer and head;
        - "gradient" [T,S]: the norm of the gradient of the likeliest token's log-probability at each embedding;
        - "leave_one_out" [T,S]: the total variation by which the prediction moves when the token is hidden;
        - "gradient_correlation" and "leave_one_out_correlation" [T]: Kendall's τ with the attention, NaN if undefined.

    References:
        Jain and Wallace 2019, https://arxiv.org/abs/1902.10186
    """
    from scipy.stats import kendalltau  # It is imported here because that is slow.

    source, inputs = trace.model_inputs()
    kind = "decoder" if source is None else "encoder" if inputs is None else "cross"
    attention = trace.weights(kind, layer, head)
    result = {"attention": attention, **jax.device_get(_sensitivities(model, source, inputs))}
    # In self-attention a token's own key is left out, since the residual stream carries that token anyway.
    queries, keys = np.indices(attention.shape)
    compared = {"decoder": keys < queries, "encoder": keys != queries, "cross": keys >= 0}[kind]
    for name in ("gradient", "leave_one_out"):
        rows = zip(attention, result[name], compared, strict=True)
        taus = [kendalltau(a[keys], b[keys]).statistic if keys.sum() > 1 else np.nan for a, b, keys in rows]
        result[f"{name}_correlation"] = np.array(taus)
    return result


@full_precision()
def adversarial_weights(
    model: SequenceModel, trace: Trace, site: str, *, tolerance: float = 0.05, steps: int = 200, seed: int = 0
) -> dict[str, Float[np.ndarray, "..."]]:
    """Searches for weights at one site that are far from the model's own, yet keep its predictions.

    Gradient ascent on a bias added to the site's logits maximizes the Jensen-Shannon divergence between the two sets
    of weights. A candidate is valid only if no likeliest token changes and the predictions stay within `tolerance`.

    Args:
        model: The model that made the trace.
        trace: The sentence.
        site: The attention layer to change, such as "decoder.blocks.0.cross_attention".
        tolerance: The most total variation by which any next-token distribution may move.
        steps: The number of steps of gradient ascent.
        seed: Seeds the bias from which the search starts.

    Returns:
        The "original" and the best valid "weights" [N,T,S], their "divergence" [N,T] in nats (at most ln 2), and the
        predictions' "total_variation" [T]. If no candidate is valid, the weights are the original ones.

    References:
        Jain and Wallace 2019, https://arxiv.org/abs/1902.10186
    """
    check_choice("site", site, find_sites(model))
    source, inputs = trace.model_inputs()

    def run(model: SequenceModel) -> tuple[Array, dict[str, Array]]:
        return attention_maps(log_probabilities)(model, source, inputs)

    reference, maps = jax.jit(run)(model)
    original = maps[site]
    likeliest = jnp.argmax(reference, axis=-1)
    optimizer = optax.adam(_LEARNING_RATE)

    def objective(bias: Array, model: SequenceModel) -> tuple[Array, tuple[Array, dict[str, Array]]]:
        def add_bias(call: AttentionCall) -> AttentionCall:
            # A recurrent decoder makes a call for each position.
            assert call.caller is not None and call.caller.positions is not None
            rows = bias[:, :, call.caller.positions[0]]
            return call.replace(bias=rows if call.bias is None else rows + call.bias)

        predicted, maps = run(with_edits(model, {site: add_bias}))
        moved = total_variation(reference, predicted)
        divergence = _jensen_shannon(original, maps[site])
        is_valid = jnp.all((moved <= tolerance) & (jnp.argmax(predicted, axis=-1) == likeliest))
        # The penalty starts a little inside the tolerance, so that most of the candidates are valid.
        loss = _CHANGE_PENALTY * jnp.mean(jax.nn.relu(moved - 0.7 * tolerance)) - jnp.mean(divergence)
        return loss, (is_valid, {"weights": maps[site][0], "divergence": divergence[0], "total_variation": moved})

    @jax.jit
    def step(bias: Array, state: Any, model: SequenceModel) -> tuple[Any, Any, Any]:
        gradient, candidate = jax.grad(objective, has_aux=True)(bias, model)
        update, state = optimizer.update(gradient, state)
        return optax.apply_updates(bias, update), state, candidate

    # The divergence has no gradient at the original weights, so the search starts a little away from them.
    bias = 0.1 * jax.random.normal(jax.random.key(seed), original.shape)
    state = optimizer.init(bias)
    zeros = np.zeros(original.shape[1:3], np.float32)
    best = {"weights": np.asarray(original[0]), "divergence": zeros, "total_variation": zeros[0]}
    with progress_bar("Searching", steps, "step") as bar:
        for _ in range(steps):
            bias, state, (is_valid, candidate) = step(bias, state, model)
            if is_valid and candidate["divergence"].mean() > best["divergence"].mean():
                best = jax.device_get(candidate)
            bar.update()
    return best | {"original": np.asarray(original[0])}


@jax.jit
def _sensitivities(model: SequenceModel, source: Sequences | None, inputs: Sequences | None) -> dict[str, Array]:
    """Returns the "gradient" and "leave_one_out" measures of `importance`."""
    context = inputs if source is None else source
    assert context is not None

    def predict(**changes: Array) -> Array:
        changed = context._replace(**changes)
        return log_probabilities(model, None, changed) if source is None else log_probabilities(model, changed, inputs)

    zeros = jnp.zeros((*context.ids.shape, model.config.embedding_size))
    likeliest, pull_back = jax.vjp(lambda x: jnp.max(predict(perturbation=x), axis=-1), zeros)
    gradient = jax.lax.map(lambda row: jnp.linalg.norm(pull_back(row)[0][0], axis=-1), jnp.eye(len(likeliest)))
    whole = predict()
    all_but_one = ~jnp.eye(context.ids.shape[1], dtype=bool)
    moved = jax.lax.map(lambda kept: total_variation(whole, predict(is_real=kept[None])), all_but_one)
    return {"gradient": gradient, "leave_one_out": moved.T}


def _jensen_shannon(p: Array, q: Array) -> Array:
    """Returns the divergence of each pair of rows, in nats. Rows are first scaled to sum to one."""
    p, q = (x / jnp.maximum(jnp.sum(x, axis=-1, keepdims=True), 1e-12) + 1e-12 for x in (p, q))
    return jnp.sum(p * jnp.log(2 * p / (p + q)) + q * jnp.log(2 * q / (p + q)), axis=-1) / 2
