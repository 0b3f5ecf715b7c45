"""The attention maps of one of our models, from a call whose loops are unrolled.

The analyses need this where an edit differs from one step of a recurrent decoder to the next.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.nn.request import Request, attend_densely
from attention_jax.probes import sites
from attention_jax.probes.names import with_sites_in_order


def unrolled_maps(fn: Callable[[Any], Any], model: nnx.Module) -> tuple[Any, dict[str, Array]]:
    """Returns what `probes.attention_maps(fn)(model)` does."""
    calls: dict[str, list[Array]] = {}

    def site_fn(path: str, query: Array, key: Array, value: Array, request: Request) -> Array:
        # Without `jit`, `debug_infs` would report the -inf that hides a key.
        with jax.debug_infs(False):
            output, weights = attend_densely(query, key, value, request)
        calls.setdefault(path, []).append(weights)
        return output

    copy = nnx.clone(model)
    with jax.disable_jit(), sites.rewired(copy, site_fn):
        result = fn(copy)
    return result, with_sites_in_order({path: jnp.concatenate(x, axis=-2) for path, x in calls.items()})
