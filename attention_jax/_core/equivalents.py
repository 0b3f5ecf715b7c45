"""Which scorers and normalizers the fused back ends can compute, and with which of their options."""

import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from attention_jax import normalizers, scorers
from attention_jax._core.conventions import Normalizer, Scorer, unwrap_partial

# Keyword arguments of `dot_product_attention`, or None for a function that it cannot compute.
Options = dict[str, Any] | None


def call_options(scorer: Scorer, normalizer: Normalizer, num_heads: int) -> dict[str, Any]:
    """Returns both as arguments of `AttentionCall.build`, each in the form that can be fused if it has one."""
    scoring = _options_for(scorer, num_heads)
    normalizing = _options_for(normalizer, num_heads)
    scoring = {"scorer": scorer} if scoring is None else scoring
    return scoring | ({"normalizer": normalizer} if normalizing is None else normalizing)


def _options_for(function: Callable[..., Any], num_heads: int) -> Options:
    """Returns the options that do what a scorer or a normalizer does, with any keywords that are bound to it."""
    function, bound = unwrap_partial(function)
    translate = _TABLE.get(function) if inspect.isfunction(function) else None
    return None if translate is None else translate(num_heads, **bound)


def _scaled_dot(num_heads: int, scale: Any = None) -> Options:
    return None if scale is not None and jnp.ndim(scale) else {"scale": scale}


def _capped(num_heads: int, scorer: Callable[..., Any], cap: Any) -> Options:
    inner = _options_for(scorer, num_heads)
    return None if inner is None or "soft_cap" in inner else inner | {"soft_cap": cap}


def _with_sink(num_heads: int, sink_logit: Any = 0.0) -> Options:
    sink = jnp.asarray(sink_logit)
    if sink.shape not in ((), (num_heads, 1, 1)):
        return None
    return {"sink_logits": jnp.broadcast_to(sink.reshape(-1), (num_heads,))}


_TABLE: dict[Callable[..., Any], Callable[..., Options]] = {
    scorers.dot: lambda num_heads: {"scale": 1.0},
    scorers.scaled_dot: _scaled_dot,
    scorers.capped_scores: _capped,
    normalizers.softmax: lambda num_heads: {},
    normalizers.softmax_with_sink: _with_sink,
}
