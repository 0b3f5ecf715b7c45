"""Where each value and each of its axes came from: the data, or the weights of a projection."""

import math

from attention_jax._probe.reader import joins, links
from attention_jax._probe.reader.nodes import COPY, KEEPING, MOVING, TAKE_STEP, Axis, Factor, Input, Node, Slice, Value

_PRODUCTS = ("dot_general", "conv_general_dilated")
_TAKING = KEEPING | MOVING | {"slice", "split", "unstack"}
WEIGHT_NAMES = ("kernel", "weight", "w")


def of_input(source: Input, *, is_data: bool) -> Value:
    axes = tuple((Factor(size, source, axis),) for axis, size in enumerate(source.shape))
    return Value(source.shape, axes, has_data=is_data)


def unknown_axes(shape: tuple[int, ...]) -> tuple[Axis, ...]:
    return tuple((Factor(size),) for size in shape)


def infer(node: Node, result: Value) -> None:
    """Fills in what a result inherits from the operands of its node."""
    is_lookup = _is_lookup(node)
    for index, operand in enumerate(node.inputs):
        result.has_data |= operand.has_data
        result.loops |= operand.loops
        # Weights that a router picks are still weights.
        if index == 0 or node.name != "gather":
            result.is_computed |= operand.is_computed
            result.is_activation |= operand.is_activation
    if is_lookup or node.name in _PRODUCTS:
        # Token ids that the function makes itself, such as a range, are data all the same.
        result.has_data |= is_lookup
        result.is_computed = True
        result.is_activation = result.has_data
    if node.name == "reshape" and result.size:
        result.axes = _reshaped(node, node.inputs[0].axes, result.shape)
    else:
        result.axes = _linked_axes(node, result, weights=0 if is_lookup else _weights_operand(node))
    if node.name in ("stack", "concatenate") and len(node.inputs) > 1:
        result.axes = joins.axes_of(node, result)
    elif node.name == "gather" and not is_lookup and not result.is_computed and node.inputs[1].size > 1:
        result.axes = joins.as_new_input(node.inputs[:1], result)
    elif node.name == "slice" and node.params["strides"] is not None:
        result.axes = tuple(map(_strided, result.axes, node.params["strides"]))
    elif node.name in ("add", "sub"):
        result.axes = tuple(_after_sum(node, place, axis) for place, axis in enumerate(result.axes))
    for factor, start in _parts_taken(node, result):
        result.axes = _with_slice(result.axes, factor, start)


def carry(axes: tuple[Axis, ...], node: Node, operand: int, result: Value) -> tuple[Axis, ...]:
    """Returns the result's axes as they would be if they came from this operand alone, and it had these axes."""
    if node.name == "reshape" and result.size:
        return _reshaped(node, axes, result.shape)
    carried = list(unknown_axes(result.shape))
    for before, after in links.of(node, operand, result):
        carried[after] = _resized(axes[before], result.shape[after])
    return tuple(carried)


def looks_like_weights(value: Value, other: Value) -> bool:
    """Whether `value` is the weights in its product with `other`. Frozen weights may come in beside the data."""
    if value.has_data != other.has_data:
        return other.has_data
    if value.has_data:
        return other.is_activation and not value.is_activation
    return other.is_computed and not value.is_computed


def projected_input(features: Axis) -> Value | None:
    """Returns the array that was projected to give these features, before any cast, reshaping or slicing of it."""
    projection = next((factor.projection for factor in features if factor.projection is not None), None)
    if projection is None or (weights := _weights_operand(projection)) is None:
        return None
    value = projection.inputs[1 - weights]
    while value.node is not None and len(value.node.inputs) == 1 and value.node.name in _TAKING:
        value = value.node.inputs[0]
    return value


def _strided(axis: Axis, stride: int) -> Axis:
    return (*axis[:-1], axis[-1]._replace(stride=axis[-1].stride * stride))


def _after_sum(node: Node, place: int, axis: Axis) -> Axis:
    terms = [value.axes[place][-1].projection for value in node.inputs if value.shape]
    return tuple(x._replace(is_mixed=True) for x in axis) if len(set(terms) - {None}) > 1 else axis


def _is_lookup(node: Node) -> bool:
    """Whether the node picks whole rows of a table, as an embedding does."""
    if node.name != "gather":
        return False
    table, indices = node.inputs
    picks_rows = len(table.shape) == 2 and node.params["slice_sizes"] == (1, table.shape[1])
    return picks_rows and len(indices.shape) > 1 and not (table.has_data and table.is_computed)


def _weights_operand(node: Node) -> int | None:
    """Returns which operand of a projection is its weights, or None for any other operation."""
    if node.name != "dot_general":
        return 1 if node.name in _PRODUCTS else None
    left, right = node.inputs
    if looks_like_weights(left, right):
        return 0
    if looks_like_weights(right, left):
        return 1
    if left.is_activation or (left.is_computed and not left.has_data):
        return None
    # Both are inputs of one kind, as when the data is among the parameters. Names and ranks are all there is to go by.
    return int((_has_weight_name(right), len(left.shape)) >= (_has_weight_name(left), len(right.shape)))


def _has_weight_name(value: Value) -> bool:
    sources = [factor.source for axis in value.axes for factor in axis if factor.source is not None]
    return any(source.path[-1:] and source.path[-1] in WEIGHT_NAMES for source in sources)


