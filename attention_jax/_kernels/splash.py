"""The TPU back end, through JAX's splash attention kernel.

The kernel takes one example, lengths that its blocks divide, a band that is known while tracing, segments, sinks and a
fixed soft-cap. It takes any other limit as a T×S mask, and has neither a bias nor a scale. This module restates a
call in those terms, and divides it among a mesh's devices, which the compiler cannot do for a kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from attention_jax._core import composition, meshes
from attention_jax._core.call import AttentionCall
from attention_jax._core.conventions import repeat_heads
from attention_jax._core.mask import Mask

# A TPU's vectors have this many lanes. Blocks and heads are made a multiple of it.
_LANES = 128
# Not tuned, since no TPU has timed it.
_LARGEST_BLOCK = 512
# The kernel gives an empty row NaN or the mean of some values, unless it has a sink. This one is above the logit that
# the kernel gives a hidden key, so it takes all of an empty row's weight, and none of any other row's.
_LOWEST_SINK = -0.35 * float(np.finfo(np.float32).max)


def has_device() -> bool:
    return jax.default_backend() == "tpu"


def attend(call: AttentionCall, *, interpret: bool = False) -> Array:
    """Returns the output of a call that uses no feature which splash lacks. With `interpret`, a CPU can run it."""
    soft_cap = None if call.soft_cap is None else float(call.soft_cap)
    return _attend(call.replace(soft_cap=None), soft_cap, interpret)


@jax.jit(static_argnames=("soft_cap", "interpret"))
def _attend(call: AttentionCall, soft_cap: float | None, interpret: bool) -> Array:
    shape = (*call.query.shape[:-1], call.value.shape[-1])
    *batch_axes, query_axes, head_axes, _ = meshes.explicit_axes(call.query)

    def run(call: AttentionCall) -> Array:
        if _sees_nothing(call):
            return jnp.zeros(shape, call.value.dtype)
        local = functools.partial(_attend_on_one_device, soft_cap=soft_cap, interpret=interpret)
        return _on_each_device(local, _as_band_or_array(call.flattened()), jax.tree.leaves(head_axes)).reshape(shape)

    output_spec = PartitionSpec(*batch_axes, query_axes, head_axes, None)
    return meshes.with_automatic_axes(run, call.query, output_spec)(call)


def _as_band_or_array(call: AttentionCall) -> AttentionCall:
    """Writes out any other mask before the call is divided, since a `mask_mod` counts examples and heads as a whole."""
    if call.mask.is_band:
        return call
    *_, num_queries, num_keys = call.logits_shape
    array = call.mask.to_array(call.query, call.key, call.indices)
    array = jnp.ones((1, 1, 1, 1), bool) if array is None else array
    return call.replace(mask=Mask(array=jnp.broadcast_to(array, (*array.shape[:2], num_queries, num_keys))))


def _sees_nothing(call: AttentionCall) -> bool:
    """Whether it is known while tracing that no query sees a key. The kernel needs at least one block to run."""
    *_, num_queries, num_keys = call.logits_shape
    if 0 in call.logits_shape:
        return True
    lowest, highest = call.distance_limits
    return call.mask.traced_offset is None and bool(highest <= -num_queries or lowest >= num_keys)


def _on_each_device(
    function: Callable[[AttentionCall], Array], call: AttentionCall, explicit_head_axes: list[str]
) -> Array:
    """Calls `function` on each device's share of the examples and heads."""
    mesh = jax.typeof(call.query).sharding.mesh
    free_axes = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not free_axes:
        return function(call)
    batch, heads, _, _ = call.logits_shape
    # An automatic sharding is not known while tracing, so each axis divides the examples if it can, or else the heads.
    batch_axes: tuple[str, ...] = ()
    head_axes: tuple[str, ...] = ()
    for name in free_axes:
        if name not in explicit_head_axes and batch % mesh.shape[name] == 0:
            batch //= mesh.shape[name]
            batch_axes += (name,)
        elif heads % mesh.shape[name] == 0:
            heads //= mesh.shape[name]
            head_axes += (name,)
    head_shards = math.prod(mesh.shape[name] for name in head_axes)
    key_heads = math.lcm(call.key.shape[2], head_shards)
    call = call.replace(key=repeat_heads(call.key, key_heads), value=repeat_heads(call.value, key_heads))

    def spec_of(x: Array | None, *axes: tuple[str, ...]) -> PartitionSpec | None:
        if x is None:
            return None
        # An axis of size 1 is shared by all examples or heads.
        return PartitionSpec(*(names if names and x.shape[index] > 1 else None for index, names in enumerate(axes)))

    def with_specs(record: Any, layouts: dict[str, tuple]) -> Any:
        sharded = {name: spec_of(getattr(record, name), *axes) for name, axes in layouts.items()}
        return jax.tree.map(lambda _: PartitionSpec(), record).replace(**sharded)

    by_position = dict.fromkeys(("query", "key", "value"), (batch_axes, (), head_axes))
    by_example = dict.fromkeys(("query_lengths", "key_lengths"), (batch_axes,))
    specs = with_specs(call, {**by_position, "sink_logits": (head_axes,)})
    specs = specs.replace(mask=with_specs(call.mask, {**by_example, "array": (batch_axes, head_axes)}))
    # The kernel does not declare how its results vary between devices, so that cannot be checked.
    return jax.shard_map(
        function, mesh=mesh, in_specs=(specs,), out_specs=specs.query, axis_names=set(free_axes), check_vma=False
    )(call)


