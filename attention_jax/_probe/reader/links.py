"""Which axes of an operation's operand become which axes of its result."""

import itertools
import operator
from collections.abc import Callable, Iterable

from attention_jax._probe.reader.nodes import STACK_STEPS, TAKE_STEP, Node, Value

# Pairs of an operand's axis and the result's.
Links = list[tuple[int, int]]
Axes = frozenset[int]
# These keep an axis although they may change its length from 1, which for other operations is a broadcast.
_RESIZING = frozenset({"concatenate", "pad", "dynamic_update_slice", "tile"})


def of(node: Node, operand: int, result: Value) -> Links:
    """Returns the links from one operand to one result. An axis that is summed or indexed away has none."""
    before = node.inputs[operand].shape
    after = result.shape
    if (rule := _RULES.get(node.name)) is not None:
        return rule(node, operand, before, after)
    if len(before) == len(after):
        return [
            (axis, axis) for axis, size in enumerate(before) if size != 1 or after[axis] == 1 or node.name in _RESIZING
        ]
    if node.name.startswith(("reduce_", "argm")):
        return _without(node.params.get("axes", ()), len(before))
    return []


def forward(node: Node, operand: int, result: Value, axes: Axes) -> Axes:
    """Returns the axes of the result that these axes of the operand become."""
    return frozenset(after for before, after in of(node, operand, result) if before in axes)


def backward(node: Node, operand: int, result: Value, axes: Axes) -> Axes:
    """Returns the axes of the operand that become these axes of the result."""
    return frozenset(before for before, after in of(node, operand, result) if after in axes)


def summed_axes(product: Node, operand: int) -> Axes:
    return frozenset(product.params["dimension_numbers"][0][operand])


def shared_axes(product: Node, operand: int) -> tuple[int, ...]:
    """Returns the batch axes of a `dot_general`, which both operands and the result have."""
    return tuple(product.params["dimension_numbers"][1][operand])


def free_axes(product: Node, operand: int) -> list[int]:
    """Returns the axes of a `dot_general` that only this operand and the result have."""
    taken = summed_axes(product, operand).union(shared_axes(product, operand))
    return [axis for axis in range(len(product.inputs[operand].shape)) if axis not in taken]


def _without(dropped: Iterable[int], rank: int) -> Links:
    kept = sorted(set(range(rank)).difference(dropped))
    return [(before, after) for after, before in enumerate(kept)]


def _reversed(links: Links) -> Links:
    return [(after, before) for before, after in links]


def _dot_general(node: Node, operand: int, before: tuple[int, ...], after: tuple[int, ...]) -> Links:
    shared = shared_axes(node, operand)
    first_free = len(shared) + (len(free_axes(node, 0)) if operand else 0)
    return _reversed([*enumerate(shared), *enumerate(free_axes(node, operand), first_free)])


def _convolution(node: Node, operand: int, before: tuple[int, ...], after: tuple[int, ...]) -> Links:
    # Each lists the batch axis (for the kernel, the outputs' axis), the feature axis and then the spatial axes.
    image, kernel, result = node.params["dimension_numbers"]
    if operand == 1:
        return [(kernel[0], result[1])]
    return [(image[0], result[0]), *zip(image[2:], result[2:], strict=True)]


def _gather(node: Node, operand: int, before: tuple[int, ...], after: tuple[int, ...]) -> Links:
    numbers = node.params["dimension_numbers"]
    indexed = [axis for axis in range(len(after)) if axis not in numbers.offset_dims]
    if operand == 1:
        return list(enumerate(indexed))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(before)) if axis not in dropped]
    shared = [indexed[axis] for axis in numbers.start_indices_batching_dims]
    return list(zip((*kept, *numbers.operand_batching_dims), (*numbers.offset_dims, *shared), strict=True))


def _reshape(node: Node, operand: int, before: tuple[int, ...], after: tuple[int, ...]) -> Links:
    """Links the axes that cover a common stretch of the array, and axes of length 1 that stand at the same place."""
    if operand:
        return []
    order = node.params["dimensions"] or range(len(before))
    old_spans = _spans([before[axis] for axis in order])
    links = []
    unpaired = dict(enumerate(_spans(after)))
    for axis, (old_start, old_end) in zip(order, old_spans, strict=True):
        for new_axis, (start, end) in unpaired.items():
            if max(start, old_start) < min(end, old_end):
                links.append((axis, new_axis))
            elif start == end == old_start == old_end:
                links.append((axis, new_axis))
                del unpaired[new_axis]
                break
    return links


def _spans(shape: Iterable[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))


_RULES: dict[str, Callable[[Node, int, tuple[int, ...], tuple[int, ...]], Links]] = {
    "dot_general": _dot_general,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "reshape": _reshape,
    "transpose": lambda node, operand, before, after: _reversed(list(enumerate(node.params["permutation"]))),
    "broadcast_in_dim": lambda node, operand, before, after: [
        (old, new) for old, new in enumerate(node.params["broadcast_dimensions"]) if before[old] == after[new]
    ],
    "squeeze": lambda node, operand, before, after: _without(node.params["dimensions"], len(before)),
    "unstack": lambda node, operand, before, after: _without([node.params["axis"]], len(before)),
    "stack": lambda node, operand, before, after: _reversed(_without([node.params["axis"]], len(after))),
    TAKE_STEP: lambda node, operand, before, after: _without([0], len(before)),
    STACK_STEPS: lambda node, operand, before, after: _reversed(_without([0], len(after))),
}
