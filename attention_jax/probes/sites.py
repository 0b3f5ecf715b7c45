"""Finding the attention layers that we know in an NNX model, and replacing how they attend."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.nn import Attention
from attention_jax.nn.flax_adapter import FlaxAttentionFn
from attention_jax.nn.request import Edited, Request, attend_as_requested
from attention_jax.probes.names import with_layer_index, with_sites_in_order

Model = TypeVar("Model", bound=nnx.Module)
# (the layer's path, query, key, value, request) -> output
SiteFn = Callable[[str, Array, Array, Array, Request], Array]


class Layer(NamedTuple):
    """An attention module. If its parameters are stacked, as for `nnx.scan`, it is one site for each copy."""

    module: Any
    stack_axes: tuple[int, ...]
    sites: list[str]

    def kernel(self, name: str) -> Array | None:
        """The projection "query", "key" or "value" as [sites, inputs, heads, head size], if there is one."""
        if (stored := _stored_kernel(self.module, name)) is None:
            return None
        kernel = jnp.moveaxis(stored[...], self.stack_axes, range(len(self.stack_axes)))
        if isinstance(self.module, Attention):
            kernel = kernel.reshape(*kernel.shape[:-1], -1, self.module.head_dim)
        return kernel.reshape(len(self.sites), *kernel.shape[-3:])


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
        layers[path] = Layer(module, axes, with_layer_index(path, shape, _shapes(model)) if axes else [path])
    return layers


def known_layers(params: Any) -> dict[str, Layer]:
    """Returns the layers that `rewired` reaches. One with an `attention_fn` of its own is read like any other code."""
    layers = find_layers(params) if isinstance(params, nnx.Module) else {}
    return {path: layer for path, layer in layers.items() if _connect(None, path, layer.module.attention_fn)}


@contextlib.contextmanager
def rewired(params: Any, site_fn: SiteFn) -> Iterator[None]:
    """Has every known layer call `site_fn` for a while. `params` should be a copy of the user's."""
    originals = {path: (layer.module, layer.module.attention_fn) for path, layer in known_layers(params).items()}
    for path, (module, attention_fn) in originals.items():
        module.attention_fn = _connect(site_fn, path, attention_fn)
    try:
        yield
    finally:
        for module, attention_fn in originals.values():
            module.attention_fn = attention_fn


def with_edits(model: Model, edits: Mapping[str, Callable[[Request], Request]]) -> Model:
    """Returns a copy of the model in which these sites change each request before they attend."""
    copy = nnx.clone(model)
    for site, layer in find_sites(copy).items():
        if site in edits:
            layer.attention_fn = Edited(edits[site], layer.attention_fn)
    return copy


@dataclasses.dataclass(frozen=True)
class _Probed:
    """The `attention_fn` of a layer while a probe runs."""

    site_fn: Any
    path: str

    def __call__(self, query: Array, key: Array, value: Array, request: Request) -> Array:
        return self.site_fn(self.path, query, key, value, request)


def _connect(site_fn: SiteFn | None, path: str, old: Any) -> Callable[..., Array] | None:
    """Returns the `attention_fn` that does what `old` did, but through `site_fn`; or None if `old` is the user's."""
    if old is nnx.dot_product_attention:
        old = FlaxAttentionFn(is_stock=True)
    if isinstance(old, FlaxAttentionFn):
        inner = _connect(site_fn, path, old.attention_fn)
        return inner and dataclasses.replace(old, attention_fn=inner)
    if isinstance(old, Edited):
        inner = _connect(site_fn, path, old.then)
        return inner and Edited(old.edit, inner)
    if isinstance(old, _Probed):
        raise ValueError(f"{path} is already under another probe; value_and_grad gives all that observe does")
    return _Probed(site_fn, path) if old is attend_as_requested else None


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


def _shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    return {_name(path): jnp.shape(x.get_value()) for path, x in nnx.to_flat_state(nnx.state(model, nnx.Param))}
