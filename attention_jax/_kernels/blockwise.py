"""The blockwise back end in plain JAX, which computes an online softmax over blocks of keys.

Its backward pass is in `recompute`. Both passes are differentiable, which gives second derivatives.

References:
    Milakov and Gimelshein 2018, https://arxiv.org/abs/1805.02867
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.call import AttentionCall
from attention_jax._core.numerics import Exponentials, exp_difference
from attention_jax._core.products import matmul
from attention_jax._core.stats.row_sums import Detail, Measured
from attention_jax._kernels import recompute, sparsity
from attention_jax._kernels.loops import Corner, write_at
from attention_jax._kernels.tiling import LogitBlock, Tiling, cast_for_product, differentiable


class _Partial(NamedTuple):
    """Softmax attention over the keys visited so far, before the division, where e = exp(z - top)."""

    mixed: Array  # Σ e·v
    top: Array
    total: Array  # Σ e

    def merge(self, other: "_Partial") -> "_Partial":
        """Joins the results of the same rows over two sets of keys."""
        is_higher = self.top >= other.top
        top = jnp.where(is_higher, self.top, other.top)
        # The higher side's factor is a constant 1, so autodiff leaves no rounding error in a dominant key's gradient.
        self_factor = jnp.where(is_higher, 1, exp_difference(self.top, top))
        other_factor = jnp.where(is_higher, exp_difference(other.top, top), 1)
        mixed = self_factor[..., None] * self.mixed + other_factor[..., None] * other.mixed
        return _Partial(mixed, top, self_factor * self.total + other_factor * other.total)


def attend(call: AttentionCall, detail: Detail, tiling: Tiling, *, recomputing: bool) -> tuple[Array, Measured]:
    """Returns the output and the measurements of a flattened call.

    Without `recomputing` there is no custom backward rule, so `jvp` works but `grad` stores every block.
    """
    num_queries = call.query.shape[1]
    attend_padded = _attend_with_recomputation if recomputing else _attend_padded
    output, measured = attend_padded(tiling, detail, tiling.pad(call))
    output = output[:, :num_queries].astype(call.value.dtype)
    return output, jax.tree.map(lambda x: x[..., :num_queries], measured)


def _attend_padded(tiling: Tiling, detail: Detail, call: AttentionCall) -> tuple[Array, Measured]:
    forward, measured = differentiable(functools.partial(_forward, detail), tiling)(call)
    return forward.output, measured


def _forward(detail: Detail, tiling: Tiling, call: AttentionCall) -> tuple[recompute.Forward, Measured]:
    batch, num_heads, num_queries, num_keys = call.logits_shape
    dtype = call.dtype
    value_size = call.value.shape[-1]
    masked = sparsity.of(call, tiling.queries, tiling.keys)

    def empty_state(rows_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> tuple[_Partial, Measured]:
        empty = _Partial(
            mixed=jnp.zeros((*output_shape, value_size), dtype),
            top=jnp.full(rows_shape, -jnp.inf, dtype),
            total=jnp.zeros(rows_shape, dtype),
        )
        return meshes.varying_like((empty, Measured.empty(rows_shape, dtype, detail)), call)

    def visit_block(state: tuple[_Partial, Measured], corner: Corner, block: LogitBlock) -> tuple[_Partial, Measured]:
        first_query, first_key = corner
        row = Exponentials.of(block.logits)
        mixed = matmul(cast_for_product(row.values, block.value), block.value, dtype)
        partial = _Partial(mixed, row.top, row.total)
        measured = Measured.of(block.logits, row, detail, first_key)
        if num_keys > tiling.keys:
            earlier_partial, earlier_measured = tiling.take_rows(state, first_query)
            partial = earlier_partial.merge(partial)
            measured = earlier_measured.merge(measured)
        return tiling.put_rows(state, (partial, measured), first_query)

    def visit_tile(result: tuple[recompute.Forward, Measured], tile: Corner) -> tuple[recompute.Forward, Measured]:
        forward, all_measured = result
        first_example, first_head = tile
        rows_shape = (*tiling.leading_shape, num_queries)
        state = tiling.over_blocks(call, masked, tile, visit_block, empty_state(rows_shape, rows_shape))
        partial, measured = jax.tree.map(tiling.split_leading, state)
        if call.sink_logits is not None:
            # A sink is one more key, whose value is zero.
            sink = jax.lax.dynamic_slice_in_dim(call.sink_logits, first_head, tiling.heads)[None, :, None]
            partial = partial.merge(_Partial(jnp.zeros_like(partial.mixed), sink, jnp.ones_like(sink)))
        # A row's top key adds 1 to its total, so the floor of a half affects only empty rows.
        output = (partial.mixed / jnp.maximum(partial.total, 0.5)[..., None]).swapaxes(1, 2)
        forward = recompute.Forward(
            write_at(forward.output, output, first_example, 0, first_head),
            write_at(forward.top, partial.top, *tile),
            write_at(forward.total, partial.total, *tile),
        )
        return forward, jax.tree.map(lambda x, part: write_at(x, part, *tile), all_measured, measured)

    empty, unmeasured = empty_state((batch, num_heads, num_queries), (batch, num_queries, num_heads))
    with jax.default_matmul_precision(call.precision):
        return tiling.over_tiles(call, visit_tile, (recompute.Forward(*empty), unmeasured))


def _forward_with_residuals(tiling: Tiling, detail: Detail, call: AttentionCall) -> tuple[tuple[Array, Measured], Any]:
    forward, measured = differentiable(functools.partial(_forward, detail), tiling)(call)
    visible_keys = None if measured.moments is None else measured.moments.count
    return (forward.output, measured), (call, forward, visible_keys)


def _backward(
    tiling: Tiling, detail: Detail, residuals: Any, cotangents: tuple[Array, Measured]
) -> tuple[AttentionCall]:
    call, forward, visible_keys = residuals
    grad_output, _ = cotangents
    return (differentiable(_gradients, tiling)(call, forward, grad_output, visible_keys),)


def _gradients(tiling: Tiling, call: AttentionCall, *arrays: Any) -> AttentionCall:
    with jax.default_matmul_precision(call.precision):
        return recompute.gradients(tiling, call, *arrays)


_attend_with_recomputation = jax.custom_vjp(_attend_padded, nondiff_argnums=(0, 1))
_attend_with_recomputation.defvjp(_forward_with_residuals, _backward)
