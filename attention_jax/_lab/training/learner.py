"""Holds the training state on the devices, and runs the compiled steps on it. It knows nothing of files.

`Devices` places arrays on the devices of all processes, and `Learner` holds the parameters and the optimizer's state.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from attention_jax import models
from attention_jax._lab.config.schema import Config, with_training
from attention_jax._lab.data.batches import Batch
from attention_jax._lab.training import step as steps
from attention_jax._lab.training.loss import summed_loss


class Devices:
    """All devices of all processes. Each process builds the same whole batch, and keeps its own share."""

    def __init__(self) -> None:
        # A plain Mesh has automatic axes, which let the compiler place gathers and reshapes.
        mesh = Mesh(np.array(jax.devices()), ("rows",))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._by_rows = NamedSharding(mesh, PartitionSpec("rows"))

    def replicate(self, tree: Any) -> Any:
        """Puts a copy of each array on every device."""
        return jax.tree.map(lambda x: _place(np.asarray(x), self.replicated), tree)

    def shard(self, batch: Batch, parts: int = 1) -> Batch:
        """Splits the rows among the devices, after adding empty ones until each device's share divides into `parts`.

        Empty rows change no result.
        """
        extra = -len(batch.target.ids) % (jax.device_count() * parts)
        if extra:
            batch = jax.tree.map(lambda x: np.pad(x, ((0, extra), (0, 0))), batch)
        return batch if jax.device_count() == 1 else jax.tree.map(lambda x: _place(x, self._by_rows), batch)


def _place(x: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


class Learner:
    """The training state on the devices, and the compiled functions that use it.

    The state is held as a flat list, since flattening a module tree at every step is slow.
    """

    _structure: Any

    def __init__(self, config: Config, vocab_size: int, devices: Devices):
        self._config = config
        self._devices = devices
        model = models.build(config.model, vocab_size=vocab_size, seed=config.training.seed)
        self.state = steps.initial_state(model, config)

    @property
    def state(self) -> steps.TrainState:
        """A copy of the state on the host."""
        return self._structure.unflatten([np.array(leaf) for leaf in self._leaves])

    @state.setter
    def state(self, state: steps.TrainState) -> None:
        leaves, self._structure = jax.tree.flatten(state)
        self._leaves = self._devices.replicate(leaves)

    def step(self, batch: Batch, step: int, *, probed: bool) -> steps.StepResult:
        """Starts a step and returns at once. Reading the result waits for the step."""
        training = self._config.training
        compiled = _compile_step(compilation_key(self._config), self._structure, self._devices.replicated, probed)
        batch = self._devices.shard(batch, training.accumulate)
        self._leaves, result = compiled(
            self._leaves, batch, np.int32(step), np.uint32(training.seed), np.float32(training.learning_rate)
        )
        return result

    def mean_loss(self, batches: Iterable[Batch], after_each: Callable[[], object] = lambda: None) -> float:
        """Returns the negative log-likelihood per target token, without dropout."""
        model = self._model()
        total = 0.0
        tokens = 0
        for batch in batches:
            _, loss = _summed_loss(model, self._devices.shard(batch))
            total += float(loss)
            tokens += int(batch.target.is_real.sum())
            after_each()
        return total / tokens

    def examine_step(self, batch: Batch, step: int) -> Iterator[steps.Examination]:
        """Yields what the probes see in each part of that step, with the present parameters."""
        training = self._config.training
        examine = jax.jit(
            functools.partial(steps.examine_step, config=self._config), out_shardings=self._devices.replicated
        )
        model = self._model()
        batch = self._devices.shard(batch, training.accumulate)
        seed = np.uint32(training.seed)
        return (jax.device_get(examine(model, batch, step, seed, part)) for part in range(training.accumulate))

    def examine_validation(self, batches: Iterable[Batch]) -> Iterator[steps.Examination]:
        """Yields what the probes see in the forward pass of each batch."""
        examine = jax.jit(steps.examine_validation, out_shardings=self._devices.replicated)
        return (jax.device_get(examine(self._model(), self._devices.shard(batch))) for batch in batches)

    def _model(self) -> models.SequenceModel:
        return self._structure.unflatten(self._leaves).model


def compilation_key(config: Config) -> Config:
    """The seed and the rate are the step's arguments, so runs that differ in nothing else share compiled code."""
    return with_training(config, seed=0, learning_rate=1)


_summed_loss = jax.jit(summed_loss)


@functools.lru_cache(maxsize=8)
def _compile_step(config: Config, structure: Any, replicated: jax.sharding.Sharding, probed: bool) -> Any:
    def train_step(leaves: list, *args: Any) -> tuple[list, steps.StepResult]:
        state, result = steps.train_step(structure.unflatten(leaves), *args, config=config, probed=probed)
        return jax.tree.leaves(state), result

    return jax.jit(train_step, donate_argnums=0, out_shardings=replicated)
