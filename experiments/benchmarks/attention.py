"""Fused attention against jax.nn and PyTorch: python -m experiments.benchmarks.attention

On an accelerator it has larger shapes and adds bfloat16, and on a GPU cuDNN. Without PyTorch it leaves that column out.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attention_jax import attention_with_stats, dot_product_attention, masks
from attention_jax._kernels import support
from experiments.benchmarks import memory
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import (
    ROUNDS,
    match_torch_precision,
    print_machine,
    print_table,
    race_calls,
    ratio,
    torch_device,
)

_HAS_TORCH = importlib.util.find_spec("torch") is not None
# With longer inputs, jax.nn's logits alone take many gigabytes.
_LONGEST_FOR_JAX_NN = 4096
# A contestant makes the number of calls that it is given, waits for the last, and returns its results.
Contestant = Callable[[int], list[Any]]


class Case(NamedTuple):
    """A call. With `is_padded`, a mask hides the last eighth of the keys, as a model's padding mask would."""

    shape: tuple[int, int, int, int]
    is_causal: bool = False
    window: int | None = None
    is_padded: bool = False

    def __str__(self) -> str:
        limit = f"window {self.window}" if self.window else "causal" if self.is_causal else "full"
        return f"{self.shape} {limit}" + " padded" * self.is_padded

    def is_real(self) -> np.ndarray:
        length = self.shape[1]
        return np.arange(length) < length - self.is_padded * (length // 8)

    def visible(self) -> np.ndarray:
        length = self.shape[1]
        mask = np.tri(length, dtype=bool) if self.is_causal else np.ones((length, length), bool)
        mask &= self.is_real()
        return mask & ~np.tri(length, k=-self.window, dtype=bool) if self.window else mask


CPU_CASES = [
    Case((8, 512, 8, 64)),
    Case((2, 2048, 8, 64), True),
    Case((1, 4096, 8, 64), True),
    Case((64, 32, 4, 32)),
    Case((1, 8192, 8, 64), True, 256),
    Case((3, 1000, 6, 80), True),
    Case((2, 1500, 4, 128)),
]
ACCELERATOR_CASES = [
    Case((8, 1024, 16, 64)),
    Case((4, 4096, 8, 128), True),
    Case((4, 4096, 8, 128), True, is_padded=True),
    Case((1, 16384, 8, 64), True),
    Case((1, 16384, 8, 64), True, 256),
]


@functools.cache
def random_arrays(shape: tuple[int, ...], dtype: str) -> list[jax.Array]:
    """Returns a gradient for the output, and the queries, keys and values."""
    return list(jax.random.normal(jax.random.key(0), (4, *shape)).astype(dtype))


def compile_pass(fn: Callable[..., Any], arrays: list[jax.Array], backward: bool) -> Any:
    """Compiles a function of `arrays` that computes the output, and with `backward` the three gradients after it."""

    def run(upstream: jax.Array, *inputs: jax.Array) -> list[Any]:
        if not backward:
            return jax.tree.leaves(fn(*inputs))
        output, pull_back = jax.vjp(fn, *inputs)
        return [output, *pull_back(upstream)]

    return jax.jit(run).lower(*arrays).compile()


def jax_contestant(fn: Callable[..., Any], arrays: list[jax.Array], backward: bool) -> Contestant:
    compiled = compile_pass(fn, arrays, backward)

    def take_turn(calls: int) -> list[Any]:
        for _ in range(calls):
            results = compiled(*arrays)
        return jax.block_until_ready(results)

    return take_turn


def compile_all(calls: Mapping[Any, tuple[Callable[..., Any], list[jax.Array], bool]]) -> dict[Any, Contestant]:
    """Gives `jax_contestant` each of these arguments. Compiling takes most of the time, and can use all cores."""
    with ThreadPoolExecutor() as threads:
        return dict(zip(calls, threads.map(lambda call: jax_contestant(*call), calls.values()), strict=True))


def jax_calls(case: Case, dtype: str, backward: bool) -> dict[str, tuple[Callable[..., Any], list[jax.Array], bool]]:
    """Returns the arguments of `jax_contestant` for each contestant that is written in JAX."""
    options: dict[str, Any] = {
        "is_causal": case.is_causal,
        "local_window_size": case.window and (case.window - 1, 0),
        "mask": masks.padding(np.tile(case.is_real(), (case.shape[0], 1))) if case.is_padded else None,
    }
    functions: dict[str, Callable[..., Any]] = {"ours": dot_product_attention}
    if case.shape[1] <= _LONGEST_FOR_JAX_NN:
        functions["jax.nn"] = jax.nn.dot_product_attention
    if not backward:
        functions["stats"] = attention_with_stats
    if dtype == "bfloat16" and "cudnn" in support.offering():
        functions["cudnn"] = functools.partial(dot_product_attention, implementation="cudnn")
    arrays = random_arrays(case.shape, dtype)
    return {name: (functools.partial(fn, **options), arrays, backward) for name, fn in functions.items()}


def torch_contestant(case: Case, dtype: str, backward: bool) -> Contestant:
    """Returns PyTorch's contestant. Its inputs are put in its own layout, heads first, before the timing."""
    import torch

    device = torch_device()
    upstream, *inputs = (
        torch.tensor(np.asarray(x), device=device).to(getattr(torch, dtype)).swapaxes(1, 2).contiguous()
        for x in random_arrays(case.shape, "float32")
    )
    inputs = [x.requires_grad_(backward) for x in inputs]
    options: dict[str, Any] = {"is_causal": case.is_causal}
    if case.window or case.is_padded:
        options = {"attn_mask": torch.tensor(case.visible(), device=device)}

    def take_turn(calls: int) -> list[Any]:
        for _ in range(calls):
            output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
            results = [output, *torch.autograd.grad(output, inputs, upstream)] if backward else [output]
        if device == "cuda":
            torch.cuda.synchronize()
        return [x.detach().swapaxes(1, 2) for x in results]

    return take_turn


def check_agreement(contestants: dict[str, Contestant], dtype: str) -> None:
    """Raises `AssertionError` if a contestant's results differ from those of "ours"."""
    # An accelerator multiplies float32 in a shorter format by default.
    tolerance = 1e-5 if dtype == "float32" and jax.default_backend() == "cpu" else 2e-2
    ours = contestants["ours"](1)
    for name in sorted(contestants.keys() - {"ours"}):
        for expected, result in zip(ours, contestants[name](1), strict=False):
            error = _relative_error(result.float().cpu().numpy() if name == "torch" else result, expected)
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from ours by {error:.1e} of the norm")


@jax.jit
def _relative_error(found: jax.Array, expected: jax.Array) -> jax.Array:
    expected = expected.astype(jnp.float32)
    return jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected)


