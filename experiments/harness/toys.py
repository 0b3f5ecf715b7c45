"""Training one bare attention layer, with nothing around it that could learn in its place."""

from collections.abc import Callable

import jax
import optax
from jax import Array

Kernels = dict[str, Array]


def train_bare_layer(loss: Callable[[Kernels, Array], Array], rng: Array, *, size: int, steps: int) -> Kernels:
    """Returns square "query", "key" and "value" kernels, trained with Adam at 0.004.

    `loss` takes the kernels and a random key, from which it draws a new batch.
    """
    init_rng, batch_rng = jax.random.split(rng)
    drawn = jax.random.normal(init_rng, (3, size, size)) * size**-0.5
    optimizer = optax.adam(4e-3)
    kernels = dict(zip(("query", "key", "value"), drawn, strict=True))

    def step(state: tuple, rng: Array) -> tuple[tuple, None]:
        kernels, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(kernels, rng), moments)
        return (optax.apply_updates(kernels, updates), moments), None

    (trained, _), _ = jax.lax.scan(step, (kernels, optimizer.init(kernels)), jax.random.split(batch_rng, steps))
    return trained
