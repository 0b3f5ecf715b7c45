"""The backward pass of the blockwise back end, which computes each block's weights again.

With weights p, and the gradient G at the output O:

    dZ = p ⊙ (G Vᵀ - G·O)        dQ = dZ K        dK = dZᵀ Q        dV = pᵀ G

At a row's dominant key, G Vᵀ and G·O are nearly equal but rounded differently, so their difference is mostly error.
The blocks therefore leave that key out. A row of dZ sums to zero, so afterwards the key gets minus the others' sum.

References:
    Dao et al. 2022, https://arxiv.org/abs/2205.14135
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.call import AttentionCall
from attention_jax._core.mask import locate_block
from attention_jax._core.modifications import Indices
from attention_jax._core.numerics import DOMINANT_ABOVE, divide_or_zero, exp_difference, finite_top, minus_top
from attention_jax._core.products import matmul
from attention_jax._core.reductions import row_sum
from attention_jax._core.stats.row_sums import GradientSums
from attention_jax._core.stats.rows import RowGradients
from attention_jax._kernels import sparsity
from attention_jax._kernels.loops import Corner, add_at, write_at
from attention_jax._kernels.tiling import LogitBlock, Tiling, cast_for_product

# This maps each differentiable field of an `AttentionCall` to its gradient so far. For `score_mod`, that is a list.
Gradients = dict[str, Any]
# The logits depend on these fields.
_SCORING_FIELDS = ("query", "key", "bias", "scale", "soft_cap", "score_mod")
# Those of them whose gradients come from autodiff of each block.
_MODIFYING_FIELDS = ("soft_cap", "score_mod")


class Forward(NamedTuple):
    """The result of the forward pass: the output [B,T,N,Hv], and each row's top logit and Σ exp(z - top), [B,N,T].

    `top` and `total` are kept apart, because their logsumexp would round the total away beside a large top.
    """

    output: Array
    top: Array
    total: Array


class _RowInputs(NamedTuple):
    """What the blocks need to know about each row, [B,N,T]. With e = exp(z - shift), the weights are e / total."""

    inverse_total: Array
    center: Array  # G·O / total
    shift: Array
    dominant_above: Array  # A key is dominant if its e exceeds this.
    unit: Array | None  # The unit of the row's `GradientSums`, or None if the call has no listener.


class _RowTotals(NamedTuple):
    """What the blocks add up for each row."""

    grad_others: Array  # Σ dZ over all keys but the dominant one.
    dominant: Array  # The dominant key's index plus one, or 0 if the row has none.
    norm_sums: GradientSums | None


def gradients(
    tiling: Tiling, call: AttentionCall, forward: Forward, grad_output: Array, visible_keys: Array | None
) -> AttentionCall:
    """Returns the gradient of each field of a padded call.

    `visible_keys` [B,N,T] counts the keys that each row sees. It is needed only if the call has a listener.
    """
    dtype = call.dtype
    # Dividing G by the total saves each block a division.
    inverse_total = divide_or_zero(jnp.sign(forward.total), forward.total)
    centers = jnp.sum(grad_output * forward.output, axis=-1).swapaxes(1, 2) * inverse_total
    units = None
    if call.listener is not None:
        units = GradientSums.unit(grad_output, forward.output).swapaxes(1, 2) * inverse_total
    row_inputs = _RowInputs(inverse_total, centers, finite_top(forward.top), DOMINANT_ABOVE * forward.total, units)

    masked = sparsity.of(call, tiling.queries, tiling.keys)

    def visit_tile(state: tuple[Gradients, _RowTotals], tile: Corner) -> tuple[Gradients, _RowTotals]:
        grads, totals = state
        grads, tile_totals = _add_tile(tiling, call, masked, tile, grad_output, row_inputs, grads)
        return grads, jax.tree.map(lambda x, part: write_at(x, tiling.split_leading(part), *tile), totals, tile_totals)

    given = _numbers(call, (*_SCORING_FIELDS, "value"))
    zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), dtype), given)
    start = meshes.varying_like((zeros, _zero_totals(forward.top.shape, call)), call)
    grads, totals = tiling.over_tiles(call, visit_tile, start)

    grad_dominant = -totals.grad_others
    if call.sink_logits is not None:
        grad_sink = -exp_difference(call.sink_logits[None, :, None], forward.top) * centers
        grads["sink_logits"] = jnp.sum(grad_sink, axis=(0, 2))
        given["sink_logits"] = call.sink_logits
        grad_dominant -= grad_sink
    grad_dominant = jnp.where(totals.dominant > 0, grad_dominant, 0)
    grads = _added(grads, _through_dominant_keys(call, totals.dominant - 1, grad_dominant))

    fields = jax.tree.map(lambda gradient, x: gradient.astype(jnp.result_type(x)), grads, given)
    if call.score_mod is not None:
        fields["score_mod"] = call.score_mod.with_numbers(fields["score_mod"], keep_others=False)
    if totals.norm_sums is not None and units is not None and visible_keys is not None:
        term_sizes = jnp.sum(jnp.abs(grad_output * forward.output), axis=-1).swapaxes(1, 2) * inverse_total
        weight_norms, logit_norms = totals.norm_sums.norms(grad_dominant, term_sizes, visible_keys, units)
        fields["listener"] = RowGradients(
            weights=(weight_norms * forward.total).astype(jnp.float32), logits=logit_norms.astype(jnp.float32)
        )
    return jax.tree.map(lambda _: None, call).replace(**fields)


def _numbers(call: AttentionCall, names: tuple[str, ...]) -> Gradients:
    """Returns those of the fields that the call has, in the form that their gradients take."""
    fields = {name: getattr(call, name) for name in names if getattr(call, name) is not None}
    return {name: x.numbers if name == "score_mod" else x for name, x in fields.items()}


def _with_numbers(call: AttentionCall, fields: Gradients) -> AttentionCall:
    if call.score_mod is not None:
        fields = fields | {"score_mod": call.score_mod.with_numbers(fields["score_mod"])}
    return call.replace(**fields)


def _added(grads: Gradients, more: Gradients) -> Gradients:
    return grads | {name: jax.tree.map(lambda x, y: x + y.astype(x.dtype), grads[name], more[name]) for name in more}


def _zero_totals(shape: tuple[int, ...], call: AttentionCall) -> _RowTotals:
    zeros = jnp.zeros(shape, call.dtype)
    norm_sums = None if call.listener is None else GradientSums(zeros, zeros, zeros)
    return _RowTotals(zeros, jnp.zeros(shape, jnp.int32), norm_sums)


def _add_tile(
    tiling: Tiling,
    call: AttentionCall,
    masked: sparsity.BlockVisibility | None,
    tile: Corner,
    grad_output: Array,
    row_inputs: _RowInputs,
    so_far: Gradients,
) -> tuple[Gradients, _RowTotals]:
    """Adds one tile's part to the gradients, except for what flows through the dominant keys' logits."""
    *_, num_queries, num_keys = call.logits_shape
    first_example, first_head = tile
    dtype = call.dtype
    row_inputs = jax.tree.map(lambda x: tiling.slice_tile(x, tile)[..., None], row_inputs)
    tile_grad_output = tiling.slice_positions(grad_output, tile, 0, num_queries) * row_inputs.inverse_total

    def visit_block(
        state: tuple[Gradients, _RowTotals], corner: Corner, block: LogitBlock
    ) -> tuple[Gradients, _RowTotals]:
        grads = dict(state[0])
        first_query, first_key = corner
        block_grad_output, row = tiling.take_rows((tile_grad_output, row_inputs), first_query)
        block_grad_output = cast_for_product(block_grad_output, block.value)
        exponentials = jnp.exp(minus_top(block.logits, row.shift))
        is_dominant = exponentials > row.dominant_above
        grad_weights = matmul(block_grad_output, block.value.mT, dtype) - row.center
        grad_logits = jnp.where(is_dominant, 0, exponentials * grad_weights)

        index_plus_one = first_key + 1 + jax.lax.broadcasted_iota(jnp.int32, grad_logits.shape, grad_logits.ndim - 1)
        block_totals = _RowTotals(
            grad_others=jnp.sum(grad_logits, axis=-1),
            dominant=row_sum(jnp.where(is_dominant, index_plus_one, 0)),
            norm_sums=None if row.unit is None else GradientSums.of(grad_weights, grad_logits, block.logits, row.unit),
        )
        totals = jax.tree.map(lambda x, part: add_at(x, part, *tiling.origin, first_query), state[1], block_totals)

        if "bias" in grads:
            starts, sizes = locate_block(grads["bias"].shape, (*tile, *corner), tiling.block_shape)
            shared_axes = tuple(axis for axis in range(4) if sizes[axis] == 1)
            grad_bias = jnp.sum(tiling.split_leading(grad_logits), shared_axes, keepdims=True)
            grads["bias"] = add_at(grads["bias"], grad_bias, *starts)
        if call.soft_cap is not None or call.score_mod is not None:
            grad_logits, through_modifications = _through_modifications(tiling, call, block, grad_logits)
            grads = _added(grads, through_modifications)

        grad_scores = cast_for_product(grad_logits, block.key)
        # dK and dV are accumulated transposed, because XLA's fast CPU kernels do not take a transposed left operand.
        # The barrier keeps XLA from folding these small transposes back into the products.
        query_t, grad_output_t = jax.lax.optimization_barrier((block.query.mT, block_grad_output.mT))
        grad_value = matmul(grad_output_t, cast_for_product(exponentials, block.value), dtype)
        grads["query"] = add_at(grads["query"], matmul(grad_scores, block.key, dtype), *tiling.origin, first_query)
        grads["key"] = add_at(grads["key"], matmul(query_t, grad_scores, dtype), *tiling.origin, 0, first_key)
        grads["value"] = add_at(grads["value"], grad_value, *tiling.origin, 0, first_key)
        return grads, totals

    # While the blocks are visited, dQ, dK and dV are the tile's own, and dQ and dK still lack the factor `scale`.
    head_size = call.query.shape[-1]
    value_size = call.value.shape[-1]
    shapes = {"query": (num_queries, head_size), "key": (head_size, num_keys), "value": (value_size, num_keys)}
    zeros = {name: jnp.zeros((*tiling.leading_shape, *shape), dtype) for name, shape in shapes.items()}
    start = meshes.varying_like((so_far | zeros, _zero_totals((*tiling.leading_shape, num_queries), call)), call)
    grads, totals = tiling.over_blocks(call, masked, tile, visit_block, start)

    query = tiling.slice_positions(call.query, tile, 0, num_queries)
    grads["scale"] += jnp.sum(grads["query"] * jnp.where(jnp.isfinite(query), query, 0))
    finished = {
        "query": tiling.split_leading(grads["query"] * call.scale).swapaxes(1, 2),
        "key": jnp.moveaxis(tiling.split_leading(grads["key"] * call.scale), 3, 1),
        "value": jnp.moveaxis(tiling.split_leading(grads["value"]), 3, 1),
    }
    written = {name: write_at(so_far[name], part, first_example, 0, first_head) for name, part in finished.items()}
    return grads | written, totals


def _through_modifications(
    tiling: Tiling, call: AttentionCall, block: LogitBlock, grad_logits: Array
) -> tuple[Array, Gradients]:
    """Carries a block's gradient back through the `score_mod` and the soft-cap, to the scores and to their arrays."""

    def modify(scores: Array, fields: Gradients) -> Array:
        return tiling.cap_and_modify(_with_numbers(call, fields), scores, block.indices)

    _, pull_back = jax.vjp(modify, block.scores, _numbers(call, _MODIFYING_FIELDS))
    grad_scores, grads = pull_back(grad_logits)
    # A `score_mod` need have no finite derivative at a hidden key.
    return jnp.where(grad_logits == 0, 0, grad_scores), grads


