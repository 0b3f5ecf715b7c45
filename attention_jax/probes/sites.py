"""Finding a model's attention layers, and replacing how they attend."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from attention_jax._core import meshes
from attention_jax.nn import Attention
from attention_jax.nn.flax_adapter import FlaxAttentionFn
from attention_jax.nn.request import AttentionFn, Edited, Request, attend_as_requested
from attention_jax.probes.names import with_sites_in_order
from attention_jax.stats import tally

Model = TypeVar("Model", bound=nnx.Module)
# (the layer's path, which of its stacked copies is running, query, key, value, request) -> output
SiteFn = Callable[[str, Array | int, Array, Array, Array, Request], Array]
# The value that marks a copy of a stacked layer, in `_StackedAttentionFn`. As the smallest normal float16, it survives
# any cast of the parameters, and adds next to nothing to a penalty on them.
_MARK = 2.0**-14


class Layer(NamedTuple):
    """An attention module. If its parameters are stacked, as for `nnx.scan`, it is one site for each copy."""

    module: Any
    stack_axes: tuple[int, ...]
    stack_shape: tuple[int, ...]
    sites: list[str]

    def kernel(self, name: str) -> Array | None:
        """The projection "query", "key" or "value" as [sites, inputs, heads, head size], if there is one."""
        if (stored := _stored_kernel(self.module, name)) is None:
            return None
        kernel = jnp.moveaxis(stored[...], self.stack_axes, range(len(self.stack_axes)))
        if isinstance(self.module, Attention):
            kernel = kernel.reshape(*kernel.shape[:-1], -1, self.module.head_dim)
        return kernel.reshape(len(self.sites), *kernel.shape[-3:])

    def zeros_by_head(self, width: int) -> Array:
        """Returns an empty tally for each site, [sites, heads, width], with heads sharded as those of W_Q are.

        A stack gets one more, for calls from a copy that could not be identified.
        """
        heads = jnp.zeros(self.module.num_heads, jnp.float32)
        if (kernel := self.kernel("query")) is not None:
            heads = meshes.zeros_like(jnp.sum(kernel, axis=(0, 1, 3)), jnp.float32)
        return jnp.zeros((self._tally_count, 1, width), jnp.float32) + heads[None, :, None]

    def is_running(self, index: Array | int) -> Array:
        """Returns a mask that picks one tally. Unlike an index, its gradient keeps the sharding of the heads."""
        return jnp.arange(self._tally_count)[:, None, None] == index

    @property
    def _tally_count(self) -> int:
        return len(self.sites) + bool(self.stack_axes)

    def summarize(self, tallies: Array, index: int) -> tally.Summary:
        """Returns one site's statistics. They are NaN if any call in the stack could not be identified."""
        summary = tally.summarize(tallies[index])
        if not self.stack_axes:
            return summary
        is_unknown = jnp.any(tallies[-1] != 0)
        return jax.tree.map(lambda x: jnp.where(is_unknown, jnp.nan, x), summary)


