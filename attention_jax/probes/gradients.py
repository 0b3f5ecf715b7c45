"""Probes of the backward pass.

`value_and_grad` measures the gradient inside each head, `position_gradients` the gradient at each source token, and
`projection_norms` the size of each head's parameters, gradients or updates.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from attention_jax._core import meshes
from attention_jax._core.numerics import safe_norm
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.nn.request import Request
from attention_jax.probes import measuring, sites
from attention_jax.stats import tally


def value_and_grad(
    fn: Callable[..., Any], *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any, dict[str, tally.Summary]]]:
    """Differentiates a loss, and measures the gradient that passes through every attention head.

    Each site has the statistics of `observe`, and by head:

    - `gradient_rows`: how many rows a finite gradient reaches. The statistics below are over those;
    - `nonfinite_gradient`: the share of the reached rows whose logits or gradient are not finite;
    - `weight_gradient`, `logit_gradient`: the root mean square over rows of a row's gradient norm, at the weights
      (masked and centered) and at the logits; and for each, `..._quantiles` [N,5] at 10, 25, 50, 75 and 90%;
    - `logit_gradient_histogram` [N,72]: rows counted by that norm, two bins to a decade from 1e-30 to 1e6;
    - `transmission_quantiles` [N,5], `starved` and `concentration`.

    It also has `query_gradient`, `key_gradient` and `value_gradient`, the norms of the gradients of W_Q, W_K and W_V.

    It works under `jit`, `scan`, `remat`, `vmap` and `shard_map`, and needs no T×S array where attention is fused.

    Args:
        fn: A loss fn(model, *args) that runs the NNX model passed to it.
        has_aux: Whether `fn` returns a pair of the loss and anything else, as in `jax.value_and_grad`.

    Returns:
        A function with the arguments of `fn` that returns (value, gradients, {site: statistics}). The first two are
        those of `jax.value_and_grad`, up to rounding. The gradients are a copy of the model in which each `nnx.Param`
        holds its gradient.

    Example:
        >>> import jax
        >>> from flax import nnx
        >>> from attention_jax import nn, probes
        >>> layer = nn.Attention(nn.AttentionSpec(), width=8, num_heads=2, rngs=nnx.Rngs(0))
        >>> probed = jax.jit(probes.value_and_grad(lambda layer, x: layer(x).sum()))
        >>> x = jax.random.normal(jax.random.key(0), (1, 6, 8))
        >>> for scale in (0.1, 1000):  # Large inputs saturate the softmax, which then passes no gradient.
        ...     value, gradients, sites = probed(layer, scale * x)
        ...     print(sites["attention"]["starved"].round(1).tolist())
        [0.0, 0.0]
        [1.0, 1.0]
    """

    @functools.wraps(fn)
    def probed(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, tally.Summary]]:
        layers = sites.find_layers(model)
        # The loss does not depend on these. Their gradients are the tallies, as `measuring` explains.
        dummies = {path: layer.zeros_by_head(tally.width(gradients=True)) for path, layer in layers.items()}
        structure, params, *rest = nnx.split(model, nnx.Param, ...)
        reached = set()

        def loss(params: Any, dummies: dict[str, Array]) -> Any:
            def site_fn(
                path: str, index: Array | int, query: Array, key: Array, value: Array, request: Request
            ) -> Array:
                reached.add(path)
                tally_dummy = jnp.sum(jnp.where(layers[path].is_running(index), dummies[path], 0), axis=0)
                measuring.check_heads(path, query, len(tally_dummy))
                return measuring.attend_and_tally_backward(query, key, value, request, tally_dummy)

            return fn(sites.rewire(nnx.merge(structure, params, *rest, copy=True), site_fn), *args, **kwargs)

        value, (gradients, tallies) = jax.value_and_grad(loss, (0, 1), has_aux=has_aux)(params, dummies)
        sites.require_reached(reached)
        gradients = nnx.merge(structure, gradients, *rest, copy=True)
        statistics = sites.by_site(layers, reached, lambda path, index: layers[path].summarize(tallies[path], index))
        return value, gradients, with_projection_norms(statistics, gradients, "gradient")

    return probed


def position_gradients(
    fn: Callable[..., Float[Array, ""]],
) -> Callable[..., tuple[Float[Array, ""], Float[Array, "B S"]]]:
    """Measures how much gradient reaches each source position, through recurrence, attention or both.

        norm[b, s] = ‖∂loss / ∂embedding[b, s]‖

    Args:
        fn: A loss fn(model, source, *args), where `model` is one of this library's and `source` is a `Sequences`.

    Returns:
        A function with the arguments of `fn` that returns the loss and the norms.
    """

    @functools.wraps(fn)
    def probed(model: SequenceModel, source: Sequences, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        # The zeros are made from the ids so that they are sharded as the batch is.
        by_token = meshes.zeros_like(source.ids, model.embedding[...].dtype)
        zeros = by_token[..., None] + jnp.zeros((1, 1, model.config.embedding_size), by_token.dtype)

        def loss(perturbation: Array) -> Array:
            return fn(model, source._replace(perturbation=perturbation), *args, **kwargs)

        value, gradient = jax.value_and_grad(loss)(zeros)
        return value, safe_norm(gradient)

    return probed


def projection_norms(model: nnx.Module) -> dict[str, dict[str, Float[Array, " _heads"]]]:
    """Computes the Frobenius norm of each head's part of W_Q, W_K and W_V.

    Args:
        model: An NNX model, or gradients or updates in a model's shape.

    Returns:
        {site: {"query": [N], "key": [K], "value": [K]}}, without the projections that a layer lacks.
    """
    layers = sites.find_layers(model)
    norms = {path: _kernel_norms(layer) for path, layer in layers.items()}
    return sites.by_site(layers, layers, lambda path, index: {name: x[index] for name, x in norms[path].items()})


def with_projection_norms(
    statistics: dict[str, tally.Summary], model: nnx.Module, what: str
) -> dict[str, tally.Summary]:
    """Adds the projection norms of `model` to each site's statistics, as "query_<what>", "key_<what>" and so on."""
    norms = projection_norms(model)
    return {
        site: known | {f"{name}_{what}": x for name, x in norms[site].items()} for site, known in statistics.items()
    }


def _kernel_norms(layer: sites.Layer) -> dict[str, Array]:
    """Returns norms [sites, heads] for each projection that the layer has."""
    kernels = {name: layer.kernel(name) for name in ("query", "key", "value")}
    return {
        name: jnp.sqrt(jnp.sum(kernel.astype(jnp.float32) ** 2, axis=(1, 3)))
        for name, kernel in kernels.items()
        if kernel is not None
    }
