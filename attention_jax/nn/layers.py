"""The small layers around attention."""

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
        summed = None if input_axes is None else meshes.out_sharding(rows, *row_axes, None)
        y = jnp.matmul(rows, kernel, out_sharding=summed)
        if self.bias is not None:
            y += _for_each_row(self.bias, y)
        return y.reshape(*x.shape[:-1], kernel.shape[-1])


class Norm(nnx.Module):
    """Layer normalization (Ba et al. 2016), or with `rms` its uncentered form (Zhang and Sennrich 2019)."""

    def __init__(self, size: int, *, rms: bool = False, epsilon: float = 1e-6):
        self.scale = nnx.Param(jnp.ones(size))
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
    """One matrix is faster on a CPU, but merging a sharded axis into another could make the compiler gather it."""
    return x if meshes.may_be_sharded(x) else x.reshape(-1, x.shape[-1])


def _for_each_row(vector: nnx.Param, rows: Array) -> Array:
    return jnp.expand_dims(vector[...], range(rows.ndim - 1))


def normal_param(shape: tuple[int, ...], std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape))


def look_up(table: nnx.Param, indices: Array) -> Array:
    """Rows of a table. An index outside it gives NaN, never another row."""
    sharding = meshes.out_sharding(indices, *meshes.explicit_axes(indices), None)
    rows = table[...].at[indices]
    return rows.get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False, out_sharding=sharding)


def spectral_norm(kernel: Array) -> Array:
    """The largest singular value. Squaring WᵀW seven times stands in for a stored power-iteration vector."""
    kernel = meshes.resharded(widen(kernel))
    gram = jax.lax.stop_gradient(kernel.T @ kernel)
    for _ in range(7):
        gram = gram / jnp.max(jnp.abs(gram))
        gram = gram @ gram
    direction = gram[jnp.argmax(jnp.diagonal(gram))]
    return jnp.linalg.norm(kernel @ direction) / jnp.linalg.norm(direction)


def split_rng(rng: Array | None, count: int) -> list[Array | None]:
    return [None] * count if rng is None else list(jax.random.split(rng, count))


def dropout(x: Array, rate: float, rng: Array | None) -> Array:
    """Inverted dropout (Srivastava et al. 2014); off without an `rng`.

    The mask is a keyed hash of each element's index. It fuses into the neighboring arithmetic, where drawing from
    `jax.random` would take a large part of a CPU step, and it is the same on any number of devices.
    """
    if rng is None or rate == 0:
        return x
    seeds = jax.random.key_data(rng)
    start = seeds[0] + seeds[-1] * jnp.uint32(0xC2B2AE35)
    bits = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) * jnp.uint32(0x9E3779B9) + start
    # The multipliers and shifts are those of MurmurHash3's finalizer.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) ^ seeds[-1]
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)