def _linked_axes(node: Node, result: Value, weights: int | None) -> tuple[Axis, ...]:
    """Gives each axis the origin that it has in the operand that matters most, such as the query and not its gain."""

    def importance(operand: int) -> tuple[bool, ...]:
        value = node.inputs[operand]
        return (operand != weights, value.is_computed, value.has_data, value.shape == result.shape)

    axes = list(unknown_axes(result.shape))
    for operand in sorted(range(len(node.inputs)), key=importance, reverse=True):
        for before, after in links.of(node, operand, result):
            if axes[after][0].source is None:
                axis = _resized(node.inputs[operand].axes[before], result.shape[after])
                axes[after] = _projected(node, operand, before, axis) if operand == weights else axis
    return tuple(axes)


def _projected(node: Node, weights: int, weights_axis: int, axis: Axis) -> Axis:
    """Returns the origin of an axis that comes from a product's weights.

    A matrix that is applied within each head, such as a rotation, leaves the head's features those of W_Q or W_K.
    """
    if node.name == "dot_general" and links.free_axes(node, weights) == [weights_axis]:
        inputs = node.inputs[1 - weights]
        summed = links.summed_axes(node, 1 - weights)
        old = inputs.axes[min(summed, default=0)] if len(summed) == 1 else ()
        others = [x for place, x in enumerate(inputs.axes) if place not in summed and len(x) == 1]
        if old and old[0].projection and any(x.projection is old[0].projection for (x,) in others):
            size = math.prod(factor.size for factor in axis)
            return old if size == math.prod(x.size for x in old) else (old[0]._replace(size=size, is_mixed=True),)
    return tuple(factor._replace(projection=node, is_mixed=node.inputs[weights].is_computed) for factor in axis)


def _resized(axis: Axis, size: int) -> Axis:
    """Changes the length of the outermost factor, as a slice or a concatenation does."""
    outer, *inner = axis
    inner_size = math.prod(factor.size for factor in inner)
    if outer.size * inner_size == size:
        return axis
    if inner_size == 0 or size % inner_size:
        return (outer._replace(size=size),)
    return (outer._replace(size=size // inner_size), *inner)


def _reshaped(node: Node, old_axes: tuple[Axis, ...], shape: tuple[int, ...]) -> tuple[Axis, ...]:
    """Deals the operand's factors out to the new axes, splitting one that is too long for its axis."""
    waiting = [factor for axis in node.params["dimensions"] or range(len(old_axes)) for factor in old_axes[axis]]
    axes: list[Axis] = []
    for size in shape:
        if size == 1:
            axes.append((waiting.pop(0) if waiting and waiting[0].size == 1 else Factor(1),))
            continue
        taken = []
        while size > 1:
            factor = waiting.pop(0)
            while size % factor.size and factor.size % size:
                factor = factor._replace(size=factor.size * waiting.pop(0).size)
            if factor.size > size:
                inner_size = factor.size // size
                waiting.insert(0, factor._replace(size=inner_size))
                factor = factor._replace(size=size, stride=factor.stride * inner_size)
            if factor.size > 1:
                taken.append(factor)
            size //= factor.size
        axes.append(tuple(taken))
    return tuple(axes)


def _parts_taken(node: Node, result: Value) -> list[tuple[Factor, object]]:
    """Returns each factor of which the node takes only a part, and where that part starts."""
    starts: list[tuple[int, object]]
    if node.name == "slice":
        starts = list(enumerate(node.params["start_indices"]))
    elif node.name == "dynamic_slice":
        starts = [(axis, start) for axis, index in enumerate(node.inputs[1:]) for start in _picked_by(index, node)]
    elif node.name == "gather" and node.inputs[1].size == 1 and not _is_lookup(node):
        indexed = node.params["dimension_numbers"].start_index_map
        starts = [(axis, start) for axis in indexed for start in _picked_by(node.inputs[1], node)]
    elif node.name == "rev":
        return [(node.inputs[0].axes[axis][0], node) for axis in node.params["dimensions"]]
    elif node.name == "split":
        starts = [(node.params["axis"], sum(node.params["sizes"][: node.outputs.index(result)]))]
    elif node.name == "unstack":
        starts = [(node.params["axis"], node.outputs.index(result))]
    elif node.name == TAKE_STEP:
        starts = [(0, node.callers[-1])]
    elif node.name == COPY and result.size < node.inputs[0].size:
        # This is one device's share, inside a `shard_map`.
        starts = [(axis, node.callers[-1]) for axis in range(len(result.shape))]
    else:
        return []
    operand = node.inputs[0]
    whole = {before for before, after in links.of(node, 0, result) if operand.shape[before] == result.shape[after]}
    return [
        (operand.axes[axis][0], int(start) * operand.axes[axis][-1].stride if hasattr(start, "__index__") else start)
        for axis, start in starts
        if axis not in whole
    ]


def _picked_by(index: Value, node: Node) -> list[object]:
    if index.literal is not None:
        return [int(index.literal)]
    return list(index.loops) or [node]


def _with_slice(axes: tuple[Axis, ...], sliced: Factor, start: object) -> tuple[Axis, ...]:
    """Notes the slice on every factor from the same input, since the sliced axis itself may be dropped."""
    if sliced.source is None:
        return axes
    part = Slice(sliced.axis, start)
    return tuple(
        tuple(x._replace(slices=(*x.slices, part)) if x.source is sliced.source else x for x in axis) for axis in axes
    )