def _through_dominant_keys(call: AttentionCall, index: Array, grad_dominant: Array) -> Gradients:
    """Carries the gradient at each row's dominant logit back. `index` [B,N,T] is that logit's key, or -1 for none."""
    has_key = (index >= 0).swapaxes(1, 2)[..., None]
    index = jnp.maximum(index, 0)

    def dominant_logits(fields: dict[str, Array]) -> Array:
        key = jnp.take_along_axis(fields["key"], index.swapaxes(1, 2)[..., None], axis=1, mode="promise_in_bounds")
        # Rows without a dominant key are zeroed, because a hidden query or key may hold NaN.
        products = jnp.where(has_key, fields["query"], 0) * jnp.where(has_key, key, 0)
        logits = fields["scale"] * jnp.sum(products, axis=-1).swapaxes(1, 2)
        logits = _cap_and_modify_one_key(_with_numbers(call, fields), logits, index)
        if "bias" in fields:
            logits += jnp.take_along_axis(fields["bias"], index[..., None], axis=-1, mode="clip")[..., 0]
        return logits

    given = _numbers(call, _SCORING_FIELDS)
    # A traced `score_mod` takes its arrays only in the types that it was traced with.
    given |= {name: jnp.asarray(x, call.dtype) for name, x in given.items() if name != "score_mod"}
    _, pull_back = jax.vjp(dominant_logits, given)
    return pull_back(grad_dominant)[0]


def _cap_and_modify_one_key(call: AttentionCall, scores: Array, key_index: Array) -> Array:
    """Does for one score in each row, [B,N,T], what `AttentionCall.cap_and_modify` does for all."""
    if call.score_mod is None:
        return call.cap_and_modify(scores, call.indices)

    def of_row(score: Array, *index: Array) -> Array:
        return call.cap_and_modify(score.reshape(1, 1, 1, 1), Indices(*(x[None] for x in index))).reshape(())

    rows = jnp.meshgrid(*call.indices[:3], indexing="ij")
    return jax.vmap(jax.vmap(jax.vmap(of_row)))(scores, *rows, key_index)
