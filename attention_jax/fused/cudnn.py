"""The cuDNN back end, through `jax.nn.dot_product_attention`. It takes only what keeps our conventions."""

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax.fused.problem import Problem


def refusals(problem: Problem) -> list[str]:
    """What the problem would need for cuDNN to run it."""
    query, key, value = problem.query, problem.key, problem.value
    needs = {
        "an NVIDIA GPU": jax.default_backend() == "gpu" and "NVIDIA" in jax.devices()[0].device_kind.upper(),
        "bfloat16 or float16 inputs of one type": query.dtype == key.dtype == value.dtype
        and query.dtype in (jnp.bfloat16, jnp.float16),
        "one head size, a multiple of 8 up to 128": query.shape[-1] == value.shape[-1] in range(8, 129, 8),
        "a Python number as the scale": isinstance(problem.scale, float),
        "no soft-cap and no sink": problem.soft_cap is None and problem.sink_logits is None,
        "no bias, mask, lengths or offset, which could leave a row empty": not problem.may_hide_positions,
        "a window that ends at the query": problem.right in (None, 0),
    }
    return [need for need, met in needs.items() if not met]


def attend(problem: Problem) -> Array:
    return jax.nn.dot_product_attention(
        problem.query,
        problem.key,
        problem.value,
        scale=float(problem.scale),
        is_causal=problem.right == 0,
        local_window_size=None if problem.left is None else (min(problem.left, problem.key.shape[-3]), 0),
        implementation="cudnn",
    )
