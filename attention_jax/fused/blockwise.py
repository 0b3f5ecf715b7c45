"""The blockwise back end, in plain JAX: an online softmax (Milakov and Gimelshein 2018).

Its backward pass is in `recompute`. Both are differentiable, which gives second derivatives.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.numerics import Exponentials, ratio_to
from attention_jax._core.products import matmul
from attention_jax.fused import recompute
from attention_jax.fused.problem import Problem
from attention_jax.fused.tiling import Block, Corner, Tiling, for_product, put
from attention_jax.stats.row_sums import Detail, Measured


class _Partial(NamedTuple):
    """Softmax attention over the keys seen so far: Σ e·v and Σ e, where e = exp(z - top)."""

    mixed: Array
    top: Array
    total: Array

    def merge(self, other: "_Partial") -> "_Partial":
        wins = self.top >= other.top
        top = jnp.where(wins, self.top, other.top)
        # The winner's factor is a constant 1, so that autodiff leaves no rounding error in a dominant key's gradient.
        mine = jnp.where(wins, 1, ratio_to(self.top, top))
        theirs = jnp.where(wins, ratio_to(other.top, top), 1)
        mixed = mine[..., None] * self.mixed + theirs[..., None] * other.mixed
        return _Partial(mixed, top, mine * self.total + theirs * other.total)


def attend(problem: Problem, detail: Detail, tiling: Tiling, *, recomputing: bool) -> tuple[Array, Measured]:
    """Without `recomputing` there is no custom backward rule: `jvp` works, but `grad` stores every block."""
    queries = problem.query.shape[1]
    output, measured = (_recomputing if recomputing else _plain)(tiling, detail, tiling.pad(problem))
    return output[:, :queries].astype(problem.value.dtype), jax.tree.map(lambda x: x[..., :queries], measured)


def _plain(tiling: Tiling, detail: Detail, problem: Problem) -> tuple[Array, Measured]:
    forward, measured = _forward(tiling, detail, problem)
    return forward.output, measured


def _forward(tiling: Tiling, detail: Detail, problem: Problem) -> tuple[recompute.Forward, Measured]:
    batch, heads, queries, keys = problem.logits_shape
    dtype, size = problem.dtype, problem.value.shape[-1]

    def nothing_yet(rows: tuple[int, ...], vectors: tuple[int, ...]) -> tuple[_Partial, Measured]:
        empty = _Partial(jnp.zeros((*vectors, size), dtype), jnp.full(rows, -jnp.inf, dtype), jnp.zeros(rows, dtype))
        return meshes.varying_like((empty, Measured.empty(rows, dtype, detail)), problem)

    def visit_block(state: tuple[_Partial, Measured], corner: Corner, block: Block) -> tuple[_Partial, Measured]:
        row = Exponentials.of(block.logits)
        mixed = matmul(for_product(row.values, block.value), block.value, dtype)
        partial, measured = _Partial(mixed, row.top, row.total), Measured.of(block.logits, row, detail)
        if keys > tiling.keys:
            earlier, measured_earlier = tiling.take_rows(state, corner[0])
            partial, measured = earlier.merge(partial), measured_earlier.merge(measured)
        return tiling.put_rows(state, (partial, measured), corner[0])

    def visit_tile(result: tuple[recompute.Forward, Measured], tile: Corner) -> tuple[recompute.Forward, Measured]:
        rows = (*tiling.leading_shape, queries)
        state = tiling.over_blocks(problem, tile, visit_block, nothing_yet(rows, rows))
        partial, measured = jax.tree.map(tiling.split, state)
        if problem.sink_logits is not None:
            # A sink is one more key, whose value is zero.
            sink = jax.lax.dynamic_slice_in_dim(problem.sink_logits, tile[1], tiling.heads)[None, :, None]
            partial = partial.merge(_Partial(jnp.zeros_like(partial.mixed), sink, jnp.ones_like(sink)))
        # A row's top key weighs 1, so only an empty row has a total under a half.
        output = (partial.mixed / jnp.maximum(partial.total, 0.5)[..., None]).swapaxes(1, 2)
        forward = recompute.Forward(
            put(result[0].output, output, tile[0], 0, tile[1]),
            put(result[0].top, partial.top, *tile),
            put(result[0].total, partial.total, *tile),
        )
        return forward, jax.tree.map(lambda x, part: put(x, part, *tile), result[1], measured)

    empty, unmeasured = nothing_yet((batch, heads, queries), (batch, queries, heads))
    with jax.default_matmul_precision(problem.precision):
        return tiling.over_tiles(problem, visit_tile, (recompute.Forward(*empty), unmeasured))


def _forward_for_backward(tiling: Tiling, detail: Detail, problem: Problem) -> tuple[tuple[Array, Measured], Any]:
    forward, measured = _forward(tiling, detail, problem)
    visible_keys = None if measured.moments is None else measured.moments.count
    return (forward.output, measured), (problem, forward, visible_keys)


def _backward(tiling: Tiling, detail: Detail, residuals: Any, cotangents: tuple[Array, Measured]) -> tuple[Problem]:
    problem, forward, visible_keys = residuals
    with jax.default_matmul_precision(problem.precision):
        return (recompute.gradients(tiling, problem, forward, cotangents[0], visible_keys),)


_recomputing = jax.custom_vjp(_plain, nondiff_argnums=(0, 1))
_recomputing.defvjp(_forward_for_backward, _backward)