def _attend_on_one_device(call: AttentionCall, *, soft_cap: float | None, interpret: bool) -> Array:
    # Pallas is slow to import.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, num_queries, num_keys = call.logits_shape
    query_block, padded_queries = _block_and_padded_length(num_queries)
    key_block, padded_keys = _block_and_padded_length(num_keys)
    blocks = splash.BlockSizes(
        block_q=query_block,
        block_kv=key_block,
        block_q_dkv=query_block,
        block_kv_dkv=key_block,
        block_q_dq=query_block,
        block_kv_dq=key_block,
    )

    def make_kernel(mask: Any) -> Any:
        kernel = splash.make_splash_mha_single_device(
            mask, block_sizes=blocks, attn_logits_soft_cap=soft_cap, interpret=interpret
        )
        if isinstance(mask, Array):
            # JAX turns this flag into an array and then branches on it, which fails under `jit`.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel

    sinks = jnp.full(heads, _LOWEST_SINK, jnp.float32)
    if call.sink_logits is not None:
        sinks = jnp.maximum(call.sink_logits.astype(jnp.float32), sinks)
    # The kernel returns the sinks' gradient in its output's type, so the sinks must have that type.
    sinks = sinks.astype(_kernel_type(call))

    run = _run_with_band if call.mask.is_band else _run_with_mask
    output = run(call, make_kernel, sinks, (padded_queries, padded_keys))
    return output[:, :, :num_queries, : call.value.shape[-1]].swapaxes(1, 2).astype(call.value.dtype)


def _run_with_mask(call: AttentionCall, make_kernel: Callable, sinks: Array, padded: tuple[int, int]) -> Array:
    """Gives the kernel all limits as one T×S mask."""
    mask = call.mask.array
    assert mask is not None
    inputs = _in_kernel_layout(call, *composition.guarded_inputs(call.replace(guard=True), mask))
    mask = _pad(_pad(mask, 2, padded[0]), 3, padded[1])
    if len(mask) == 1:
        return jax.vmap(functools.partial(make_kernel(mask[0]), sinks=sinks))(*inputs)
    # A mask decides which blocks run, so examples with masks of their own take turns.
    return jax.lax.map(lambda x: make_kernel(x[0])(*x[1:], sinks=sinks), (mask, *inputs))


