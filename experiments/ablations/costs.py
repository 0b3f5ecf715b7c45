"""The time and memory of a forward and backward pass. Memory is the compiler's own count of its scratch space."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from attention_jax import dot_product_attention
from experiments.ablations.properties import SIZE, every_scorer, gaussian
from experiments.harness.table import Row
from experiments.harness.timing import ROUNDS, race

_HEADS = 4


def of_scorers(length: int) -> list[Row]:
    return _compare(every_scorer(SIZE, SIZE), *gaussian(2, 8, length, 1, SIZE))


def against_length(lengths: Sequence[int]) -> list[Row]:
    """Compares self-attention with a GRU of the same width, on one sequence of each length."""
    width = _HEADS * SIZE
    gru = nnx.GRUCell(width, width, rngs=nnx.Rngs(0))

    def recur(x: jax.Array) -> jax.Array:
        steps = x.reshape(-1, 1, width)
        return jax.lax.scan(gru, steps[0], steps)[1]

    def attend(x: jax.Array, implementation: str) -> jax.Array:
        return dot_product_attention(x, x, x, implementation=implementation)

    layers = {name: functools.partial(attend, implementation=name) for name in ("dense", "blockwise")}

    def operations(name: str, length: int) -> int:
        """Counts the floating-point operations of both passes.

        For each token, the GRU has 6 products of width² forward and 6 backward. Attention has 2 products of
        length × width forward and 4 backward.
        """
        return 2 * length * width * (12 * width if name == "GRU" else 6 * length)

    return [
        {"length": length, "operations": operations(row["name"], length)} | row
        for length in lengths
        for row in _compare({**layers, "GRU": recur}, gaussian(1, length, _HEADS, SIZE))
    ]


def _with_gradient(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Adds the backward pass. Without it, XLA turns dense attention into a library call whose memory is not counted."""
    return lambda *arrays: jax.grad(lambda arrays: (fn(*arrays) ** 2).sum())(arrays)


def _compare(functions: Mapping[str, Callable[..., Any]], *inputs: Any) -> list[Row]:
    arrays = jax.device_put(inputs)
    programs: dict[str, Any] = {
        name: jax.jit(_with_gradient(fn)).lower(*arrays).compile() for name, fn in functions.items()
    }
    calls = {name: lambda run=run: jax.block_until_ready(run(*arrays)) for name, run in programs.items()}
    return [
        {
            "name": name,
            "milliseconds": 1e3 * statistics.median(seconds),
            "megabytes": programs[name].memory_analysis().temp_size_in_bytes / 1e6,
        }
        for name, seconds in race(calls, ROUNDS.value).items()
    ]
