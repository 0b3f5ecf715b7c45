"""Choosing a back end. One that is asked for by name runs or says why it cannot; it never falls back."""

import math

import jax
from jax import Array

from attention_jax.errors import check_choice
from attention_jax.fused import blockwise, cudnn, dense
from attention_jax.fused.problem import Problem
from attention_jax.fused.row_sums import Detail, Measured, Moments
from attention_jax.fused.tiling import Tiling
from attention_jax.stats import RowStats

IMPLEMENTATIONS = ("dense", "blockwise", "blockwise_jvp", "cudnn")

# On a CPU these come from `python -m experiments.benchmarks.dispatch`. Elsewhere they are unmeasured, and only
# keep the logits under a gigabyte.
_CPU = {"most_dense_logits": 2**20, "side": 512, "elements": 2**19}
_ACCELERATOR = {"most_dense_logits": 2**28, "side": 2048, "elements": 2**26}
# With so few queries or keys, the logits are no larger than the inputs.
_SHORT = 64


def choose(problem: Problem) -> str:
    """cuDNN is never chosen: it has yet to pass the conformance suite on a GPU."""
    shape = problem.logits_shape
    return "dense" if min(shape[2:]) <= _SHORT or math.prod(shape) <= _limits()["most_dense_logits"] else "blockwise"


def solve(problem: Problem, implementation: str | None) -> Array:
    return _run(problem, implementation, Detail.NOTHING)[0]


def solve_with_stats(
    problem: Problem, implementation: str | None, *, moments: bool = False
) -> tuple[Array, RowStats, Moments | None]:
    output, measured = _run(problem, implementation, Detail.MOMENTS if moments else Detail.SUMS)
    assert measured.sums is not None
    sinks = problem.sink_logits
    sinks = None if sinks is None else sinks.reshape((1,) * len(problem.batch_shape) + (-1, 1))
    return output, jax.lax.stop_gradient(measured.sums.statistics(sinks)), measured.moments


def _run(problem: Problem, implementation: str | None, detail: Detail) -> tuple[Array, Measured]:
    name = choose(problem) if implementation is None else implementation
    check_choice("implementation", name, IMPLEMENTATIONS)
    if name == "cudnn":
        if needs := cudnn.refusals(problem) + ["no statistics"] * bool(detail):
            raise ValueError(f"implementation 'cudnn' needs {'; '.join(needs)}")
        result = cudnn.attend(problem), Measured()
    elif name == "dense" or 0 in problem.logits_shape:
        result = dense.attend(problem, detail)
    else:
        tiling = Tiling.choose(problem, side=_limits()["side"], elements=_limits()["elements"])
        result = blockwise.attend(problem, detail, tiling, recompute=name == "blockwise")
    return jax.tree.map(lambda x: x.reshape(problem.batch_shape + x.shape[1:]), result)


def _limits() -> dict[str, int]:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
