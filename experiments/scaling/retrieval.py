"""A toy in which attention has only to look a key up."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from attention_jax import attend_single_head, scorers
from experiments.harness.toys import Kernels, train_bare_layer

SIZE = 128
KEYS = 16
CLASSES = 10


def accuracy(scale: Array, seed: Array, steps: int) -> Array:
    """Trains one bare layer to find the key that equals its query, and to name that key's class."""

    def class_logits(kernels: Kernels, rng: Array) -> tuple[Array, Array]:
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

    def loss(kernels: Kernels, rng: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(*class_logits(kernels, rng)).mean()

    training, testing = jax.random.split(jax.random.key(seed))
    kernels = train_bare_layer(loss, training, size=SIZE, steps=steps)
    logits, classes = jax.vmap(class_logits, (None, 0))(kernels, jax.random.split(testing, 8))
    return jnp.mean(logits.argmax(axis=-1) == classes)
