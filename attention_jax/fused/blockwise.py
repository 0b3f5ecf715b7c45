"""The blockwise back end, in plain JAX: an online softmax (Milakov and Gimelshein 2018), and a backward pass that
recomputes each block's weights (Dao et al. 2022). Both are differentiable, which gives second derivatives.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax.fused.problem import Problem
from attention_jax.fused.row_sums import Detail, Exponentials, Measured
from attention_jax.fused.tiling import Block, Corner, Tiling, indices
from attention_jax.numerics import divide_or_zero, lowest_for_empty, minus_top, ratio_to
from attention_jax.products import matmul

_DIFFERENTIABLE = ("query", "key", "value", "bias", "scale", "soft_cap", "sink_logits")


class _Partial(NamedTuple):
    """Softmax attention over the keys seen so far: Σ e·v and Σ e, where e = exp(z - top)."""

    mixed: Array
    top: Array
    total: Array
    measured: Measured

    def merge(self, other: "_Partial") -> "_Partial":
        top = jnp.maximum(self.top, other.top)
        mine, theirs = ratio_to(self.top, top), ratio_to(other.top, top)
        mixed = mine[..., None] * self.mixed + theirs[..., None] * other.mixed
        return _Partial(mixed, top, mine * self.total + theirs * other.total, self.measured.merge(other.measured))


class _Forward(NamedTuple):
    """`top` and `total` are kept apart, since their logsumexp would lose the total beside a large top."""

    output: Array
    top: Array
    total: Array
    measured: Measured


@functools.partial(jax.jit, static_argnames=("detail", "tiling", "recompute"))
def attend(problem: Problem, detail: Detail, tiling: Tiling, *, recompute: bool) -> tuple[Array, Measured]:
    """Without `recompute` there is no custom backward rule: `jvp` works, but `grad` stores every block."""
    queries = problem.query.shape[1]
    output, measured = (_recomputing if recompute else _plain)(tiling, detail, tiling.pad(problem))
    return output[:, :queries].astype(problem.value.dtype), jax.tree.map(lambda x: x[..., :queries], measured)


def _plain(tiling: Tiling, detail: Detail, problem: Problem) -> tuple[Array, Measured]:
    result = _forward(tiling, detail, problem)
    return result.output, result.measured


def _forward(tiling: Tiling, detail: Detail, problem: Problem) -> _Forward:
    batch, heads, queries, keys = problem.logits_shape
    dtype, size = problem.dtype, problem.value.shape[-1]

    def nothing_yet(shape: tuple[int, ...]) -> tuple[Array, Array, Measured]:
        return jnp.full(shape, -jnp.inf, dtype), jnp.zeros(shape, dtype), Measured.empty(shape, dtype, detail)

    def visit_block(state: _Partial, corner: Corner, block: Block) -> _Partial:
        row = Exponentials.of(block.logits)
        mixed = matmul(_for_product(row.values, block.value), block.value, dtype)
        new = _Partial(mixed, row.top, row.total, Measured.of(block.logits, row, detail))
        if keys > tiling.keys:
            new = jax.tree.map(lambda x: _take_rows(x, corner[0], tiling.queries), state).merge(new)
        return jax.tree.map(lambda x, part: _put(x, part, 0, corner[0]), state, new)

    def visit_tile(result: _Forward, tile: Corner) -> _Forward:
        shape = (tiling.examples * tiling.heads, queries)
        start = _Partial(jnp.zeros((*shape, size), dtype), *nothing_yet(shape))
        mixed, top, total, measured = jax.tree.map(tiling.split, tiling.over_blocks(problem, tile, visit_block, start))
        if problem.sink_logits is not None:
            sink = jax.lax.dynamic_slice_in_dim(problem.sink_logits, tile[1], tiling.heads)[None, :, None]
            level = jnp.maximum(top, jax.lax.stop_gradient(sink))
            ratio = ratio_to(top, level)
            mixed, top, total = ratio[..., None] * mixed, level, ratio * total + ratio_to(sink, level)
        # A row's top key weighs 1, so only an empty row has a total under a half.
        output = (mixed / jnp.maximum(total, 0.5)[..., None]).swapaxes(1, 2)
        rows = jax.tree.map(lambda x, part: _put(x, part, *tile), tuple(result[1:]), (top, total, measured))
        return _Forward(_put(result.output, output, tile[0], 0, tile[1]), *rows)

    empty = _Forward(jnp.zeros((batch, queries, heads, size), dtype), *nothing_yet((batch, heads, queries)))
    return tiling.over_tiles(problem, visit_tile, empty)


def _forward_for_backward(tiling: Tiling, detail: Detail, problem: Problem) -> tuple[tuple[Array, Measured], Any]:
    result = _forward(tiling, detail, problem)
    return (result.output, result.measured), (problem, result._replace(measured=Measured()))


def _backward(tiling: Tiling, detail: Detail, residuals: tuple[Problem, _Forward], cotangents: Any) -> tuple[Problem]:
    """With weights p = e / total and G at the output O: dZ = p ⊙ (G Vᵀ - G·O), dQ = dZ K, dK = dZᵀ Q, dV = pᵀ G."""
    (problem, forward), dtype = residuals, residuals[0].dtype
    queries, keys = problem.query.shape[1], problem.key.shape[1]
    names = [name for name in _DIFFERENTIABLE if getattr(problem, name) is not None]

    def visit_tile(gradients: dict[str, Array], tile: Corner) -> dict[str, Array]:
        top, total = (
            tiling.merge(jax.lax.dynamic_slice(x, indices(*tile, 0), (*tiling[:2], queries)))[..., None]
            for x in (forward.top, forward.total)
        )
        # Dividing G by the total spares each block a division.
        upstreams = tiling.rows(cotangents[0], tile, 0, queries) * divide_or_zero(jnp.sign(total), total)
        centers = jnp.sum(upstreams * tiling.rows(forward.output, tile, 0, queries), axis=-1, keepdims=True)
        by_row = upstreams, centers, lowest_for_empty(top)

        def visit_block(sums: dict[str, Array], corner: Corner, block: Block) -> dict[str, Array]:
            sums = dict(sums)
            upstream, center, shift = (_take_rows(x, corner[0], tiling.queries) for x in by_row)
            upstream = _for_product(upstream, block.value)
            exponentials = jnp.exp(minus_top(block.logits, shift))
            at_logits = exponentials * (matmul(upstream, block.value.mT, dtype) - center)
            if "bias" in sums:
                starts, sizes = tiling.window(sums["bias"].shape, tile, corner)
                shared = tuple(axis for axis in range(4) if sizes[axis] == 1)
                sums["bias"] = _add(sums["bias"], jnp.sum(tiling.split(at_logits), shared, keepdims=True), *starts)
            if problem.soft_cap is not None:
                relative = block.scores / problem.soft_cap
                slope = 1 - jnp.tanh(relative) ** 2
                sums["soft_cap"] += jnp.sum(at_logits * (jnp.tanh(relative) - relative * slope))
                at_logits *= slope
            at_logits = _for_product(at_logits, block.key)
            # dK and dV are gathered transposed: XLA's fast CPU kernels do not take a transposed left operand, and
            # the barrier keeps it from folding these small transposes back in.
            query_t, upstream_t = jax.lax.optimization_barrier((block.query.mT, upstream.mT))
            at_value = matmul(upstream_t, _for_product(exponentials, block.value), dtype)
            return sums | {
                "query": _add(sums["query"], matmul(at_logits, block.key, dtype), 0, corner[0]),
                "key": _add(sums["key"], matmul(query_t, at_logits, dtype), 0, 0, corner[1]),
                "value": _add(sums["value"], at_value, 0, 0, corner[1]),
            }

        head_size, value_size = problem.query.shape[-1], problem.value.shape[-1]
        shapes = {"query": (queries, head_size), "key": (head_size, keys), "value": (value_size, keys)}
        start = gradients | {
            name: jnp.zeros((tiling.examples * tiling.heads, *shape), dtype) for name, shape in shapes.items()
        }
        sums = tiling.over_blocks(problem, tile, visit_block, start)
        query = tiling.rows(problem.query, tile, 0, queries)
        sums["scale"] += jnp.sum(sums["query"] * jnp.where(jnp.isfinite(query), query, 0))
        if problem.sink_logits is not None:
            sink = jax.lax.dynamic_slice_in_dim(problem.sink_logits, tile[1], tiling.heads)[None, :, None, None]
            at_sink = -jnp.sum(ratio_to(sink, tiling.split(top)) * tiling.split(centers), axis=(0, 2, 3))
            sums["sink_logits"] = _add(sums["sink_logits"], at_sink, tile[1])
        finished = {
            "query": tiling.split(sums["query"] * problem.scale).swapaxes(1, 2),
            "key": jnp.moveaxis(tiling.split(sums["key"] * problem.scale), 3, 1),
            "value": jnp.moveaxis(tiling.split(sums["value"]), 3, 1),
        }
        return sums | {name: _put(gradients[name], part, tile[0], 0, tile[1]) for name, part in finished.items()}

    zeros = {name: jnp.zeros(jnp.shape(getattr(problem, name)), dtype) for name in names}
    gradients = tiling.over_tiles(problem, visit_tile, zeros)
    typed: dict[str, Any] = {name: x.astype(jnp.result_type(getattr(problem, name))) for name, x in gradients.items()}
    return (dataclasses.replace(jax.tree.map(lambda _: None, problem), **typed),)


_recomputing = jax.custom_vjp(_plain, nondiff_argnums=(0, 1))
_recomputing.defvjp(_forward_for_backward, _backward)


def _for_product(x: Array, partner: Array) -> Array:
    """Accelerators multiply bfloat16 much faster, and unlike float16 it has the range for small weights."""
    return x.astype(jnp.bfloat16) if partner.dtype == jnp.bfloat16 else x


def _take_rows(x: Array, start: Any, length: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(x, start, length, axis=1)


def _put(x: Array, part: Array, *starts: Any) -> Array:
    return jax.lax.dynamic_update_slice(x, part, indices(*starts, *[0] * (x.ndim - len(starts))))


def _add(x: Array, part: Array, *starts: Any) -> Array:
    corner = indices(*starts, *[0] * (x.ndim - len(starts)))
    return jax.lax.dynamic_update_slice(x, jax.lax.dynamic_slice(x, corner, part.shape) + part, corner)
