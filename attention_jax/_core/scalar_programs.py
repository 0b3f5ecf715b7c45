"""A user's function of scalars, traced once and then run so that the gradients of its arrays are right."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from attention_jax._core import meshes

# Their derivatives do not depend on their operands, so a NaN among those cannot reach a gradient.
_LINEAR = {"add", "sub", "neg", "select_n", "convert_element_type", "squeeze", "dynamic_slice", "gather"}


@dataclasses.dataclass(frozen=True)
class ScalarProgram:
    """A jaxpr as a function of its constants and inputs. Two traces of one function are equal, so `jit` is reused.

    Half-precision values are held in float32. The gradient of a table is a sum over all queries and keys, which in
    bfloat16 would stop growing after a few hundred terms.
    """

    jaxpr: Any = dataclasses.field(compare=False)
    structure: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        numbers: dict[Any, int] = {}

        def describe(atom: Any) -> Any:
            is_literal = isinstance(atom, Literal)
            return atom.aval, np.asarray(atom.val).tobytes() if is_literal else numbers.setdefault(atom, len(numbers))

        ends = tuple(map(describe, (*self.jaxpr.constvars, *self.jaxpr.invars, *self.jaxpr.outvars)))
        eqns = [(x.primitive, *x.params.items(), *map(describe, (*x.invars, *x.outvars))) for x in self.jaxpr.eqns]
        object.__setattr__(self, "structure", (ends, *eqns))

    def __call__(self, *arguments: Any) -> Array:
        return _evaluate(self.jaxpr, *arguments)[0]


def without_half_precision(x: Any) -> Any:
    """Converts bfloat16 and float16 to float32, and leaves any other type as it is."""
    return jnp.asarray(x, jnp.float32) if jnp.result_type(x) in (jnp.bfloat16, jnp.float16) else x


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def _evaluate(jaxpr: Any, *arguments: Any) -> list[Any]:
    """Like JAX's `eval_jaxpr`, but on arrays that may be wider, or sharded otherwise, than those it was traced with."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

    def read(atom: Any) -> Any:
        return without_half_precision(atom.val if isinstance(atom, Literal) else values[atom])

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        name = eqn.primitive.name
        if name in ("pvary", "reshard"):
            results = operands
        elif name == "jit":
            results = _as_function(eqn.params["jaxpr"])(*operands)
        elif name == "cond":
            results = jax.lax.switch(operands[0], [_as_function(x) for x in eqn.params["branches"]], *operands[1:])
        elif name in _LINEAR or len(eqn.outvars) != 1 or not is_inexact(eqn.outvars[0].aval.dtype):
            results = _bind(eqn, operands)
        else:
            results = [_bind_without_nan_gradients(eqn, operands)]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _as_function(closed: ClosedJaxpr) -> Callable[..., list[Any]]:
    return functools.partial(_evaluate, closed.jaxpr, *closed.consts)


def _bind(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    params = {name: None if name.endswith("sharding") else x for name, x in eqn.params.items()}
    if params.get("preferred_element_type") is not None:
        params["preferred_element_type"] = without_half_precision(np.zeros((), params["preferred_element_type"])).dtype
    has_program = any(isinstance(x, Jaxpr | ClosedJaxpr) for x in params.values())
    if has_program or eqn.primitive.name == "bitcast_convert_type":
        # A loop, or a function with its own derivative, takes only the types that it was traced with.
        operands = [jnp.asarray(x, atom.aval.dtype) for x, atom in zip(operands, eqn.invars, strict=True)]
    results = eqn.primitive.bind(*meshes.varying_like(operands, operands), **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _bind_without_nan_gradients(eqn: Any, operands: Sequence[Any]) -> Array:
    """Passes back no gradient through a result that is not finite.

    The function also runs at hidden keys, where log(i - j) is NaN, say. The gradient there is 0, but 0 · NaN is NaN.
    """
    (result,) = _bind(eqn, jax.lax.stop_gradient(operands))
    is_finite = jnp.isfinite(result)
    if eqn.primitive.name == "dot_general":
        # A matrix's gradient is an outer product with the other operand, so that is what must be finite.
        (finite_result,) = _bind(eqn, [jnp.where(jnp.isfinite(x), x, 0) for x in operands])
        return jnp.where(is_finite, finite_result, result)

    def guarded(x: Any) -> Any:
        if not is_inexact(x) or jnp.shape(x) not in ((), result.shape):
            return x
        return jnp.where(is_finite if jnp.shape(x) else is_finite.all(), x, jax.lax.stop_gradient(x))

    return _bind(eqn, [guarded(x) for x in operands])[0]