def find_sites(model: nnx.Module) -> dict[str, Any]:
    """Returns each attention module by its path, in layer order."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a flax.nnx.Module")
    modules = {
        _name(path): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Attention | nnx.MultiHeadAttention)
    }
    return with_sites_in_order(modules)


def find_layers(model: nnx.Module) -> dict[str, Layer]:
    """Returns each attention module by its path, with the names of its sites if it is a stack of layers."""
    layers = {}
    for path, module in find_sites(model).items():
        axes = _stack_axes(module)
        shape = tuple(module.query.kernel.shape[axis] for axis in axes)
        layers[path] = Layer(module, axes, shape, _stacked_names(model, path, shape) if axes else [path])
    return layers


def by_site(layers: Mapping[str, Layer], paths: Any, result: Callable[[str, int], Any]) -> dict[str, Any]:
    """Returns {site: result(path, index in the stack)} for the layers at these paths, in layer order."""
    results = {site: result(path, index) for path in paths for index, site in enumerate(layers[path].sites)}
    return with_sites_in_order(results)


def rewire(model: Model, site_fn: SiteFn) -> Model:
    """Returns a copy of the model in which every attention layer calls `site_fn`."""
    copy = nnx.clone(model)
    for path, layer in find_layers(copy).items():
        connect = functools.partial(_connect, site_fn, path, layer.module.attention_fn)
        # This also refuses a layer that cannot be probed, whether or not it runs.
        layer.module.attention_fn = connect(0)
        if layer.stack_axes:
            layer.module.attention_fn = nnx.data(_StackedAttentionFn(path, layer.stack_shape, connect))
    return copy


def with_edits(model: Model, edits: Mapping[str, Callable[[Request], Request]]) -> Model:
    """Returns a copy of the model in which these sites change each request before they attend."""
    copy = nnx.clone(model)
    for site, layer in find_sites(copy).items():
        if site in edits:
            layer.attention_fn = Edited(edits[site], layer.attention_fn)
    return copy


def require_reached(reached: object) -> None:
    if not reached:
        raise ValueError(
            "the function reached no attention layer; it must use the model that is passed to it, "
            "not one that it closed over"
        )


class _StackedAttentionFn(nnx.Module):
    """The `attention_fn` of a stack of layers, which tells `site_fn` the index of the copy that is running.

    It holds a one-hot row for each copy. A scan slices those rows along with the parameters, so a call sees only the
    row of its own copy. If the probed function has spoiled that row, as by adding noise to every parameter, the index
    is one past the last copy.
    """

    def __init__(self, path: str, stack_shape: tuple[int, ...], connect: Callable[[Array], Callable[..., Array]]):
        self.path = path
        self.connect = connect
        marks = _MARK * np.eye(math.prod(stack_shape), dtype=np.float32)
        self.marks = nnx.Param(jnp.asarray(marks.reshape(*stack_shape, -1)))

    def __call__(self, *args: Any, **options: Any) -> Array:
        if self.marks.ndim != 1:
            raise ValueError(
                f"{self.path} is a stack of layers, and a probe cannot tell which of them is running; "
                "slice every nnx.Param in the stack, as nnx.scan does"
            )
        is_marked = self.marks[...] != 0
        index = jnp.where(jnp.sum(is_marked) == 1, jnp.argmax(is_marked), len(is_marked))
        return self.connect(index)(*args, **options)


def _connect(site_fn: SiteFn, path: str, old: Any, index: Array | int) -> Callable[..., Array]:
    """Returns the `attention_fn` that does what `old` did, but through `site_fn`."""
    new: AttentionFn = functools.partial(site_fn, path, index)
    if isinstance(old, FlaxAttentionFn):
        return dataclasses.replace(old, attention_fn=new)
    if old is nnx.dot_product_attention:
        return FlaxAttentionFn(attention_fn=new, is_stock=True)
    if isinstance(old, Edited):
        return Edited(old.edit, _connect(site_fn, path, old.then, index))
    if old is not attend_as_requested:
        raise ValueError(
            f"{path} has an attention_fn of its own or of another probe, so a probe cannot tell what it computes; "
            "give a stock layer nn.flax_attention_fn"
        )
    return new


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "attention"


def _stored_kernel(module: Any, name: str) -> nnx.Param | None:
    """Returns None if the layer lacks that projection, or has a module without a kernel there, such as `nnx.LoRA`."""
    return getattr(getattr(module, name), "kernel", None)


def _stack_axes(module: Any) -> tuple[int, ...]:
    """Returns the axes along which W_Q is stacked: any number of leading axes, or one axis after the input axis."""
    kernel = _stored_kernel(module, "query")
    own_axes = 2 if isinstance(module, Attention) else 3
    if kernel is None or kernel.ndim == own_axes:
        return ()
    shape = kernel.shape
    inputs = module.width if isinstance(module, Attention) else module.in_features
    if len(shape) == own_axes + 1 and shape[0] == inputs != shape[1]:
        return (1,)
    return tuple(range(len(shape) - own_axes))


def _stacked_names(model: nnx.Module, path: str, shape: tuple[int, ...]) -> list[str]:
    """Names each copy as an `nnx.List` would: its index follows the outermost module that is stacked as a whole."""
    holders = [
        _name(holder_path)
        for holder_path, holder in nnx.iter_modules(model)
        if holder_path
        and f"{path}.".startswith(f"{_name(holder_path)}.")
        and all(shape[0] in x.shape[:2] for x in jax.tree.leaves(nnx.state(holder, nnx.Param)))
    ]
    stack = min(holders, key=len, default=path)
    return [f"{stack}.{_name(index)}{path.removeprefix(stack)}" for index in np.ndindex(shape)]
