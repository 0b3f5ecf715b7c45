"""Finding a model's attention layers, and replacing how they attend."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.nn import Attention
from attention_jax.nn.flax_adapter import FlaxAttentionFn, visible_under
from attention_jax.nn.request import AttentionFn, Edited, Request, attend_as_requested

Model = TypeVar("Model", bound=nnx.Module)
# (site, query, key, value, request) -> output
SiteFn = Callable[[str, Array, Array, Array, Request], Array]


def find_sites(model: nnx.Module) -> dict[str, Any]:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a flax.nnx.Module")
    return {
        ".".join(map(str, path)) or "attention": module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Attention | nnx.MultiHeadAttention)
    }


def in_layer_order(sites: Iterable[str]) -> list[str]:
    # Sorting by length first puts block 10 after block 9.
    return sorted(sites, key=lambda site: (len(site), site))


def site_kind(site: str) -> str:
    """Which of "encoder", "decoder" and "cross" a site of one of our models is."""
    return "cross" if site.endswith("cross_attention") else site.split(".")[0]


def rewire(model: Model, site_fn: SiteFn) -> Model:
    """A copy of the model in which every attention layer calls `site_fn`."""
    copy = nnx.clone(model)
    for site, layer in find_sites(copy).items():
        attention_fn = functools.partial(site_fn, site)
        if isinstance(layer.attention_fn, FlaxAttentionFn):
            layer.attention_fn = dataclasses.replace(layer.attention_fn, attention_fn=attention_fn)
        elif layer.attention_fn is nnx.dot_product_attention:
            layer.attention_fn = functools.partial(_like_stock, FlaxAttentionFn(attention_fn=attention_fn))
        else:
            layer.attention_fn = _beneath_edits(site, layer.attention_fn, attention_fn)
    return copy


def with_edits(model: Model, edits: Mapping[str, Callable[[Request], Request]]) -> Model:
    """A copy of the model in which these sites change each request before they attend."""
    copy = nnx.clone(model)
    for site, layer in find_sites(copy).items():
        if site in edits:
            layer.attention_fn = Edited(edits[site], layer.attention_fn)
    return copy


def _beneath_edits(site: str, old: Any, new: AttentionFn) -> AttentionFn:
    if isinstance(old, Edited):
        return Edited(old.edit, _beneath_edits(site, old.then, new))
    if old is not attend_as_requested:
        raise ValueError(
            f"{site} has an attention_fn of its own or of another probe, so a probe cannot tell what it computes; "
            "give a stock layer nn.flax_attention_fn"
        )
    return new


def require_reached(reached: object) -> None:
    if not reached:
        raise ValueError(
            "the function reached no attention layer; it must use the model that is passed to it, "
            "not one that it closed over"
        )


def _like_stock(ours: FlaxAttentionFn, query: Array, key: Array, value: Array, **options: Any) -> Array:
    """Flax averages all values for a query that sees nothing. A probe must not change that to our zeros."""
    output = ours(query, key, value, **options)
    mask = visible_under(options.get("mask"), query.ndim)
    if mask is None:
        return output
    if options.get("is_causal"):
        mask = mask & jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)[(None,) * (query.ndim - 2)]
    sees = jnp.swapaxes(jnp.any(mask, axis=-1), -1, -2)[..., None]
    return jax.lax.cond(
        jnp.all(sees),
        lambda: output,
        lambda: jnp.where(sees, output, nnx.dot_product_attention(query, key, value, **options)).astype(output.dtype),
    )
