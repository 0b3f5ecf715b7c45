"""Probes of the backward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import stats
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.nn.request import Request, attend_densely
from attention_jax.numerics import safe_norm
from attention_jax.probes import rows, sites, tally
from attention_jax.probes.projections import with_projection_norms


def value_and_grad(fn: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., tuple[Any, Any, dict]]:
    """Turns a loss fn(model, *args) into a function that returns (value, gradients, {site: statistics}).

    Value and gradients are those of `jax.value_and_grad`, up to rounding: the gradients are a copy of the model with
    each `nnx.Param` replaced by its gradient. Each site has the statistics of `observe`, and by head:

    - `weight_gradient`, `logit_gradient`: the root mean square over rows of a row's gradient norm, at the weights
      (masked and centered) and at the logits; and for each, `..._quantiles` [N,5] at 10, 25, 50, 75 and 90%;
    - `logit_gradient_histogram` [N,72]: rows counted by that norm, two bins to a decade from 1e-30 to 1e6;
    - `starved` and `concentration`;
    - `query_gradient`, `key_gradient`, `value_gradient`: the norms of the gradients of W_Q, W_K and W_V.

    It works under `jit`, `scan`, `remat`, `vmap` and sharding.
    """

    @functools.wraps(fn)
    def probed(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any, dict[str, tally.Statistics]]:
        taps = {site: tally.empty(layer.num_heads, gradients=True) for site, layer in sites.find_sites(model).items()}
        structure, params, *rest = nnx.split(model, nnx.Param, ...)
        reached = set()

        def tapped_loss(params: Any, taps: dict[str, tally.Tally]) -> Any:
            def site_fn(site: str, query: Array, key: Array, value: Array, request: Request) -> Array:
                reached.add(site)
                normalizer = functools.partial(_tapped_normalizer, request, taps[site])
                return attend_densely(query, key, value, dataclasses.replace(request, normalizer=normalizer)).output

            return fn(sites.rewire(nnx.merge(structure, params, *rest, copy=True), site_fn), *args, **kwargs)

        value, (gradients, tallies) = jax.value_and_grad(tapped_loss, (0, 1), has_aux=has_aux)(params, taps)
        sites.require_reached(reached)
        gradients = nnx.merge(structure, gradients, *rest, copy=True)
        statistics = {site: tally.summarize(tallies[site]) for site in sorted(reached)}
        return value, gradients, with_projection_norms(statistics, gradients, "gradient")

    return probed


def position_gradients(fn: Callable[..., Array]) -> Callable[..., tuple[Array, Array]]:
    """Turns a loss fn(model, source, *args) into a function that returns (value, norms [B,S]).

    Each norm is that of the gradient that reaches one source position's embedding, through recurrence, attention
    or both. It is for this library's models.
    """

    @functools.wraps(fn)
    def probed(model: SequenceModel, source: Sequences, *args: Any, **kwargs: Any) -> tuple[Array, Array]:
        zeros = jnp.zeros((*source.ids.shape, model.config.embedding_size), model.embedding[...].dtype)
        value, gradient = jax.value_and_grad(lambda x: fn(model, source._replace(perturbation=x), *args, **kwargs))(
            zeros
        )
        return value, safe_norm(gradient)

    return probed


def _tapped_normalizer(request: Request, tap: tally.Tally, logits: Array, mask: Array | None) -> Array:
    """Two identities around the normalizer, whose backward rules do the measuring.

    The later one hands the norms at the weights to the earlier one as the cotangent of a dummy `relay`, and the
    earlier one hands the tally out as the cotangent of the dummy `tap`.
    """
    visible = jnp.broadcast_to(True if mask is None else mask, logits.shape)
    logits, relay = _before(logits, rows.from_logits(logits, mask, request), tap)
    return _after(request.normalizer(logits, mask), relay, visible)


@jax.custom_vjp
def _before(logits: Array, measured: tally.Rows, tap: tally.Tally) -> tuple[Array, Array]:
    # Any array by row would serve as the relay, but a constant one would be shared across a `vmap`.
    return logits, measured.entropy


def _before_backward(measured: tally.Rows, cotangents: tuple[Array, Array]) -> tuple[Array, None, tally.Tally]:
    at_logits, norms_at_weights = cotangents
    backward = tally.backward(measured.counted, norms_at_weights, _row_norms(at_logits))
    return at_logits, None, tally.forward(measured) | backward


@jax.custom_vjp
def _after(weights: Array, relay: Array, visible: Array) -> Array:
    return weights


def _after_backward(residuals: tuple[Array, Array], at_weights: Array) -> tuple[Array, Array, None]:
    relay, visible = residuals
    return at_weights, _row_norms(stats.center_rows(at_weights, visible)).astype(relay.dtype), None


def _row_norms(x: Array) -> Array:
    """One pass in place of `safe_norm`'s three. Magnifying keeps norms from 1e-30 to 1e6 within float32."""
    return jnp.sqrt(jnp.sum((x * 2.0**40) ** 2, axis=-1)) * 2.0**-40


_before.defvjp(lambda logits, measured, tap: (_before(logits, measured, tap), measured), _before_backward)
_after.defvjp(lambda weights, relay, visible: (weights, (relay, visible)), _after_backward)
