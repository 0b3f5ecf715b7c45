"""The blockwise back end's backward pass, which computes each block's weights again (Dao et al. 2022).

With weights p and G at the output O:    dZ = p ⊙ (G Vᵀ - G·O)    dQ = dZ K    dK = dZᵀ Q    dV = pᵀ G

At a row's dominant key, G Vᵀ and G·O are nearly equal but rounded differently, so their difference is mostly error.
The blocks therefore leave that key out. A row of dZ sums to zero, so afterwards the key gets minus the others' sum.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.numerics import DOMINANT_ABOVE, divide_or_zero, lowest_for_empty, minus_top, ratio_to
from attention_jax._core.products import matmul
from attention_jax.fused.problem import Problem
from attention_jax.fused.tiling import Block, Corner, Tiling, add, for_product, put
from attention_jax.stats.row_sums import GradientSums
from attention_jax.stats.rows import RowGradients

# Each differentiable field of a `Problem`, with its gradient so far.
Gradients = dict[str, Array]
_SCORING = ("query", "key", "bias", "scale", "soft_cap")


class Forward(NamedTuple):
    """The output [B,T,N,Hv], and each row's top logit and Σ exp(z - top), [B,N,T].

    `top` and `total` are kept apart, since their logsumexp would lose the total beside a large top.
    """

    output: Array
    top: Array
    total: Array


class _RowSums(NamedTuple):
    """What adds up along each row, over the blocks."""

    others: Array  # Σ dZ, over all keys but the dominant one.
    dominant: Array  # The dominant key's index plus one, or 0 if the row has none.
    norms: GradientSums | None


def gradients(
    tiling: Tiling, problem: Problem, forward: Forward, upstream: Array, visible_keys: Array | None
) -> Problem:
    """The gradient of each field of a padded problem. `visible_keys` [B,N,T] is needed if it has a listener."""
    dtype = problem.dtype
    # Dividing G by the total spares each block a division.
    inverse = divide_or_zero(jnp.sign(forward.total), forward.total)
    centers = jnp.sum(upstream * forward.output, axis=-1).swapaxes(1, 2) * inverse
    units = None if problem.listener is None else GradientSums.unit(upstream, forward.output).swapaxes(1, 2) * inverse
    by_row = _RowInputs(inverse, centers, lowest_for_empty(forward.top), DOMINANT_ABOVE * forward.total, units)

    def visit_tile(state: tuple[Gradients, _RowSums], tile: Corner) -> tuple[Gradients, _RowSums]:
        sums, row_sums = _over_blocks(tiling, problem, tile, upstream, by_row, state[0])
        return sums, jax.tree.map(lambda x, part: put(x, tiling.split(part), *tile), state[1], row_sums)

    names = [name for name in (*_SCORING, "value") if getattr(problem, name) is not None]
    zeros = {name: jnp.zeros(jnp.shape(getattr(problem, name)), dtype) for name in names}
    start = meshes.varying_like((zeros, _no_sums(forward.top.shape, problem)), problem)
    sums, row_sums = tiling.over_tiles(problem, visit_tile, start)

    at_dominant = -row_sums.others
    if problem.sink_logits is not None:
        at_sink = -ratio_to(problem.sink_logits[None, :, None], forward.top) * centers
        sums["sink_logits"] = jnp.sum(at_sink, axis=(0, 2))
        at_dominant -= at_sink
    at_dominant = jnp.where(row_sums.dominant > 0, at_dominant, 0)
    for name, gradient in _through_dominant_keys(problem, row_sums.dominant - 1, at_dominant).items():
        sums[name] += gradient

    fields: dict[str, Any] = {name: x.astype(jnp.result_type(getattr(problem, name))) for name, x in sums.items()}
    if row_sums.norms is not None and units is not None and visible_keys is not None:
        weights, logits = row_sums.norms.norms(at_dominant, visible_keys, units)
        fields["listener"] = RowGradients((weights * forward.total).astype(jnp.float32), logits.astype(jnp.float32))
    return dataclasses.replace(jax.tree.map(lambda _: None, problem), **fields)


class _RowInputs(NamedTuple):
    """What each row brings to its blocks, [B,N,T]. With e = exp(z - shift), the weights are e · inverse."""

    inverse: Array
    center: Array  # G·O · inverse
    shift: Array
    dominant_above: Array  # A bound on e.
    unit: Array | None


def _no_sums(shape: tuple[int, ...], problem: Problem) -> _RowSums:
    zeros = jnp.zeros(shape, problem.dtype)
    norms = None if problem.listener is None else GradientSums(zeros, zeros, zeros)
    return _RowSums(zeros, jnp.zeros(shape, jnp.int32), norms)


def _over_blocks(
    tiling: Tiling, problem: Problem, tile: Corner, upstream: Array, by_row: _RowInputs, gradients: Gradients
) -> tuple[Gradients, _RowSums]:
    """Adds one tile's share to the gradients, all but that of the dominant keys' logits."""
    *_, queries, keys = problem.logits_shape
    dtype, leading = problem.dtype, tiling.leading_shape
    by_row = jax.tree.map(lambda x: tiling.of_tile(x, tile)[..., None], by_row)
    upstreams = tiling.rows(upstream, tile, 0, queries) * by_row.inverse

    def visit_block(state: tuple[Gradients, _RowSums], corner: Corner, block: Block) -> tuple[Gradients, _RowSums]:
        sums = dict(state[0])
        upstream, row = tiling.take_rows((upstreams, by_row), corner[0])
        upstream = for_product(upstream, block.value)
        exponentials = jnp.exp(minus_top(block.logits, row.shift))
        is_dominant = exponentials > row.dominant_above
        at_weights = matmul(upstream, block.value.mT, dtype) - row.center
        at_logits = jnp.where(is_dominant, 0, exponentials * at_weights)
        numbers = corner[1] + 1 + jax.lax.broadcasted_iota(jnp.int32, at_logits.shape, at_logits.ndim - 1)
        new = _RowSums(
            others=jnp.sum(at_logits, axis=-1),
            dominant=jnp.sum(jnp.where(is_dominant, numbers, 0), axis=-1, dtype=jnp.int32),
            norms=None if row.unit is None else GradientSums.of(at_weights, at_logits, block.logits, row.unit),
        )
        row_sums = jax.tree.map(lambda x, part: add(x, part, *tiling.origin, corner[0]), state[1], new)
        if "bias" in sums:
            starts, sizes = tiling.window(sums["bias"].shape, tile, corner)
            shared = tuple(axis for axis in range(4) if sizes[axis] == 1)
            sums["bias"] = add(sums["bias"], jnp.sum(tiling.split(at_logits), shared, keepdims=True), *starts)
        if problem.soft_cap is not None:
            relative = block.scores / problem.soft_cap
            slope = 1 - jnp.tanh(relative) ** 2
            sums["soft_cap"] += jnp.sum(at_logits * (jnp.tanh(relative) - relative * slope))
            at_logits *= slope
        at_logits = for_product(at_logits, block.key)
        # dK and dV are gathered transposed: XLA's fast CPU kernels do not take a transposed left operand, and
        # the barrier keeps it from folding these small transposes back in.
        query_t, upstream_t = jax.lax.optimization_barrier((block.query.mT, upstream.mT))
        at_value = matmul(upstream_t, for_product(exponentials, block.value), dtype)
        sums["query"] = add(sums["query"], matmul(at_logits, block.key, dtype), *tiling.origin, corner[0])
        sums["key"] = add(sums["key"], matmul(query_t, at_logits, dtype), *tiling.origin, 0, corner[1])
        sums["value"] = add(sums["value"], at_value, *tiling.origin, 0, corner[1])
        return sums, row_sums

    head_size, value_size = problem.query.shape[-1], problem.value.shape[-1]
    shapes = {"query": (queries, head_size), "key": (head_size, keys), "value": (value_size, keys)}
    zeros = {name: jnp.zeros((*leading, *shape), dtype) for name, shape in shapes.items()}
    start = meshes.varying_like((gradients | zeros, _no_sums((*leading, queries), problem)), problem)
    sums, row_sums = tiling.over_blocks(problem, tile, visit_block, start)
    query = tiling.rows(problem.query, tile, 0, queries)
    sums["scale"] += jnp.sum(sums["query"] * jnp.where(jnp.isfinite(query), query, 0))
    finished = {
        "query": tiling.split(sums["query"] * problem.scale).swapaxes(1, 2),
        "key": jnp.moveaxis(tiling.split(sums["key"] * problem.scale), 3, 1),
        "value": jnp.moveaxis(tiling.split(sums["value"]), 3, 1),
    }
    return sums | {name: put(gradients[name], part, tile[0], 0, tile[1]) for name, part in finished.items()}, row_sums


def _through_dominant_keys(problem: Problem, index: Array, at_logit: Array) -> Gradients:
    """Carries the gradient at one logit of each row back. `index` [B,N,T] is its key, or -1 for none."""
    has_key = (index >= 0).swapaxes(1, 2)[..., None]
    index = jnp.maximum(index, 0)

    def logits(fields: Gradients) -> Array:
        key = jnp.take_along_axis(fields["key"], index.swapaxes(1, 2)[..., None], axis=1, mode="promise_in_bounds")
        # A hidden query or key may hold NaN.
        products = jnp.where(has_key, fields["query"], 0) * jnp.where(has_key, key, 0)
        result = fields["scale"] * jnp.sum(products, axis=-1).swapaxes(1, 2)
        if "soft_cap" in fields:
            result = fields["soft_cap"] * jnp.tanh(result / fields["soft_cap"])
        if "bias" in fields:
            result += jnp.take_along_axis(fields["bias"], index[..., None], axis=-1, mode="clip")[..., 0]
        return result

    given = {name: jnp.asarray(x, problem.dtype) for name in _SCORING if (x := getattr(problem, name)) is not None}
    return jax.vjp(logits, given)[1](at_logit)[0]
