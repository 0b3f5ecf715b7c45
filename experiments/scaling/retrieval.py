"""A toy of one bare attention layer, with nothing around it that could learn in its place."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from attention_jax import attend_single_head, scorers

SIZE, KEYS, CLASSES = 128, 16, 10


def accuracy(scale: Array, seed: Array, steps: int) -> Array:
    """Trains one bare layer to find the key that equals its query, and to name that key's class."""

    def class_logits(kernels: dict[str, Array], rng: Array) -> tuple[Array, Array]:
        key_rng, class_rng = jax.random.split(rng)
        keys = jax.random.normal(key_rng, (16, KEYS, SIZE))
        classes = jax.random.randint(class_rng, keys.shape[:2], 0, CLASSES)
        output, _ = attend_single_head(
            keys @ kernels["query"],
            keys @ kernels["key"],
            kernels["value"][classes],
            scorer=lambda query, key: scorers.scaled_dot(query, key, scale=scale),
        )
        return output[..., :CLASSES], classes

    def loss(kernels: dict[str, Array], rng: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(*class_logits(kernels, rng)).mean()

    def step(state: tuple, rng: Array) -> tuple[tuple, None]:
        kernels, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(kernels, rng), moments)
        return (optax.apply_updates(kernels, updates), moments), None

    start, training, testing = jax.random.split(jax.random.key(seed), 3)
    drawn = jax.random.normal(start, (3, SIZE, SIZE)) * SIZE**-0.5
    kernels, optimizer = dict(zip(("query", "key", "value"), drawn, strict=True)), optax.adam(4e-3)
    (kernels, _), _ = jax.lax.scan(step, (kernels, optimizer.init(kernels)), jax.random.split(training, steps))
    logits, classes = jax.vmap(class_logits, (None, 0))(kernels, jax.random.split(testing, 8))
    return jnp.mean(logits.argmax(axis=-1) == classes)
