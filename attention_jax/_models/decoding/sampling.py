"""Drawing the next token at random, with a temperature, top-k and top-p."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax.errors import InputError


class Sampler(NamedTuple):
    """How one sample is drawn. In a search, each field has a row for each sample.

    The fields are arrays, so that other values need no new program. A filter that is None is not compiled at all.
    """

    key: Any  # The two words of a Threefry key.
    temperature: Any
    top_k: Any
    top_p: Any

    @classmethod
    def checked(cls, seed: int, temperature: float, top_k: int | None, top_p: float) -> "Sampler":
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be at least 0, got {temperature}")
        if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k >= 1):
            raise InputError(f"top_k must be a whole number of at least 1, got {top_k}")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, got {top_p}")
        if not (isinstance(seed, numbers.Integral) and seed >= 0):
            raise InputError(f"seed must be a whole number of at least 0, got {seed!r}")
        # Each value is held within float32's range. Beyond these bounds the samples would not change.
        return cls(
            key=_key(seed),
            temperature=np.float32(np.clip(temperature, 1e-30, 1e30)),
            top_k=None if top_k is None else np.float32(min(top_k, 2**31)),
            top_p=None if top_p == 1 else np.float32(max(top_p, 1e-30)),
        )

    def given(self, *values: int) -> "Sampler":
        """Returns a sampler whose random numbers depend only on this one's and on `values`."""
        return self._replace(key=_key(*self.key, *values))


def draw(sampler: Sampler, logits: Array, step: Array) -> Array:
    """Returns one token for one row of logits. The temperature acts first, then top-k, and then top-p."""
    scaled = (logits - jnp.max(logits)) / sampler.temperature
    if sampler.top_k is not None:
        # The logits are ranked and not their exponentials, which a high temperature would round to one value.
        scaled = jnp.where(_is_among_largest(logits, jnp.ones_like(logits), sampler.top_k), scaled, -jnp.inf)
    if sampler.top_p is not None:
        weights = jnp.exp(scaled)
        scaled = jnp.where(_is_among_largest(logits, weights, sampler.top_p * jnp.sum(weights)), scaled, -jnp.inf)
    key = jax.random.wrap_key_data(sampler.key, impl="threefry2x32")
    return jax.random.categorical(jax.random.fold_in(key, step), scaled)


def _is_among_largest(values: Array, weights: Array, needed: Array) -> Array:
    """Marks the fewest of the largest float32 values whose weights add up to `needed`, and any that tie with them.

    It finds the threshold one bit at a time, because on a CPU sorting a vocabulary costs more than the model's step.
    """
    bits = jax.lax.bitcast_convert_type(jnp.where(values == 0, 0, values), jnp.uint32)
    sign = jnp.uint32(2**31)
    # These integers are in the order of the floats.
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)

    def try_bit(index: Array, threshold: Array) -> Array:
        higher = threshold | (sign >> index.astype(jnp.uint32))
        return jnp.where(jnp.sum(jnp.where(ranks >= higher, weights, 0)) >= needed, higher, threshold)

    return ranks >= jax.lax.fori_loop(jnp.int32(0), jnp.int32(32), try_bit, jnp.uint32(0))


def _key(*values: int) -> np.ndarray:
    return np.random.SeedSequence(values).generate_state(2)
