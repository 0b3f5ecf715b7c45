"""Finds each head's part of W_Q, W_K and W_V among any parameters, from where the heads' axes came from."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax._core import meshes
from attention_jax._probe.reader import graph, links
from attention_jax._probe.reader.nodes import Input, Node, Value


def head_norms(
    projected: Value, feature_axes: links.Axes, loops: Sequence[Node], arrays: Mapping[Input | None, Array]
) -> Array | None:
    """Returns the norm [*layers, heads] of each head's part of the array that stands for its weights.

    Returns None unless those are a plain part of one parameter, which may also hold other projections and layers.
    """
    features = [x for axis in feature_axes for x in projected.axes[axis] if x.projection is not None]
    if not features or len({(x.source, x.axis) for x in features}) > 1 or features[0].source not in arrays:
        return None
    _, source, feature_axis, _, _, slices, is_mixed = features[0]
    head_size = math.prod(projected.shape[axis] for axis in feature_axes)
    # A head's features must lie side by side.
    if is_mixed or head_size != max(x.size * x.stride for x in features):
        return None
    others = [x for axis, factors in enumerate(projected.axes) if axis not in feature_axes for x in factors]
    heads = sorted((x for x in others if x.source is source), key=lambda x: (x.axis, -x.stride))
    if any(x.projection is not None and x.source is not source and x.size > 1 for x in others):
        return None

    # For each axis of the parameter, this holds the index of every layer, head and feature.
    grid = list(np.indices([*(x.params["length"] for x in loops), *(x.size for x in heads), head_size]))
    indices = {feature_axis: grid[-1]}
    for factor, index in zip(heads, grid[len(loops) : -1], strict=True):
        indices[factor.axis] = indices.get(factor.axis, 0) + index * factor.stride
    for axis, start in slices:
        if start in loops and any(x.axes[0][0].source is source for x in graph.stepped_operands(start)):
            start = grid[loops.index(start)] * _step_stride(start, source)
        elif not isinstance(start, int):
            return None
        indices[axis] = indices.get(axis, np.zeros_like(grid[0])) + start

    array = arrays[source]
    if any(index.max(initial=0) >= array.shape[axis] for axis, index in indices.items()):
        return None
    inputs = tuple(axis for axis in range(array.ndim) if axis not in indices)
    squares = meshes.resharded(jnp.sum(array.astype(jnp.float32) ** 2, axis=inputs))
    picked = squares[tuple(indices[axis] for axis in sorted(indices))]
    return jnp.sqrt(jnp.sum(picked, axis=-1)).reshape(*picked.shape[: len(loops)], -1)


def _step_stride(loop: Node, source: Input | None) -> int:
    return next(x.axes[0][-1].stride for x in graph.stepped_operands(loop) if x.axes[0][0].source is source)
