"""Probes of the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax._core.numerics import safe_norm
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.nn.request import Request
from attention_jax.probes import measuring, sites
from attention_jax.stats import tally
from attention_jax.stats.tally import Summary


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., tuple[Any, Any, dict]]:
    """Turns a loss fn(model, *args) into a function that returns (value, gradients, {site: statistics}).

    Value and gradients are those of `jax.value_and_grad`, up to rounding: the gradients are a copy of the model with
    each `nnx.Param` replaced by its gradient. Each site has the statistics of `observe`, and by head:

    - `gradient_rows`: how many rows a finite gradient reaches. The statistics below are over those;
    - `nonfinite_gradient`: the share of the reached rows whose logits or gradient are not finite;
    - `weight_gradient`, `logit_gradient`: the root mean square over rows of a row's gradient norm, at the weights
      (masked and centered) and at the logits; and for each, `..._quantiles` [N,5] at 10, 25, 50, 75 and 90%;
    - `logit_gradient_histogram` [N,72]: rows counted by that norm, two bins to a decade from 1e-30 to 1e6;
    - `transmission_quantiles` [N,5], `starved` and `concentration`.

    It also has `query_gradient`, `key_gradient` and `value_gradient`, the norms of the gradients of W_Q, W_K and W_V.

    It works under `jit`, `scan`, `remat`, `vmap` and `shard_map`, and needs no T×S array where attention is fused.
    """

    @functools.wraps(fn)
    def probed(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, tally.Summary]]:
        layers = sites.find_layers(model)
        taps = {path: layer.zeros_by_head(tally.width(gradients=True)) for path, layer in layers.items()}
        structure, params, *rest = nnx.split(model, nnx.Param, ...)
        reached = set()

        def tapped_loss(params: Any, taps: dict[str, Array]) -> Any:
            def site_fn(
                path: str, index: Array | int, query: Array, key: Array, value: Array, request: Request
            ) -> Array:
                reached.add(path)
                tap = jax.lax.dynamic_index_in_dim(taps[path], index, keepdims=False)
                measuring.check_heads(path, query, len(tap))
                return measuring.attend_with_tap(query, key, value, request, tap)

            return fn(sites.rewire(nnx.merge(structure, params, *rest, copy=True), site_fn), *args, **kwargs)

        value, (gradients, tallies) = jax.value_and_grad(tapped_loss, (0, 1), has_aux=has_aux)(params, taps)
        sites.require_reached(reached)
        gradients = nnx.merge(structure, gradients, *rest, copy=True)
        statistics = sites.by_site(layers, reached, lambda path, index: tally.summarize(tallies[path][index]))
        return value, gradients, with_projection_norms(statistics, gradients, "gradient")

    return probed


def position_gradients(fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """Turns a loss fn(model, source, *args) into a function that returns (value, norms [B,S]).

    Each norm is that of the gradient that reaches one source position's embedding, through recurrence, attention
    or both. It is for this library's models.
    """

    @functools.wraps(fn)
    def probed(model: SequenceModel, source: Sequences, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        # Made from the ids, the zeros are sharded as the batch is.
        by_token = jnp.zeros_like(source.ids, model.embedding[...].dtype)
        zeros = by_token[..., None] + jnp.zeros((1, 1, model.config.embedding_size), by_token.dtype)
        value, gradient = jax.value_and_grad(lambda x: fn(model, source._replace(perturbation=x), *args, **kwargs))(
            zeros
        )
        return value, safe_norm(gradient)

    return probed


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
