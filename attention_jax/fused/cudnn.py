"""The cuDNN back end, through `jax.nn.dot_product_attention`.

The kernel knows a causal limit, a window that ends at the query, and lengths. It takes all else as one T×S bias. This
module restates a problem in those terms, and keeps from the kernel what it gets wrong: rows without a visible key, and
NaN where nothing looks.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax import masks
from attention_jax._core import composition
from attention_jax.fused.problem import Problem

_HEAD_MULTIPLE = 8
_KEY_BLOCK = 128


def has_device() -> bool:
    """Whether JAX's default device is a GPU that the kernel runs on."""
    return _compute_capability() >= 8


def largest_head_size() -> int:
    return 128 if _compute_capability() == 8 else 256


def attend(problem: Problem) -> Array:
    """Returns the output of a problem that uses no feature which cuDNN lacks."""
    scale = float(problem.scale)
    if scale <= 0:
        # The kernel may scale after it has masked, which needs a positive scale.
        problem = dataclasses.replace(problem, query=problem.query * (-1 if scale else 0))
        scale = abs(scale) or 1.0
    output = _attend_flattened(problem.flattened().with_whole_mask(), scale)
    return output.reshape(*problem.query.shape[:-1], problem.value.shape[-1])


# Outside `jit`, the T×S mask would be stored even where only its rows' and columns' sums are needed.
@jax.jit(static_argnames="scale")
def _attend_flattened(problem: Problem, scale: float) -> Array:
    _, _, num_queries, num_keys = problem.logits_shape
    query = problem.query
    key = problem.key
    value = problem.value
    value_size = value.shape[-1]
    if 0 in problem.logits_shape:
        return jnp.zeros((*query.shape[:-1], value_size), value.dtype)

    limits = problem.within_limits(jnp.arange(num_queries), jnp.arange(num_keys))
    mask = masks.combine(problem.mask, limits)
    bias, mask = composition.resolve_visibility(problem.logits_shape, problem.bias, mask)
    if problem.may_hide_positions:
        query, key, value = composition.zero_unseen(query, key, value, mask)

    # JAX refuses the gradient of an odd length.
    extra_queries = num_queries % 2
    if _kernel_knows_limits(problem):
        extra_keys = num_keys % 2
        options = _as_limits(problem, is_padded=bool(extra_queries or extra_keys))
    else:
        # With a bias, a block that is half full of keys can give NaN: https://github.com/pytorch/pytorch/issues/196678
        extra_keys = -num_keys % _KEY_BLOCK
        options = _as_bias(problem, bias, mask, extra_queries, extra_keys)

    # The kernel takes one head size. Zeros that are added to the heads change no product.
    head_size = -(-max(query.shape[-1], value_size) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE

    def pad(x: Array, extra: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, head_size - x.shape[-1])))

    inputs = (pad(query, extra_queries), pad(key, extra_keys), pad(value, extra_keys))
    output = jax.nn.dot_product_attention(*inputs, **options, scale=scale, implementation="cudnn")
    output = output[:, :num_queries, :, :value_size]
    if problem.may_hide_positions and mask is not None:
        output = jnp.where(jnp.any(mask, axis=-1).swapaxes(1, 2)[..., None], output, 0)
    return output


def _kernel_knows_limits(problem: Problem) -> bool:
    """Whether the kernel's own limits hide all that the problem hides, so that no T×S array is needed."""
    _, _, num_queries, num_keys = problem.logits_shape
    if problem.bias is not None or problem.mask is not None or min(num_queries, num_keys) == 1:
        return False
    if problem.right is None:
        return True
    return _is_plainly_causal(problem) and (problem.left is None or num_queries <= num_keys)


def _is_plainly_causal(problem: Problem) -> bool:
    """Whether the last key that query i may see is key i, as the kernel's causal limit has it."""
    return problem.traced_offset is None and problem.right is not None and problem.static_offset + problem.right == 0


def _as_limits(problem: Problem, *, is_padded: bool) -> dict[str, Any]:
    """Returns the arguments of `jax.nn` for a problem whose limits the kernel knows."""
    batch, _, num_queries, num_keys = problem.logits_shape
    options: dict[str, Any] = {"is_causal": problem.right is not None}
    reach = num_queries
    if problem.left is not None and problem.left - problem.static_offset < num_queries:
        reach = problem.left - problem.static_offset
        options["local_window_size"] = (reach, 0)
    if not is_padded and problem.query_lengths is None and problem.key_lengths is None:
        return options

    def at_least_one(lengths: Array | None, size: int) -> Array:
        return jnp.full(batch, size, jnp.int32) if lengths is None else jnp.clip(lengths, 1, size)

    key_lengths = at_least_one(problem.key_lengths, num_keys)
    # A query whose window lies past the last key counts as padding.
    query_lengths = jnp.minimum(at_least_one(problem.query_lengths, num_queries), key_lengths + reach)
    return options | {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}


def _as_bias(
    problem: Problem, bias: Array | None, mask: Array | None, extra_queries: int, extra_keys: int
) -> dict[str, Any]:
    """Returns the arguments of `jax.nn` for any problem, with a mask or a bias that has both lengths in full."""
    _, _, num_queries, num_keys = problem.logits_shape
    mask = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], num_queries, num_keys))
    padding = ((0, 0), (0, 0), (0, extra_queries), (0, extra_keys))
    padded_mask = jnp.pad(mask, padding)
    # An empty row is shown every key. Its output is replaced by zeros, so it passes back no gradient.
    padded_mask |= ~jnp.any(padded_mask, axis=-1, keepdims=True)
    # The mask holds the causal limit too. Naming the limit lets the kernel skip blocks.
    is_causal = _is_plainly_causal(problem)
    dtype = problem.query.dtype
    if bias is None and dtype == jnp.bfloat16:
        # JAX turns a mask into a bias of -2⁴¹, whose gradient it can skip. In float16 it would use only -2¹⁵.
        return {"mask": padded_mask, "is_causal": is_causal}
    relative = jnp.zeros(mask.shape, dtype)
    if bias is not None:
        # The kernel reads the bias in half precision. Measured from each row's top, it keeps the digits that matter.
        bias = bias.astype(problem.dtype)
        top = jax.lax.stop_gradient(jnp.max(jnp.where(mask, bias, -jnp.inf), axis=-1, keepdims=True))
        relative = jnp.where(mask, bias - top, 0).astype(dtype)
    return {"bias": jnp.where(padded_mask, jnp.pad(relative, padding), -jnp.inf), "is_causal": is_causal}


def _compute_capability() -> int:
    """Returns the default device's major version: 8 for Ampere, 9 for Hopper, and 0 if it is not NVIDIA's."""
    device = jax.local_devices()[0]
    return int(float(device.compute_capability)) if "cuda" in device.client.platform_version.lower() else 0
