"""Probes of the forward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from attention_jax._core import meshes
from attention_jax.nn.request import Request, attend_densely
from attention_jax.probes import measuring, sites
from attention_jax.stats import tally


def observe(fn: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, tally.Summary]]]:
    """Measures the attention of every head while a function runs.

    `rows` counts the real queries that see at least two keys, and `nonfinite` is the share of them with NaN or +inf
    in a visible logit. The other `finite_rows` give `logit_std`, `max_logit`, `entropy`, `effective_keys`,
    `max_weight`, `saturated` and `jacobian_norm`. A layer that runs several times is pooled, and a stack of layers
    is a site for each. Fused attention stays fused, so a long sequence needs no T×S array.

    Args:
        fn: Any function fn(model, *args) that runs the NNX model passed to it. It may use `jit`, `scan`, `remat` and
            sharded arrays. Apply `vmap` and `shard_map` outside the probe.

    Returns:
        A function with the arguments of `fn` that returns its result and {site: {statistic: [N]}}, in layer order.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attention_jax import nn, probes
        >>> layer = nn.Attention(nn.AttentionSpec(), width=8, num_heads=2, rngs=nnx.Rngs(0))
        >>> equal_tokens = jnp.ones((1, 5, 8))
        >>> output, sites = jax.jit(probes.observe(lambda layer, x: layer(x)))(layer, equal_tokens)
        >>> [round(keys, 2) for keys in sites["attention"]["effective_keys"].tolist()]
        [5.0, 5.0]
    """

    @functools.wraps(fn)
    def observed(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, tally.Summary]]:
        layers = sites.find_layers(model)
        # Adding this zero makes the totals vary over the same mapped axes as the inputs do.
        zero = meshes.zero_like_all((model, args, kwargs))
        zeros = {path: layer.zeros_by_head(tally.width(gradients=False)) for path, layer in layers.items()}
        totals = {path: jax.new_ref(x + zero) for path, x in zeros.items()}
        manual_axes = jax.sharding.get_abstract_mesh().manual_axes
        reached = set()

        def site_fn(path: str, index: Array | int, query: Array, key: Array, value: Array, request: Request) -> Array:
            if jax.sharding.get_abstract_mesh().manual_axes != manual_axes:
                raise _cannot_gather("shard_map")
            output, amounts = measuring.attend_and_tally(query, key, value, request)
            amounts = jnp.where(layers[path].is_running(index), amounts[None], 0)
            totals[path][...] += meshes.resharded(amounts, *meshes.explicit_axes(zeros[path]))
            reached.add(path)
            return output

        try:
            result = fn(sites.rewire(model, site_fn), *args, **kwargs)
        except Exception as error:  # JAX raises nothing more specific.
            if "unbatched array reference" not in str(error):
                raise
            raise _cannot_gather("vmap") from None
        sites.require_reached(reached)
        pooled = {path: meshes.sum_to_match(totals[path][...], zeros[path]) for path in reached}
        return result, sites.by_site(layers, reached, lambda path, index: layers[path].summarize(pooled[path], index))

    return observed


def attention_maps(fn: Callable[..., Any]) -> Callable[..., tuple[Any, dict[str, Float[Array, "*B N T S"]]]]:
    """Collects the weights of every attention layer while a function runs.

    Loops in `fn` are unrolled. A layer that runs several times, as a recurrent decoder's does, has its rows joined
    along T.

    Args:
        fn: Any function fn(model, *args) that runs the NNX model passed to it. Apply `vmap`, `shard_map` and `remat`
            outside the probe.

    Returns:
        A function with the arguments of `fn` that returns its result and {site: weights}, in layer order.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attention_jax import nn, probes
        >>> layer = nn.Attention(nn.AttentionSpec(), width=8, num_heads=2, rngs=nnx.Rngs(0))
        >>> run = probes.attention_maps(lambda layer, x: layer(x, is_causal=True))
        >>> output, maps = jax.jit(run)(layer, jnp.zeros((1, 2, 8)))
        >>> maps["attention"][0, 0].round(2).tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """

    @functools.wraps(fn)
    def mapped(model: nnx.Module, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Array]]:
        layers = sites.find_layers(model)
        calls: dict[str, list[tuple[Array | int, Array]]] = {}
        outer_trace = jax.extend.core.get_opaque_trace_state()

        def site_fn(path: str, index: Array | int, query: Array, key: Array, value: Array, request: Request) -> Array:
            if jax.extend.core.get_opaque_trace_state() != outer_trace:
                raise ValueError(
                    f"{path} runs under vmap, shard_map, remat or grad, from which its weights cannot be returned; "
                    "apply that transformation outside attention_maps, or use observe"
                )
            # Without `jit`, `debug_infs` would report the -inf that hides a key.
            with jax.debug_infs(False):
                output, weights = attend_densely(query, key, value, request)
            calls.setdefault(path, []).append((index, weights))
            return output

        with jax.disable_jit():
            result = fn(sites.rewire(model, site_fn), *args, **kwargs)
        sites.require_reached(calls)
        maps = {path: _join_calls(path, calls[path], len(layers[path].sites)) for path in calls}
        return result, sites.by_site(layers, calls, lambda path, index: maps[path][index])

    return mapped


def _join_calls(path: str, calls: list[tuple[Array | int, Array]], copies: int) -> list[Array]:
    """Returns the weights of each copy of a stacked layer, with its calls joined along T."""
    indices, weights = zip(*calls, strict=True)
    per_copy, extra = divmod(len(calls), copies)
    if extra:
        raise ValueError(f"{path} is a stack of {copies} layers but ran {len(calls)} times; run all equally often")
    if copies > 1:
        # Under `jit`, the index of the copy that made a call is traced, so Python cannot sort by it.
        order = jnp.argsort(jnp.array(indices), stable=True)
        weights = tuple(jax.lax.select_n(call.astype(jnp.int32), *weights) for call in order)
        is_unknown = jnp.any(jnp.array(indices) == copies)
        weights = tuple(jnp.where(is_unknown, jnp.nan, x) for x in weights)
    return [jnp.concatenate(weights[start : start + per_copy], axis=-2) for start in range(0, len(calls), per_copy)]


def _cannot_gather(transformation: str) -> ValueError:
    return ValueError(
        f"fn runs attention under {transformation}, from which observe cannot gather statistics; "
        f"apply {transformation} outside observe, or use value_and_grad"
    )
