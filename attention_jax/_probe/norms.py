"""The size of each head's parameters, gradients or updates, in the layers that we know."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from attention_jax._core.stats import tally
from attention_jax._probe import sites
from attention_jax._probe.names import with_sites_in_order


def projection_norms(model: nnx.Module) -> dict[str, dict[str, Float[Array, " _heads"]]]:
    """Computes the Frobenius norm of each head's part of W_Q, W_K and W_V.

    Args:
        model: An NNX model, or gradients or updates in a model's shape.

    Returns:
        {site: {"query": [N], "key": [K], "value": [K]}}, without the projections that a layer lacks.
    """
    layers = sites.find_layers(model)
    norms = {path: _kernel_norms(layer) for path, layer in layers.items()}
    by_site = {site: (path, index) for path, layer in layers.items() for index, site in enumerate(layer.sites)}
    return with_sites_in_order(
        {site: {name: x[index] for name, x in norms[path].items()} for site, (path, index) in by_site.items()}
    )


def with_projection_norms(
    statistics: dict[str, tally.Summary], model: nnx.Module, what: str
) -> dict[str, tally.Summary]:
    """Adds the projection norms of `model` to each site's statistics, as "query_<what>", "key_<what>" and so on."""
    norms = projection_norms(model)
    return {
        site: known | {f"{name}_{what}": x for name, x in norms.get(site, {}).items()}
        for site, known in statistics.items()
    }


def _kernel_norms(layer: sites.KnownLayer) -> dict[str, Array]:
    """Returns norms [sites, heads] for each projection that the layer has."""
    kernels = {name: layer.kernel(name) for name in ("query", "key", "value")}
    return {
        name: jnp.sqrt(jnp.sum(kernel.astype(jnp.float32) ** 2, axis=(1, 3)))
        for name, kernel in kernels.items()
        if kernel is not None
    }
