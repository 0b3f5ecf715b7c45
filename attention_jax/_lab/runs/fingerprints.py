"""Digests of a Python function's code, which tell apart two functions that have the same name.

A digest covers the bytecode, and the constants, variables and helpers that it refers to. Comments, line numbers and
file names do not count. Whatever an installed package defines counts by its name alone.

Code can also read what no such digest sees: a file, the environment, an object of some library. `is_self_contained`
tells whether it might. Sweeps are stored under these digests, so what goes into one must not change. That rules out
a library's hash in their place, and renaming a public module or class, whose name is part of the digests that use it.
"""

import dis
import functools
import hashlib
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attention_jax._lab.runs import migrations

_OUR_FOLDER = str(Path(__file__).parents[2])
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _OUR_FOLDER)
_PLAIN = (types.NoneType, bool, int, float, complex, str, bytes, range, slice, os.PathLike, np.dtype)
_SEEN_WHOLE = (
    *_PLAIN,
    types.EllipsisType,
    np.ndarray,
    np.generic,
    jax.Array,
    functools.partial,
    types.MethodType,
    property,
)
_CONTAINERS = (tuple, list, dict, set, frozenset)
# These libraries hold no setting of the user's, and read nothing but through the names that follow.
_PURE_LIBRARIES = frozenset(
    {"attention_jax", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "einops"}
    | {"builtins", "math", "functools", "itertools", "operator", "statistics", "time", "typing"}
)
_READING = frozenset(
    {"open", "input", "globals", "eval", "exec", "__import__", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
    | {"loadmat", "read_lines", "read_metrics", "load_config"}
)


def of_code(function: Any) -> str:
    """Returns a digest of a function, a class or a callable object. It starts with the version of the bytecode."""
    digest = hashlib.sha256("\n".join(_describe(function, {}, [])).encode(errors="backslashreplace"))
    return f"{sys.implementation.cache_tag}:{digest.hexdigest()[:16]}"


def is_self_contained(function: Any) -> bool:
    """Whether `of_code` sees all that the function can read. In doubt it does not."""
    reached: list[Any] = []
    list(_describe(function, {}, reached))
    return all(map(_is_seen_whole, reached))


def _describe(x: Any, seen: dict[int, Any], reached: list[Any]) -> Iterator[str]:
    """`seen` stops at cycles, and keeps each object alive so that no other takes its id. `reached` collects all."""
    reached.append(x)
    if isinstance(x, _PLAIN):
        yield repr(x)
    elif isinstance(x, set | frozenset):
        yield from sorted("".join(_describe(item, dict(seen), reached)) for item in x)
    elif isinstance(x, tuple):
        yield f"{len(x)} items"
        for item in x:
            yield from _describe(item, seen, reached)
    elif isinstance(x, np.ndarray | np.generic | jax.Array):
        is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(jnp.asarray(x)) if is_key else x)
        yield f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
    elif id(x) in seen:
        yield f"object {list(seen).index(id(x))}"
    else:
        seen[id(x)] = x
        yield from _describe(_parts(x), seen, reached)


def _parts(x: Any) -> tuple[Any, ...]:
    """Returns what decides how an object behaves."""
    if isinstance(x, list | dict):
        return tuple(x.items() if isinstance(x, dict) else x)
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.MethodType):
        return x.__func__, x.__self__
    if isinstance(x, types.CodeType):
        return x.co_code, x.co_consts, x.co_names, x.co_freevars
    if isinstance(x, types.FunctionType):
        return _function_parts(x)
    if isinstance(x, types.ModuleType):
        return (x.__name__,)
    if isinstance(x, property):
        return (x.fget,)
    if inspect.isclass(x):
        if _is_installed(x.__module__):
            return migrations.original_module(x.__module__), x.__qualname__
        return x.__bases__, _members(x)
    if _is_installed(type(x).__module__):
        # Wrappers such as those of `jax.jit` and `jax.custom_vjp` keep the user's functions in their attributes.
        wrapped = (getattr(x, name, None) for name in ("__name__", "__wrapped__", "fwd", "bwd", "jvp"))
        return type(x), *wrapped
    return type(x), getattr(x, "__dict__", None)


def _function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    cells = _cells(function)
    if _is_installed(function.__globals__.get("__name__")):
        # A function that a library made, as `scorers.pairwise` does, holds the user's one in its closure.
        return function.__code__.co_qualname, tuple(x for x in cells if callable(x) or isinstance(x, _PLAIN))
    names = sorted(_names_in(function.__code__))
    variables = [function.__globals__[name] for name in names if name in function.__globals__]
    # Of the user's other modules, those attributes count that the code could name.
    modules = [x for x in variables if isinstance(x, types.ModuleType) and not _is_installed(x.__name__)]
    attributes = [vars(module)[name] for module in modules for name in names if name in vars(module)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, cells, variables, attributes


def _cells(function: types.FunctionType) -> tuple[Any, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType())


def _is_seen_whole(x: Any) -> bool:
    """Whether an object does nothing beyond what `_describe` says of it and of its parts."""
    if isinstance(x, _SEEN_WHOLE):
        return not isinstance(x, os.PathLike)
    if isinstance(x, _CONTAINERS):
        return type(x) in _CONTAINERS
    if isinstance(x, types.CodeType):
        imports = any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(x))
        return not imports and _READING.isdisjoint(x.co_names)
    if isinstance(x, types.ModuleType):
        return _is_pure(x.__name__)
    if isinstance(x, types.FunctionType):
        if not _is_installed(module := x.__globals__.get("__name__")):
            return vars(x).keys() <= {"__wrapped__"}
        holds_array = any(isinstance(cell, np.ndarray | jax.Array) for cell in _cells(x))
        return _is_pure(module) and x.__name__ not in _READING and not holds_array
    if inspect.isclass(x):
        return _is_pure(x.__module__) if _is_installed(x.__module__) else not vars(x).get("__slots__")
    if isinstance(x, types.BuiltinFunctionType):
        return _is_pure(x.__module__) and x.__name__ not in _READING
    # Of a library's objects, only those that stand for a function are described.
    return not _is_installed(type(x).__module__) or hasattr(x, "__name__")


def _is_pure(module_name: str | None) -> bool:
    return _is_installed(module_name) and str(module_name).partition(".")[0] in _PURE_LIBRARIES


def _members(owner: type) -> tuple[Any, ...]:
    """Leaves out what Python and Flax add to every class."""
    members = sorted(vars(owner).items())
    return tuple(
        (name, x) for name, x in members if inspect.isfunction(x) or not name.startswith(("__", "_abc", "_pytree"))
    )


def _names_in(code: types.CodeType) -> set[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _is_installed(module_name: str | None) -> bool:
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or any(Path(file).is_relative_to(folder) for folder in _LIBRARY_FOLDERS)