@functools.cache
def _large_product(side: int, dtype: str) -> Contestant:
    """A large square matrix product shows the rate of arithmetic that this machine can reach."""
    return jax_contestant(lambda left, right, _: left @ right, random_arrays((side, side), dtype), backward=False)


def measure(case: Case, dtype: str, backward: bool, contestants: dict[str, Contestant]) -> list[str]:
    """Races the compiled JAX contestants and PyTorch, and returns a row of the table."""
    if _HAS_TORCH:
        contestants = contestants | {"torch": torch_contestant(case, dtype, backward)}
    check_agreement(contestants, dtype)
    side = 2048 if jax.default_backend() == "cpu" else 8192
    if SMOKE.value:
        side = 128
    rounds = ROUNDS.value * (5 if case.shape[1] < 64 else 1)
    times = race_calls(contestants | {"product": _large_product(side, dtype)}, rounds)

    def cell(numerator: str, denominator: str) -> str:
        return f"{ratio(times, numerator, denominator):.2f}" if {numerator, denominator} <= times.keys() else "-"

    # Attention takes two products forward and five backward. Only the visible pairs count.
    flops = (7 if backward else 2) * 2 * int(case.visible().sum()) * case.shape[0] * case.shape[2] * case.shape[3]
    pairs = (("jax.nn", "ours"), ("ours", "torch"), ("stats", "ours"), ("ours", "cudnn"), ("cudnn", "torch"))
    return [
        f"{case}, {dtype}",
        "forward+backward" if backward else "forward",
        f"{statistics.median(times['ours']) * 1e3:.2f}",
        *(cell(*pair) for pair in pairs),
        f"{flops / (2 * side**3) * ratio(times, 'product', 'ours'):.0%}",
    ]


def main() -> None:
    length = 1024 if SMOKE.value else 16384
    # This comes first, while this process holds none of an accelerator's memory.
    peak, _ = memory.peak_gigabytes(memory.fused_attention, length)
    if _HAS_TORCH:
        match_torch_precision()
    print_machine(*(["torch"] if _HAS_TORCH else []))
    print(f"Peak memory, forward+backward at (1, {length}, 8, 64) causal: {peak:.2f} GB\n")
    is_cpu = jax.default_backend() == "cpu"
    cases = CPU_CASES if is_cpu else ACCELERATOR_CASES
    if SMOKE.value:
        cases = [Case((1, 96, 2, 8), True, 16, is_padded=True)]
    dtypes = ["float32"] if is_cpu else ["float32", "bfloat16"]
    rows = [(case, dtype, backward) for dtype in dtypes for case in cases for backward in (False, True)]
    compiled = compile_all({(row, name): call for row in rows for name, call in jax_calls(*row).items()})
    header = ["Shape", "Pass", "Ours, ms", "jax.nn ÷ ours", "Ours ÷ PyTorch", "With statistics ÷ without"]
    print_table(
        [*header, "Ours ÷ cuDNN", "cuDNN ÷ PyTorch", "Share of product rate"],
        [measure(*row, {name: compiled[row, name] for name in jax_calls(*row)}) for row in rows],
    )


if __name__ == "__main__":
    launch(main)
