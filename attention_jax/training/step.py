"""One update of the parameters, with or without probes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from attention_jax import probes
from attention_jax.config.schema import Config, TrainingConfig
from attention_jax.data.batches import Batch
from attention_jax.models import SequenceModel
from attention_jax.probes.gradients import with_projection_norms
from attention_jax.training import optimizer as optimizers
from attention_jax.training.loss import summed_loss


class TrainState(NamedTuple):
    """Once a step is not finite, `healthy` turns false and nothing changes any more."""

    model: SequenceModel
    optimizer: Any
    healthy: Array


class StepResult(NamedTuple):
    """`loss` is the negative log-likelihood summed over `tokens`, without label smoothing."""

    loss: Array
    tokens: Array
    gradient_norm: Array
    learning_rate: Array
    healthy: Array
    attention: dict[str, dict[str, Array]]


class Examination(NamedTuple):
    """What the probes see in one part of a step's batch, or in a validation batch."""

    loss: Array
    gradient_norm: Array
    attention: dict[str, dict[str, Array]]


def initial_state(model: SequenceModel, config: Config) -> TrainState:
    optimizer = optimizers.optimizer(config.training, config.training.learning_rate)
    return TrainState(model, optimizer.init(model), jnp.array(True))


def train_step(
    state: TrainState, batch: Batch, step: Array, seed: Array, peak_rate: Array, *, config: Config, probed: bool
) -> tuple[TrainState, StepResult]:
    """`step` counts from 1. With accumulation, the probes see the batch's first part."""
    settings, threshold = config.training, config.model.attention.qk_clip
    tokens = jnp.sum(batch.target.is_real)
    objective = functools.partial(_objective, settings, tokens)
    plain = functools.partial(jax.value_and_grad(objective, has_aux=True), state.model)
    parts, rngs = _parts(batch, step, seed, settings.accumulate)
    first, attention = jax.tree.map(lambda x: x[0], (parts, rngs)), dict[str, Any]()
    if (probed or threshold) and config.model.has_attention:
        *total, attention = probes.value_and_grad(objective, has_aux=True)(state.model, *first)
    else:
        total = list(plain(*first))
    if settings.accumulate > 1:
        rest = jax.tree.map(lambda x: x[1:], (parts, rngs))
        total, _ = jax.lax.scan(lambda sums, part: (jax.tree.map(jnp.add, sums, list(plain(*part))), None), total, rest)
    (_, loss), gradients = total

    optimizer = optimizers.optimizer(settings, peak_rate)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.model)
    model = optax.apply_updates(state.model, updates)
    if threshold:
        model = optimizers.qk_clip(model, {site: head["max_logit"] for site, head in attention.items()}, threshold)
    if probed:
        attention = with_projection_norms(with_projection_norms(attention, updates, "update"), state.model, "norm")
    gradient_norm = optax.tree.norm(gradients)
    healthy = state.healthy & jnp.isfinite(loss) & jnp.isfinite(gradient_norm)
    model, optimizer_state = jax.tree.map(functools.partial(jnp.where, healthy), (model, optimizer_state), state[:2])
    rate = jnp.asarray(optimizers.schedule(settings, peak_rate)(step - 1))
    result = StepResult(loss, tokens, gradient_norm, rate, healthy, attention if probed else {})
    return TrainState(model, optimizer_state, healthy), result


def examine_step(
    model: SequenceModel, batch: Batch, step: Array, seed: Array, part: Array, *, config: Config
) -> Examination:
    """Repeats one part of a step under the probes, with its dropout and its precision, and changes nothing."""
    objective = functools.partial(_objective, config.training, jnp.sum(batch.target.is_real))
    arguments = jax.tree.map(lambda x: x[part], _parts(batch, step, seed, config.training.accumulate))
    if config.model.has_attention:
        (loss, _), gradients, attention = probes.value_and_grad(objective, has_aux=True)(model, *arguments)
    else:
        ((loss, _), gradients), attention = jax.value_and_grad(objective, has_aux=True)(model, *arguments), {}
    return Examination(loss, optax.tree.norm(gradients), attention)


def examine_validation(model: SequenceModel, batch: Batch) -> Examination:
    if model.config.has_attention:
        (_, loss), attention = probes.observe(summed_loss)(model, batch)
    else:
        (_, loss), attention = summed_loss(model, batch), {}
    return Examination(loss, jnp.zeros(()), attention)


def _objective(
    settings: TrainingConfig, tokens: Array, model: SequenceModel, part: Batch, rng: Array
) -> tuple[Array, Array]:
    model = jax.tree.map(lambda x: x.astype(settings.dtype), model)
    smoothed, likelihood = summed_loss(model, part, smoothing=settings.label_smoothing, rng=rng)
    return smoothed / tokens, likelihood


def _parts(batch: Batch, step: Array, seed: Array, count: int) -> tuple[Batch, Array]:
    """The parts to accumulate over, and the dropout key of each."""
    # Every n-th row makes a part, so that each part is spread over all devices.
    parts = jax.tree.map(lambda x: x.reshape(-1, count, x.shape[-1]).swapaxes(0, 1), batch)
    return parts, jax.random.split(jax.random.fold_in(jax.random.key(seed + 1), step), count)
