"""Choosing a back end. One that is asked for by name runs or says why it cannot; it never falls back."""

import functools

import jax
from jax import Array
from jax.sharding import PartitionSpec

from attention_jax._core import meshes
from attention_jax.errors import check_choice
from attention_jax.fused import blockwise, cudnn, dense
from attention_jax.fused.problem import Problem
from attention_jax.fused.tiling import Tiling
from attention_jax.stats.row_sums import Detail, Measured, RowStats
from attention_jax.stats.rows import Rows

IMPLEMENTATIONS = ("dense", "blockwise", "blockwise_jvp", "cudnn")

# For one device. On a CPU these come from `python -m experiments.benchmarks.dispatch`. Elsewhere they are unmeasured,
# and only keep the logits under a gigabyte.
_CPU = {"most_dense_logits": 2**20, "side": 512, "elements": 2**19}
_ACCELERATOR = {"most_dense_logits": 2**28, "side": 2048, "elements": 2**26}
# With so few queries or keys, the logits are no larger than the inputs.
_SHORT = 64


def choose(problem: Problem, implementation: str | None = None) -> str:
    """cuDNN is never chosen unasked: it has yet to pass the conformance suite on a GPU."""
    *_, queries, keys = problem.logits_shape
    if implementation is not None:
        check_choice("implementation", implementation, IMPLEMENTATIONS)
        return implementation
    if min(queries, keys) <= _SHORT:
        return "dense"
    logits = meshes.heads_per_device(problem.query) * queries * keys
    return "dense" if logits <= _limits()["most_dense_logits"] else "blockwise"


def solve(problem: Problem, implementation: str | None) -> Array:
    return _run(problem, implementation, Detail.NOTHING)[0]


def solve_with_stats(problem: Problem, implementation: str | None) -> tuple[Array, RowStats]:
    return _run(problem, implementation, Detail.SUMS)


def solve_with_rows(problem: Problem, implementation: str | None) -> tuple[Array, Rows]:
    return _run(problem, implementation, Detail.MOMENTS)


def _run(problem: Problem, implementation: str | None, detail: Detail) -> tuple:
    name = choose(problem, implementation)
    if name == "cudnn" and (needs := cudnn.refusals(problem) + ["no statistics"] * bool(detail)):
        raise ValueError(f"implementation 'cudnn' needs {'; '.join(needs)}")
    if name == "cudnn":
        return cudnn.attend(problem.flattened()).reshape(problem.query.shape), None
    tiling = None
    if name != "dense" and 0 not in problem.logits_shape:
        tiling = Tiling.choose(problem, side=_limits()["side"], elements=_limits()["elements"])
    return _in_plain_jax(problem, detail, tiling, name == "blockwise")


@jax.jit(static_argnames=("detail", "tiling", "recomputing"))
def _in_plain_jax(problem: Problem, detail: Detail, tiling: Tiling | None, recomputing: bool) -> tuple:
    """Dense without a tiling. The results are sharded as the queries are."""
    back_end = dense.attend
    if tiling is not None:
        back_end = functools.partial(blockwise.attend, tiling=tiling, recomputing=recomputing)

    def run(problem: Problem) -> tuple:
        batch_shape = problem.logits_shape[:-3]
        flat = back_end(meshes.varying_like(problem.flattened(), problem), detail)
        output, measured = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), flat)
        return output, _statistics(measured, problem)

    *batch, queries, heads, _ = meshes.explicit_axes(problem.query)
    result_axes = PartitionSpec(*batch, queries, heads, None), PartitionSpec(*batch, heads, queries)
    return meshes.with_automatic_axes(run, problem.query, result_axes)(problem)


def _statistics(measured: Measured, problem: Problem) -> RowStats | Rows | None:
    if measured.sums is None:
        return None
    sinks = problem.sink_logits
    if sinks is not None:
        sinks = sinks.reshape((1,) * (measured.sums.top.ndim - 2) + (-1, 1))
    stats = jax.lax.stop_gradient(measured.sums.statistics(sinks))
    return stats if measured.moments is None else Rows.from_sums(stats, measured.moments)


def _limits() -> dict[str, int]:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
