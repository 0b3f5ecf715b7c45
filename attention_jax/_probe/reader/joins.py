"""Where the axes of a stack or a concatenation came from, when its pieces have different origins."""

import itertools
from collections.abc import Sequence

from attention_jax._probe.reader.nodes import Axis, Factor, Input, Node, Value

# This stands in a path for the part in which the paths of stacked arrays differ.
ANY = "*"


def axes_of(node: Node, result: Value) -> tuple[Axis, ...]:
    """Corrects the result's axes, which so far have the origins of one piece."""
    pieces = node.inputs
    if not result.is_computed:
        sources = [_source(piece) for piece in pieces]
        return as_new_input(pieces, result) if None not in sources and len(set(sources)) > 1 else result.axes
    place = node.params["axis" if node.name == "stack" else "dimension"]
    projected = [next((x for axis in piece.axes[::-1] for x in axis if x.projection), None) for piece in pieces]
    features = [factor for factor in projected if factor is not None]
    if not features:
        return result.axes
    first = features[0]
    if any(factor.source is not first.source for factor in features):
        mixed = tuple(tuple(x._replace(is_mixed=bool(x.projection)) for x in axis) for axis in result.axes)
        # Results of different weights that are stacked are heads. Concatenated, they may be kinds of token.
        heads = Factor(len(pieces), Input((), (len(pieces),)), projection=node)
        return (*mixed[:place], (heads,), *mixed[place + 1 :]) if node.name == "stack" else mixed
    if len(features) < len(pieces) or len({factor.slices for factor in features}) == 1:
        return result.axes
    return _of_parts(node, result, place, features)


def as_new_input(pieces: Sequence[Value], result: Value) -> tuple[Axis, ...]:
    """Treats an array that is put together from inputs, such as a stack of layers' weights, as an input itself."""
    sources = [source for source in map(_source, pieces) if source is not None]
    if not sources:
        return result.axes
    paths = zip(*(source.path for source in sources), strict=False)
    path = tuple(names[0] if len(set(names)) == 1 else ANY for names in paths)
    joined = Input(path, result.shape, sources[0].is_parameter, sources[0].is_in_module, sources[0].argument)
    return tuple((Factor(size, joined, axis),) for axis, size in enumerate(result.shape))


def _of_parts(node: Node, result: Value, place: int, features: list[Factor]) -> tuple[Axis, ...]:
    """Joins parts of one projection: the halves of each head, as rotary positions do, or heads that were split off."""
    starts = [sum(part.start for part in factor.slices if isinstance(part.start, int)) for factor in features]
    lowest = features[starts.index(min(starts))]
    axes = [
        tuple(x._replace(slices=lowest.slices) if x.source is lowest.source else x for x in axis)
        for axis in result.axes
    ]
    piece_axis = () if node.name == "stack" else node.inputs[0].axes[place]
    if any(factor.source is lowest.source for factor in piece_axis) or len({x.shape for x in node.inputs}) > 1:
        return tuple(axes)
    gaps = {abs(later - earlier) for earlier, later in itertools.pairwise(starts)}
    differing = next((a for x in features for a, b in zip(x.slices, lowest.slices, strict=False) if a != b), None)
    outer = lowest._replace(
        size=len(features), stride=max(gaps), axis=lowest.axis if differing is None else differing.axis
    )
    axes[place] = (outer, *piece_axis)
    if len(gaps) > 1 or starts[0] > starts[-1] + 1:
        return tuple(tuple(x._replace(is_mixed=bool(x.projection)) for x in axis) for axis in axes)
    return tuple(axes)


def _source(value: Value) -> Input | None:
    return next((factor.source for axis in value.axes for factor in axis if factor.source is not None), None)
