"""The cuDNN back end, through `jax.nn.dot_product_attention`.

The kernel knows a causal limit, a window that ends at the query, and lengths. It takes all else as one T×S bias. This
module restates a call in those terms, and keeps from the kernel what it gets wrong: rows without a visible key, and
NaN where nothing looks.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import composition
from attention_jax._core.call import AttentionCall

_HEAD_MULTIPLE = 8
_KEY_BLOCK = 128


def has_device() -> bool:
    """Whether JAX's default device is a GPU that the kernel runs on."""
    return _compute_capability() >= 8


def largest_head_size() -> int:
    return 128 if _compute_capability() == 8 else 256


def attend(call: AttentionCall) -> Array:
    """Returns the output of a call that uses no feature which cuDNN lacks."""
    scale = float(call.scale)
    if scale <= 0:
        # The kernel may scale after it has masked, which needs a positive scale.
        call = call.replace(query=call.query * (-1 if scale else 0))
        scale = abs(scale) or 1.0
    output = _attend_flattened(call.flattened(), scale)
    return output.reshape(*call.query.shape[:-1], call.value.shape[-1])


# Outside `jit`, the T×S mask would be stored even where only its rows' and columns' sums are needed.
@jax.jit(static_argnames="scale")
def _attend_flattened(call: AttentionCall, scale: float) -> Array:
    _, _, num_queries, num_keys = call.logits_shape
    value_size = call.value.shape[-1]
    if 0 in call.logits_shape:
        return jnp.zeros((*call.query.shape[:-1], value_size), call.value.dtype)

    bias, mask = call.whole_bias_and_mask()
    query, key, value = composition.guarded_inputs(call.replace(guard=True), mask)

    # JAX refuses the gradient of an odd length.
    extra_queries = num_queries % 2
    if _kernel_knows_limits(call):
        extra_keys = num_keys % 2
        options = _as_limits(call, is_padded=bool(extra_queries or extra_keys))
    else:
        # With a bias, a block that is half full of keys can give NaN: https://github.com/pytorch/pytorch/issues/196678
        extra_keys = -num_keys % _KEY_BLOCK
        options = _as_bias(call, bias, mask, extra_queries, extra_keys)

    # The kernel takes one head size. Zeros that are added to the heads change no product.
    head_size = -(-max(query.shape[-1], value_size) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE

    def pad(x: Array, extra: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, head_size - x.shape[-1])))

    inputs = (pad(query, extra_queries), pad(key, extra_keys), pad(value, extra_keys))
    output = jax.nn.dot_product_attention(*inputs, **options, scale=scale, implementation="cudnn")
    output = output[:, :num_queries, :, :value_size]
    if call.may_hide_positions and mask is not None:
        output = jnp.where(jnp.any(mask, axis=-1).swapaxes(1, 2)[..., None], output, 0)
    return output


def _kernel_knows_limits(call: AttentionCall) -> bool:
    """Whether the kernel's own limits hide all that the call hides, so that no T×S array is needed."""
    _, _, num_queries, num_keys = call.logits_shape
    if call.bias is not None or not call.mask.is_band or min(num_queries, num_keys) == 1:
        return False
    if call.mask.right is None:
        return True
    return _is_plainly_causal(call) and (call.mask.left is None or num_queries <= num_keys)


def _is_plainly_causal(call: AttentionCall) -> bool:
    """Whether the last key that query i may see is key i, as the kernel's causal limit has it."""
    return (
        call.mask.traced_offset is None
        and call.mask.right is not None
        and call.mask.static_offset + call.mask.right == 0
    )


def _as_limits(call: AttentionCall, *, is_padded: bool) -> dict[str, Any]:
    """Returns the arguments of `jax.nn` for a call whose limits the kernel knows."""
    batch, _, num_queries, num_keys = call.logits_shape
    options: dict[str, Any] = {"is_causal": call.mask.right is not None}
    reach = num_queries
    if call.mask.left is not None and call.mask.left - call.mask.static_offset < num_queries:
        reach = call.mask.left - call.mask.static_offset
        options["local_window_size"] = (reach, 0)
    if not is_padded and not call.mask.has_lengths:
        return options

    def at_least_one(lengths: Array | None, size: int) -> Array:
        return jnp.full(batch, size, jnp.int32) if lengths is None else jnp.clip(lengths, 1, size)

    key_lengths = at_least_one(call.mask.key_lengths, num_keys)
    # A query whose window lies past the last key counts as padding.
    query_lengths = jnp.minimum(at_least_one(call.mask.query_lengths, num_queries), key_lengths + reach)
    return options | {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}


def _as_bias(
    call: AttentionCall, bias: Array | None, mask: Array | None, extra_queries: int, extra_keys: int
) -> dict[str, Any]:
    """Returns the arguments of `jax.nn` for any call, with a mask or a bias that has both lengths in full."""
    _, _, num_queries, num_keys = call.logits_shape
    mask = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    mask = jnp.broadcast_to(mask, (*mask.shape[:2], num_queries, num_keys))
    padding = ((0, 0), (0, 0), (0, extra_queries), (0, extra_keys))
    padded_mask = jnp.pad(mask, padding)
    # An empty row is shown every key. Its output is replaced by zeros, so it passes back no gradient.
    padded_mask |= ~jnp.any(padded_mask, axis=-1, keepdims=True)
    # The mask holds the causal limit too. Naming the limit lets the kernel skip blocks.
    is_causal = _is_plainly_causal(call)
    dtype = call.query.dtype
    if bias is None and dtype == jnp.bfloat16:
        # JAX turns a mask into a bias of -2⁴¹, whose gradient it can skip. In float16 it would use only -2¹⁵.
        return {"mask": padded_mask, "is_causal": is_causal}
    relative = jnp.zeros(mask.shape, dtype)
    if bias is not None:
        # The kernel reads the bias in half precision. Measured from each row's top, it keeps the digits that matter.
        bias = bias.astype(call.dtype)
        top = jax.lax.stop_gradient(jnp.max(jnp.where(mask, bias, -jnp.inf), axis=-1, keepdims=True))
        relative = jnp.where(mask, bias - top, 0).astype(dtype)
    return {"bias": jnp.where(padded_mask, jnp.pad(relative, padding), -jnp.inf), "is_causal": is_causal}


def _compute_capability() -> int:
    """Returns the default device's major version: 8 for Ampere, 9 for Hopper, and 0 if it is not NVIDIA's."""
    device = jax.local_devices()[0]
    return int(float(device.compute_capability)) if "cuda" in device.client.platform_version.lower() else 0
