"""The cuDNN back end, through `jax.nn.dot_product_attention`.

It accepts only the problems for which cuDNN follows this package's conventions.
"""

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax.fused.problem import Problem


def unmet_requirements(problem: Problem) -> list[str]:
    """Lists, in words, what the problem lacks for cuDNN to run it."""
    query = problem.query
    key = problem.key
    value = problem.value
    requirements = {
        "an NVIDIA GPU": jax.default_backend() == "gpu" and "NVIDIA" in jax.devices()[0].device_kind.upper(),
        "bfloat16 or float16 inputs of one type": query.dtype == key.dtype == value.dtype
        and query.dtype in (jnp.bfloat16, jnp.float16),
        "one head size, a multiple of 8 up to 128": query.shape[-1] == value.shape[-1] in range(8, 129, 8),
        "a Python number as the scale": isinstance(problem.scale, float),
        "no soft-cap and no sink": problem.soft_cap is None and problem.sink_logits is None,
        "no bias, mask, lengths or offset, which could leave a row empty": not problem.may_hide_positions,
        "a window that ends at the query": problem.right in (None, 0),
    }
    return [requirement for requirement, is_met in requirements.items() if not is_met]


def attend(problem: Problem) -> Array:
    """Returns the output of a flattened problem that meets every requirement."""
    return jax.nn.dot_product_attention(
        problem.query,
        problem.key,
        problem.value,
        scale=float(problem.scale),
        is_causal=problem.right == 0,
        local_window_size=None if problem.left is None else (min(problem.left, problem.key.shape[-3]), 0),
        implementation="cudnn",
    )