def _run_with_band(call: AttentionCall, make_kernel: Callable, sinks: Array, padded: tuple[int, int]) -> Array:
    """Gives the kernel the causal and window limits as a band, and the lengths as segments."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, _, num_keys = call.logits_shape
    band: splash.Mask = splash.FullMask(padded)
    if call.mask.right is not None:
        lowest, highest = map(int, call.distance_limits)
        band = splash.LocalMask(padded, (None if call.mask.left is None else -lowest, highest), offset=0)
    query_sees, key_is_seen = _positions_in_use(call)
    inputs = [call.query, call.key, call.value]
    if call.may_hide_positions:
        # A weight of zero does not hide NaN.
        in_use = (query_sees, key_is_seen, key_is_seen)
        inputs = [jnp.where(used[..., None, None], x, 0) for used, x in zip(in_use, inputs, strict=True)]
    segments = None
    if call.mask.has_lengths or padded[1] > num_keys:
        # Positions in use are segment 1. The other queries are 2 and the other keys 0, so they meet nothing.
        query_ids = 2 - _pad(query_sees.astype(jnp.int32), 1, padded[0])
        segments = splash.SegmentIds(query_ids, _pad(key_is_seen.astype(jnp.int32), 1, padded[1]))
    kernel = make_kernel(splash.MultiHeadMask([band] * heads))
    return jax.vmap(functools.partial(kernel, sinks=sinks))(*_in_kernel_layout(call, *inputs), segments)


def _positions_in_use(call: AttentionCall) -> tuple[Array, Array]:
    """Returns which queries see a key, [B,T], and which keys a query sees, [B,S], under the band and the lengths."""
    batch, _, num_queries, num_keys = call.logits_shape
    lowest, highest = call.distance_limits

    def ends(lengths: Array | None, size: int) -> Array:
        return jnp.full((batch, 1), size) if lengths is None else jnp.clip(lengths, 0, size)[:, None]

    query_end = ends(call.mask.query_lengths, num_queries)
    key_end = ends(call.mask.key_lengths, num_keys)
    i = jnp.arange(num_queries)[None]
    j = jnp.arange(num_keys)[None]
    query_sees = (i < query_end) & (jnp.maximum(i + lowest, 0) <= jnp.minimum(i + highest, key_end - 1))
    key_is_seen = (j < key_end) & (jnp.maximum(j - highest, 0) <= jnp.minimum(j - lowest, query_end - 1))
    return query_sees, key_is_seen


def _in_kernel_layout(call: AttentionCall, query: Array, key: Array, value: Array) -> tuple[Array, ...]:
    """Scales the queries, and returns all three padded, as [B,N,length,H]."""
    dtype = _kernel_type(call)

    def arrange(x: Array) -> Array:
        _, length = _block_and_padded_length(x.shape[1])
        return _pad(_pad(x.astype(dtype), 1, length), 3, _round_up(x.shape[3], _LANES)).swapaxes(1, 2)

    return arrange(query.astype(jnp.float32) * call.scale), arrange(key), arrange(value)


def _kernel_type(call: AttentionCall) -> Any:
    """Returns bfloat16 if all inputs have it, and otherwise float32, which holds any float16 exactly."""
    is_bfloat16 = call.query.dtype == call.key.dtype == call.value.dtype == jnp.bfloat16
    return jnp.bfloat16 if is_bfloat16 else jnp.float32


def _block_and_padded_length(length: int) -> tuple[int, int]:
    """Spreads the length evenly over the fewest blocks, so that little is padding."""
    blocks = math.ceil(length / _LARGEST_BLOCK)
    block = _round_up(math.ceil(length / blocks), _LANES)
    return block, blocks * block


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _pad(x: Array, axis: int, size: int) -> Array:
    return jnp.pad(x, [(0, size - x.shape[axis] if index == axis else 0) for index in range(x.ndim)])
