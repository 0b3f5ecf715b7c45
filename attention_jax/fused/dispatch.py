"""Chooses a back end and runs it. One that is asked for by name either runs or raises, and never falls back."""

import dataclasses
import functools
import math

import jax
from jax import Array
from jax.sharding import PartitionSpec

from attention_jax._core import meshes
from attention_jax._core.conventions import widen
from attention_jax._core.interception import interceptable
from attention_jax.errors import check_choice
from attention_jax.fused import blockwise, cudnn, dense, splash, support
from attention_jax.fused.problem import Problem
from attention_jax.fused.tiling import Tiling
from attention_jax.stats.row_sums import Detail, Measured, RowStats
from attention_jax.stats.rows import Rows

IMPLEMENTATIONS = tuple(support.BACK_ENDS)

# The limits for one device: the most logits that run densely, the side of a block, and the logits in a tile.
# On a CPU they come from `python -m experiments.benchmarks.dispatch`. On an accelerator they are not measured, and only
# keep the logits under a gigabyte.
_CPU_LIMITS = {"most_dense_logits": 2**20, "side": 512, "elements": 2**19}
_ACCELERATOR_LIMITS = {"most_dense_logits": 2**28, "side": 2048, "elements": 2**26}
# With at most this many queries or keys, the logits are no larger than the inputs, so the dense back end is used.
_SHORT = 64


def choose(problem: Problem, implementation: str | None = None) -> str:
    """Returns the name of the back end to use.

    cuDNN and splash run only when asked for, because a call does not show whether its caller relies on what they lack.
    """
    *_, num_queries, num_keys = problem.logits_shape
    if implementation is not None:
        check_choice("implementation", implementation, IMPLEMENTATIONS)
        return implementation
    if min(num_queries, num_keys) <= _SHORT:
        return "dense"
    logits_per_device = meshes.heads_per_device(problem.query) * num_queries * num_keys
    return "dense" if logits_per_device <= _limits()["most_dense_logits"] else "blockwise"


@interceptable
def solve(problem: Problem, implementation: str | None) -> Array:
    """Returns the output."""
    return _run(problem, implementation, Detail.NOTHING)[0]


@interceptable
def solve_with_stats(problem: Problem, implementation: str | None) -> tuple[Array, RowStats]:
    """Returns the output and the public statistics of each row."""
    return _run(problem, implementation, Detail.SUMS)


def solve_with_rows(problem: Problem, implementation: str | None) -> tuple[Array, Rows]:
    """Returns the output and the measurements of each row that the probes need."""
    return _run(problem, implementation, Detail.MOMENTS)


def _run(problem: Problem, implementation: str | None, detail: Detail) -> tuple:
    name = choose(problem, implementation)
    support.require(name, support.features_of(problem, with_statistics=bool(detail)))
    if name == "cudnn":
        return cudnn.attend(problem), None
    if name == "splash":
        return splash.attend(problem), None
    tiling = None
    if name != "dense" and 0 not in problem.logits_shape:
        tiling = Tiling.choose(problem, side=_limits()["side"], elements=_limits()["elements"])
    output, rows = _in_plain_jax(_with_exact_sums(problem), detail, tiling, name == "blockwise")
    return output.astype(problem.value.dtype), rows


def _with_exact_sums(problem: Problem) -> Problem:
    """Widens the half-precision inputs that would spoil a gradient which is summed over many positions."""
    if problem.has_learned_scoring:
        # A gain's gradient is what is left when each row's terms cancel, so the products must not round those.
        inputs = {name: widen(getattr(problem, name)) for name in ("query", "key", "value")}
        problem = dataclasses.replace(problem, **inputs)
    if problem.bias is not None and problem.bias.size < math.prod(problem.logits_shape):
        problem = dataclasses.replace(problem, bias=widen(problem.bias))
    return problem


@jax.jit(static_argnames=("detail", "tiling", "recomputing"))
def _in_plain_jax(problem: Problem, detail: Detail, tiling: Tiling | None, recomputing: bool) -> tuple:
    """Runs the blockwise back end, or the dense one if there is no tiling. Results are sharded as the queries are."""
    back_end = dense.attend
    if tiling is not None:
        back_end = functools.partial(blockwise.attend, tiling=tiling, recomputing=recomputing)

    def run(problem: Problem) -> tuple:
        batch_shape = problem.logits_shape[:-3]
        flat = back_end(meshes.varying_like(problem.flattened(), problem), detail)
        output, measured = jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), flat)
        return output, _statistics(measured, problem)

    *batch_axes, query_axes, head_axes, _ = meshes.explicit_axes(problem.query)
    output_spec = PartitionSpec(*batch_axes, query_axes, head_axes, None)
    rows_spec = PartitionSpec(*batch_axes, head_axes, query_axes)
    return meshes.with_automatic_axes(run, problem.query, (output_spec, rows_spec))(problem)


def _statistics(measured: Measured, problem: Problem) -> RowStats | Rows | None:
    """Returns nothing, `RowStats` or `Rows`, for the three levels of `Detail`."""
    if measured.sums is None:
        return None
    sinks = problem.sink_logits
    if sinks is not None:
        sinks = sinks.reshape((1,) * (measured.sums.top.ndim - 2) + (-1, 1))
    stats = jax.lax.stop_gradient(measured.sums.statistics(sinks))
    return stats if measured.moments is None else Rows.from_sums(stats, measured.moments)


def _limits() -> dict[str, int]:
    return _CPU_LIMITS if jax.default_backend() == "cpu" else _ACCELERATOR_LIMITS
