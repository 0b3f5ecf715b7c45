"""Finds where a traced function reads past the end of an array, which JAX would answer with the last entry.

It follows the arithmetic on the indices in NumPy, so it costs nothing at run time and works under `jit`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda x, y: np.trunc(x / y),
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    **dict.fromkeys(("convert_element_type", "pvary", "reshard"), lambda x: x),
}
# An operand with this value decides the result alone, as in `(j < n) & table[j]`.
_DECIDING = {"mul": 0, "and": False, "or": True}


class Overrun(NamedTuple):
    """A read outside an array of this shape."""

    shape: tuple[int, ...]
    axis: int


class _Value(NamedTuple):
    """A value, if it is a known integer or boolean, and the overrun that it depends on, if any."""

    known: Any = None
    overrun: Overrun | None = None


def find(jaxpr: Any, indices: Sequence[int | None]) -> Overrun | None:
    """Returns an overrun that the result depends on. `indices` are the last inputs, with None for an unknown one."""
    unknown = [_Value()] * (len(jaxpr.invars) - len(indices))
    with np.errstate(all="ignore"):
        return _follow(jaxpr, [*unknown, *(_Value(None if x is None else np.int32(x)) for x in indices)])[0].overrun


def _follow(jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(np.asarray(atom.val)) if isinstance(atom, Literal) else values.get(atom, _Value())

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name == "jit":
            results = _follow(eqn.params["jaxpr"].jaxpr, operands)
        else:
            results = [_apply(eqn, operands)] * len(eqn.outvars)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(eqn: Any, operands: Sequence[_Value]) -> _Value:
    name = eqn.primitive.name
    known = [operand.known for operand in operands]
    if name == "select_n":
        # A read in the branch that is not taken does no harm.
        return operands[1 + np.asarray(known[0]).item()] if np.isscalar(known[0]) else _Value(None, operands[0].overrun)
    overrun = next((operand.overrun for operand in operands if operand.overrun), None) or _of_read(eqn, known)
    if name in _DECIDING and any(np.array_equal(x, _DECIDING[name]) for x in known):
        return _Value(np.asarray(_DECIDING[name])[()])
    return _Value(_compute(eqn, known), overrun)


def _compute(eqn: Any, known: Sequence[Any]) -> Any:
    name = eqn.primitive.name
    if any(x is None for x in known) or not eqn.outvars:
        return None
    result = eqn.outvars[0].aval
    if name in ("broadcast_in_dim", "concatenate") and result.ndim == 1:
        # These put a gather's indices together.
        return np.broadcast_to(np.hstack(known), result.shape)
    if name not in _ARITHMETIC or result.ndim:
        return None
    if result.dtype.kind not in "biu":
        # A float is followed only as the 0 or 1 that a boolean becomes.
        return known[0] if name == "convert_element_type" and known[0].dtype == bool else None
    return np.asarray(_ARITHMETIC[name](*known)).astype(result.dtype)[()]


def _of_read(eqn: Any, known: Sequence[Any]) -> Overrun | None:
    name = eqn.primitive.name
    if name == "dynamic_slice":
        starts = dict(enumerate(known[1:]))
    elif name == "gather" and eqn.params["mode"] == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        starts = dict(zip(eqn.params["dimension_numbers"].start_index_map, np.ravel(known[1]), strict=False))
    else:
        return None
    shape = eqn.invars[0].aval.shape
    for axis, start in starts.items():
        if start is not None and not 0 <= start <= shape[axis] - eqn.params["slice_sizes"][axis]:
            return Overrun(shape, axis)
    return None
