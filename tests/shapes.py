"""Holds every call in the suite to the jaxtyping shapes in its function's signature.

A call is checked after it returns, so that the package's own errors for bad arguments come first, as they do for users.
"""

import functools
import inspect
import typing

import jaxtyping
from beartype.door import is_bearable

_jaxtyped = jaxtyping.jaxtyped


def enforce():
    """Call it before the package is imported. The import hook puts `jaxtyping.jaxtyped` on every function."""
    jaxtyping.jaxtyped = lambda typechecker: checked
    jaxtyping.install_import_hook("attention_jax", None)


def has_shape(hint):
    is_array = inspect.isclass(hint) and issubclass(hint, jaxtyping.AbstractArray)
    return is_array or any(map(has_shape, typing.get_args(hint))) or bool(_shaped_fields(hint))


def checked(function):
    if not inspect.isfunction(function):
        return function
    hints = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    if not hints:
        return function
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        values = signature.bind(*args, **kwargs).arguments | {"return": result}
        with _jaxtyped("context"):
            for name, hint in hints.items():
                if name in values:
                    is_variadic = (
                        name != "return" and signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL
                    )
                    for value in values[name] if is_variadic else [values[name]]:
                        _check(f"{function.__qualname__}: {name}", value, hint)
        return result

    return call


def _shaped_fields(hint):
    """A NamedTuple's fields count as part of the signature."""
    if not (inspect.isclass(hint) and hasattr(hint, "_fields")):
        return {}
    return {name: field for name, field in hint.__annotations__.items() if has_shape(field)}


def _check(label, value, hint):
    assert is_bearable(value, hint), f"{label} has shape {getattr(value, 'shape', value)}, which is not {hint}"
    for name, field in _shaped_fields(type(value)).items():
        _check(f"{label}.{name}", getattr(value, name), field)
    if type(value) is tuple:
        for item in value:
            _check(label, item, object)
