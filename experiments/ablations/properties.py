"""What scorers and normalizers do to random inputs. Nothing is trained."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from attention_jax import attend, normalizers, scorers
from experiments.harness.table import Row

SIZE = 64
Scorer = Callable[..., jax.Array]


def every_scorer(query_size: int, key_size: int) -> dict[str, Scorer]:
    """Returns each scorer for one head, with random parameters that fit these sizes."""
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    kernels = {"query_kernel": draw((1, query_size, SIZE)), "key_kernel": draw((1, key_size, SIZE))}
    return {
        "dot": scorers.dot,
        "scaled_dot": scorers.scaled_dot,
        "cosine": scorers.cosine,
        "general": functools.partial(scorers.general, kernel=draw((1, query_size, key_size))),
        "additive": functools.partial(scorers.additive, vector=draw((1, SIZE)), **kernels),
    }


def gaussian(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def unequal_sizes() -> list[Row]:
    def accepts(scorer: Scorer) -> bool:
        try:
            jax.eval_shape(scorer, gaussian(2, 1, 3), gaussian(2, 1, 5))
        except ValueError:
            return False
        return True

    return [{"scorer": name, "accepts": accepts(scorer)} for name, scorer in every_scorer(3, 5).items()]


def context_sizes() -> list[Row]:
    """Measures the root mean square of the context, for values of mean 0 and of mean 1."""

    @jax.jit
    def sizes(query: jax.Array, key: jax.Array, value: jax.Array) -> dict[tuple[str, int], jax.Array]:
        return {
            (name, mean): jnp.sqrt(jnp.mean(attend(query, key, value + mean, normalizer=normalizer).output ** 2))
            for name, normalizer in (("softmax", normalizers.softmax), ("none", normalizers.identity))
            for mean in (0, 1)
        }

    query, key, value = gaussian(3, 16, 1024, 1, SIZE)
    return [
        {"normalizer": name, "value_mean": mean, "length": length, "size": size}
        for length in (4, 16, 64, 256, 1024)
        for (name, mean), size in sizes(query[:, :16], key[:, :length], value[:, :length]).items()
    ]


def scorer_gradients() -> list[Row]:
    *inputs, upstream = gaussian(4, 8, 64, 1, SIZE)

    def norms(name: str) -> Row:
        def loss(*arrays: jax.Array) -> jax.Array:
            return jnp.sum(attend(*arrays, normalizer=getattr(normalizers, name)).output * upstream)

        gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(*inputs)
        return dict(zip(("query", "key", "value"), map(np.linalg.norm, gradients), strict=True))

    return [{"normalizer": name} | norms(name) for name in ("softmax", "hardmax", "straight_through")]
