"""Fused attention against jax.nn and PyTorch: python -m experiments.benchmarks.attention

On a GPU it adds bfloat16 and cuDNN. Without PyTorch it leaves those columns out.
"""

import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attention_jax import attention_with_stats, dot_product_attention
from experiments.benchmarks import memory
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import ROUNDS, print_machine, print_table, race, ratio, torch_device

_HAS_TORCH = importlib.util.find_spec("torch") is not None


class Case(NamedTuple):
    shape: tuple[int, int, int, int]
    is_causal: bool = False
    window: int | None = None

    def __str__(self) -> str:
        return f"{self.shape} " + (f"window {self.window}" if self.window else "causal" if self.is_causal else "full")

    def visible(self) -> np.ndarray:
        length = self.shape[1]
        mask = np.tri(length, dtype=bool) if self.is_causal else np.ones((length, length), bool)
        return mask & ~np.tri(length, k=-self.window, dtype=bool) if self.window else mask


CASES = [
    Case((8, 512, 8, 64)),
    Case((2, 2048, 8, 64), True),
    Case((1, 4096, 8, 64), True),
    Case((64, 32, 4, 32)),
    Case((1, 8192, 8, 64), True, 256),
    Case((3, 1000, 6, 80), True),
    Case((2, 1500, 4, 128)),
]


def jax_contestant(fn: Callable[..., Any], arrays: list[np.ndarray], dtype: str, backward: bool) -> Callable[[], Any]:
    """Returns a function that computes the output, and with `backward` the three gradients after it."""

    @jax.jit
    def run(upstream: jax.Array, *inputs: jax.Array) -> list[Any]:
        if not backward:
            return jax.tree.leaves(fn(*inputs))
        output, pull_back = jax.vjp(fn, *inputs)
        return [output, *pull_back(upstream)]

    placed = [jnp.asarray(array, dtype) for array in arrays]
    return lambda: jax.block_until_ready(run(*placed))


def torch_contestant(case: Case, arrays: list[np.ndarray], dtype: str, backward: bool) -> Callable[[], Any]:
    """Returns the same function for PyTorch. Its inputs are put in its own layout, heads first, before the timing."""
    import torch

    device = torch_device()
    upstream, *inputs = (
        torch.tensor(x.swapaxes(1, 2).copy(), dtype=getattr(torch, dtype), device=device) for x in arrays
    )
    inputs = [x.requires_grad_(backward) for x in inputs]
    options = (
        {"attn_mask": torch.tensor(case.visible(), device=device)} if case.window else {"is_causal": case.is_causal}
    )

    def run() -> list[Any]:
        output = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
        results = [output, *torch.autograd.grad(output, inputs, upstream)] if backward else [output]
        if device == "cuda":
            torch.cuda.synchronize()
        return [x.detach().swapaxes(1, 2) for x in results]

    return run


def check_agreement(contestants: dict[str, Callable[[], Any]], dtype: str) -> None:
    """Raises `AssertionError` if a contestant's results differ from those of "ours"."""
    # A GPU multiplies float32 in a shorter format by default.
    tolerance = 1e-4 if dtype == "float32" and jax.default_backend() == "cpu" else 1e-1
    ours = contestants["ours"]()
    for name, contestant in contestants.items():
        for expected, result in zip(ours, contestant(), strict=False):
            result = result.float().cpu() if name == "torch" else result
            np.testing.assert_allclose(np.asarray(result, "f"), np.asarray(expected, "f"), atol=tolerance, err_msg=name)


def measure(case: Case, dtype: str, backward: bool) -> list[str]:
    arrays = list(np.random.default_rng(0).standard_normal((4, *case.shape), np.float32))
    options: dict[str, Any] = {
        "is_causal": case.is_causal,
        "local_window_size": case.window and (case.window - 1, 0),
    }
    functions: dict[str, Callable[..., Any]] = {"ours": dot_product_attention}
    if not case.window:  # At that length jax.nn's logits alone take gigabytes.
        functions["jax.nn"] = jax.nn.dot_product_attention
    if not backward:
        functions["stats"] = attention_with_stats
    if dtype == "bfloat16":
        functions["cudnn"] = functools.partial(dot_product_attention, implementation="cudnn")
    contestants = {
        name: jax_contestant(functools.partial(fn, **options), arrays, dtype, backward)
        for name, fn in functions.items()
    }
    if _HAS_TORCH:
        contestants["torch"] = torch_contestant(case, arrays, dtype, backward)
    check_agreement(contestants, dtype)
    # A large square matrix product shows the rate of arithmetic that this machine can reach.
    side = 2048 if jax.default_backend() == "cpu" else 8192
    if SMOKE.value:
        side = 128
    square = jnp.ones((side, side), dtype)
    contestants["product"] = lambda: (square @ square).block_until_ready()
    times = race(contestants, ROUNDS.value * (5 if case.shape[1] < 64 else 1))

    def cell(numerator: str, denominator: str) -> str:
        return f"{ratio(times, numerator, denominator):.2f}" if {numerator, denominator} <= times.keys() else "-"

    # Attention takes two products forward and five backward. Only the visible pairs count.
    flops = (7 if backward else 2) * 2 * int(case.visible().sum()) * case.shape[0] * case.shape[2] * case.shape[3]
    return [
        f"{case}, {dtype}",
        "forward+backward" if backward else "forward",
        f"{statistics.median(times['ours']) * 1e3:.1f}",
        *(cell(*pair) for pair in (("jax.nn", "ours"), ("ours", "torch"), ("stats", "ours"), ("ours", "cudnn"))),
        f"{flops / (2 * side**3) * ratio(times, 'product', 'ours'):.0%}",
    ]


def main() -> None:
    length = 1024 if SMOKE.value else 16384
    # This comes first, while this process holds none of an accelerator's memory.
    peak, _ = memory.peak_gigabytes(memory.fused_attention, length)
    print_machine(*(["torch"] if _HAS_TORCH else []))
    print(f"Peak memory, forward+backward at (1, {length}, 8, 64) causal: {peak:.2f} GB\n")
    cases = [Case((1, 96, 2, 8), True, 16)] if SMOKE.value else CASES
    dtypes = ["float32", "bfloat16"] if jax.default_backend() == "gpu" else ["float32"]
    header = ["Shape", "Pass", "Ours, ms", "jax.nn ÷ ours", "Ours ÷ PyTorch", "With statistics ÷ without"]
    rows = [measure(case, dtype, backward) for dtype in dtypes for case in cases for backward in (False, True)]
    print_table([*header, "Ours ÷ cuDNN", "Share of product rate"], rows)


if __name__ == "__main__":
    launch(main)
