"""The size of W_Q, W_K and W_V, or of their gradients or updates, head by head."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.probes import sites
from attention_jax.stats.tally import Summary


def projection_norms(model: nnx.Module) -> dict[str, dict[str, Array]]:
    """{site: {"query": [N], "key": [K], "value": [K]}}: the Frobenius norm of each head's part of each kernel.

    `model` may also be gradients or updates in a model's shape. A projection that a layer lacks is left out.
    """
    layers = sites.find_layers(model)
    norms = {path: _norms(layer) for path, layer in layers.items()}
    return sites.by_site(layers, layers, lambda path, index: {name: x[index] for name, x in norms[path].items()})


def with_projection_norms(statistics: dict[str, Summary], model: nnx.Module, what: str) -> dict[str, Summary]:
    """Each site's statistics, and its projections' norms as "query_WHAT" and so on."""
    norms = projection_norms(model)
    return {
        site: known | {f"{name}_{what}": x for name, x in norms[site].items()} for site, known in statistics.items()
    }


def _norms(layer: sites.Layer) -> dict[str, Array]:
    """Each is [sites, heads]."""
    kernels = {name: layer.kernel(name) for name in ("query", "key", "value")}
    return {
        name: jnp.sqrt(jnp.sum(kernel.astype(jnp.float32) ** 2, axis=(1, 3)))
        for name, kernel in kernels.items()
        if kernel is not None
    }
