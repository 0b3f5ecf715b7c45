"""The size of W_Q, W_K and W_V, or of their gradients or updates, head by head."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.nn import Attention
from attention_jax.probes.sites import find_sites
from attention_jax.probes.tally import Statistics


def projection_norms(model: nnx.Module) -> dict[str, dict[str, Array]]:
    """{site: {"query": [N], "key": [K], "value": [K]}}: the Frobenius norm of each head's part of each kernel.

    `model` may also be gradients or updates in a model's shape. A projection that a layer lacks is left out.
    """
    norms: dict[str, dict[str, Array]] = {}
    for site, layer in find_sites(model).items():
        norms[site] = {}
        for name in ("query", "key", "value"):
            if (projection := getattr(layer, name)) is not None:
                kernel = projection.kernel[...].astype(jnp.float32)
                if isinstance(layer, Attention):
                    kernel = kernel.reshape(*kernel.shape[:-1], -1, layer.head_dim)
                norms[site][name] = jnp.sqrt(jnp.sum(kernel**2, axis=(*range(kernel.ndim - 2), -1)))
    return norms


def with_projection_norms(statistics: dict[str, Statistics], model: nnx.Module, what: str) -> dict[str, Statistics]:
    """Each site's statistics, and its projections' norms as "query_WHAT" and so on."""
    norms = projection_norms(model)
    return {
        site: known | {f"{name}_{what}": x for name, x in norms[site].items()} for site, known in statistics.items()
    }
