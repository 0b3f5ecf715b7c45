"""A model in training, on its devices."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from attention_jax import models
from attention_jax.data.batches import Batch
from attention_jax.training import step as steps
from attention_jax.training.config import Config
from attention_jax.training.devices import Devices
from attention_jax.training.loss import summed_loss


class Learner:
    """Holds the training state as a flat list, since taking a module tree apart at every step is slow."""

    _structure: Any

    def __init__(self, config: Config, vocab_size: int, devices: Devices):
        self._config, self._devices = config, devices
        model = models.build(config.model, vocab_size=vocab_size, seed=config.training.seed)
        self.state = steps.initial_state(model, config)

    @property
    def state(self) -> steps.TrainState:
        """A copy on the host."""
        return self._structure.unflatten([np.array(leaf) for leaf in self._leaves])

    @state.setter
    def state(self, state: steps.TrainState) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._leaves = self._devices.replicate(leaves)

    def step(self, batch: Batch, step: int, *, probed: bool) -> steps.StepResult:
        """Starts a step and returns at once; reading the result waits for it."""
        training = self._config.training
        # With the seed and the rate as arguments, runs that differ in nothing else share their compiled code.
        config = dataclasses.replace(self._config, training=dataclasses.replace(training, seed=0, learning_rate=1))
        compiled = _compile_step(config, self._structure, self._devices.replicated, probed)
        batch = self._devices.shard(batch, training.accumulate)
        scalars = np.int32(step), np.uint32(training.seed), np.float32(training.learning_rate)
        self._leaves, result = compiled(self._leaves, batch, *scalars)
        return result

    def mean_loss(self, batches: Iterable[Batch]) -> float:
        """The negative log-likelihood per target token, without dropout."""
        model, total, tokens = self._model(), 0.0, 0
        for batch in batches:
            total += float(_summed_loss(model, self._devices.shard(batch))[1])
            tokens += int(batch.target.is_real.sum())
        return total / tokens

    def examine_step(self, batch: Batch, step: int) -> Iterator[steps.Examination]:
        """What the probes see in each part of that step, with the present parameters."""
        training = self._config.training
        examine = jax.jit(
            functools.partial(steps.examine_step, config=self._config), out_shardings=self._devices.replicated
        )
        arguments = self._model(), self._devices.shard(batch, training.accumulate), step, np.uint32(training.seed)
        return (jax.device_get(examine(*arguments, part)) for part in range(training.accumulate))

    def examine_validation(self, batches: Iterable[Batch]) -> Iterator[steps.Examination]:
        examine = jax.jit(steps.examine_validation, out_shardings=self._devices.replicated)
        return (jax.device_get(examine(self._model(), self._devices.shard(batch))) for batch in batches)

    def _model(self) -> models.SequenceModel:
        return self._structure.unflatten(self._leaves).model


_summed_loss = jax.jit(summed_loss)


@functools.lru_cache(maxsize=8)
def _compile_step(config: Config, structure: Any, replicated: jax.sharding.Sharding, probed: bool) -> Any:
    def train_step(leaves: list, *args: Any) -> tuple[list, steps.StepResult]:
        state, result = steps.train_step(structure.unflatten(leaves), *args, config=config, probed=probed)
        return jax.tree.leaves(state), result

    return jax.jit(train_step, donate_argnums=0, out_shardings=replicated)
