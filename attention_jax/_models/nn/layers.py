"""The small layers around attention: projections, norms, table look-ups and dropout."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.conventions import widen


class Dense(nnx.Module):
    """xW + b, with W drawn at standard deviation gain/√fan-in. With `sigma_reparam`, γW/σ(W) replaces W."""

    def __init__(
        self,
        in_dim: int,
        out_dim: int,
        *,
        use_bias: bool = False,
        gain: float = 1.0,
        sigma_reparam: bool = False,
        rngs: nnx.Rngs,
    ):
        self.kernel = normal_param((in_dim, out_dim), gain / math.sqrt(in_dim), rngs)
        self.bias = nnx.Param(jnp.zeros(out_dim)) if use_bias else None
        self.gamma = nnx.Param(jnp.ones(())) if sigma_reparam else None

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...]
        if self.gamma is not None:
            kernel = kernel * (self.gamma[...] / spectral_norm(kernel)).astype(kernel.dtype)
        rows = _as_rows(x)
        *row_axes, input_axes = meshes.explicit_axes(rows)
        # A product that sums over a sharded axis must be told how to shard its result.
        sharding = None if input_axes is None else meshes.out_sharding(rows, *row_axes, None)
        y = jnp.matmul(rows, kernel, out_sharding=sharding)
        if self.bias is not None:
            y += _for_each_row(self.bias, y)
        return y.reshape(*x.shape[:-1], kernel.shape[-1])


class Norm(nnx.Module):
    """Layer normalization (Ba et al. 2016), or with `rms` its uncentered form (Zhang and Sennrich 2019)."""

    def __init__(self, size: int, *, rms: bool = False, epsilon: float = 1e-6, gain: float = 1.0):
        self.scale = nnx.Param(jnp.full(size, gain, float))
        self.bias = None if rms else nnx.Param(jnp.zeros(size))
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        y = _as_rows(widen(x))
        if self.bias is not None:
            y -= jnp.mean(y, axis=-1, keepdims=True)
        y = y * jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + self.epsilon) * _for_each_row(self.scale, y)
        if self.bias is not None:
            y += _for_each_row(self.bias, y)
        return y.reshape(x.shape).astype(x.dtype)


def _as_rows(x: Array) -> Array:
    """Merges the leading axes, unless `x` may be sharded: the compiler could then gather the merged axis."""
    # Without the merging, the default Transformer's gradient takes 1.06 times the CPU time, for 48×20 tokens.
    return x if meshes.may_be_sharded(x) else x.reshape(-1, x.shape[-1])


def _for_each_row(vector: nnx.Param, rows: Array) -> Array:
    """Gives the vector the rank of the rows, so that it broadcasts even where rank promotion is forbidden."""
    return jnp.expand_dims(vector[...], range(rows.ndim - 1))


def normal_param(shape: tuple[int, ...], std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape))


def look_up(table: nnx.Param, indices: Array) -> Array:
    """Returns the table's rows at the indices. An index outside the table gives NaN, never another row."""
    return _rows_at(table[...], jnp.asarray(indices))


@jax.custom_jvp
def _rows_at(table: Array, indices: Array) -> Array:
    return _gather(table, indices, jnp.nan)


@_rows_at.defjvp
def _rows_at_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Sums a row's gradient in float32. In bfloat16, the sum for a common token would soon stop growing."""
    table, indices = primals
    return _rows_at(table, indices), _gather(widen(tangents[0]), indices, 0).astype(table.dtype)


def _gather(table: Array, indices: Array, outside: float) -> Array:
    sharding = meshes.out_sharding(indices, *meshes.explicit_axes(indices), None)
    return table.at[indices].get(mode="fill", fill_value=outside, wrap_negative_indices=False, out_sharding=sharding)


def spectral_norm(kernel: Array) -> Array:
    """Estimates the largest singular value by power iteration.

    Squaring WᵀW seven times takes 128 steps of the iteration, so no vector has to be stored between calls.
    """
    # With its gradient, `jnp.linalg.norm(kernel, 2)` takes over 5 times the CPU time for a 128×128 or 256×256 kernel.
    kernel = meshes.resharded(widen(kernel))
    gram = jax.lax.stop_gradient(kernel.T @ kernel)
    for _ in range(7):
        gram = gram / jnp.max(jnp.abs(gram))
        gram = gram @ gram
    direction = gram[jnp.argmax(jnp.diagonal(gram))]
    return jnp.linalg.norm(kernel @ direction) / jnp.linalg.norm(direction)


def split_rng(rng: Array | None, count: int) -> list[Array | None]:
    """Splits a key into `count` keys, or None into as many Nones."""
    return [None] * count if rng is None else list(jax.random.split(rng, count))


def dropout(x: Array, rate: float, rng: Array | None) -> Array:
    """Inverted dropout (Srivastava et al. 2014); off without an `rng`.

    The mask is a keyed hash of each element's index, and is the same on any number of devices. The hash must not
    change, because a stored run draws its masks from it when it resumes.
    """
    # The hash fuses into the neighboring arithmetic. With `jax.random.bernoulli`, this function takes 9 times the CPU
    # time for 64×32×128 elements, and the default Transformer's gradient 1.15 times, for 48×20 tokens.
    if rng is None or rate == 0:
        return x
    seeds = jax.random.key_data(rng)
    start = seeds[0] + seeds[-1] * jnp.uint32(0xC2B2AE35)
    bits = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) * jnp.uint32(0x9E3779B9) + start
    # The multipliers and shifts are those of MurmurHash3's finalizer.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) ^ seeds[-1]
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)
