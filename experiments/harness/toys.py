"""Training one bare attention layer, with nothing around it that could learn in its place."""

from collections.abc import Callable

import jax
import optax
from jax import Array

Kernels = dict[str, Array]


def train_bare_layer(loss: Callable[[Kernels, Array], Array], rng: Array, *, size: int, steps: int) -> Kernels:
    """Square "query", "key" and "value" kernels, after Adam at 0.004. `loss` draws a new batch from each `rng`."""
    start, batches = jax.random.split(rng)
    drawn, optimizer = jax.random.normal(start, (3, size, size)) * size**-0.5, optax.adam(4e-3)
    kernels = dict(zip(("query", "key", "value"), drawn, strict=True))

    def step(state: tuple, rng: Array) -> tuple[tuple, None]:
        kernels, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(kernels, rng), moments)
        return (optax.apply_updates(kernels, updates), moments), None

    return jax.lax.scan(step, (kernels, optimizer.init(kernels)), jax.random.split(batches, steps))[0][0]
