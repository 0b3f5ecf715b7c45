"""Each public function explains itself, its examples run, and the shapes in its signature are held to."""

import doctest
import importlib
import inspect
import typing

import jax
import numpy as np
import pytest
from jaxtyping import Float

from attention_jax import scorers
from tests import shapes
from tests.package import ROOT, public_modules

WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in ROOT.glob("attention_jax/**/*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)


def public_functions(module):
    module = importlib.import_module(module)
    return {name: thing for name in module.__all__ if inspect.isfunction(thing := getattr(module, name))}


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_print_what_they_show(module, monkeypatch, tmp_path):
    """An example starts with no names, so that a reader can paste it."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        results = doctest.testmod(importlib.import_module(module), globs={}, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("module", public_modules())
def test_public_functions_describe_their_arguments_and_result(module):
    for name, function in public_functions(module).items():
        text, signature = inspect.getdoc(function) or "", inspect.signature(function)
        arguments = text.partition("\nArgs:\n")[2].partition("\nReturns:\n")[0]
        for parameter in signature.parameters:
            assert f"{parameter}:" in arguments, f"{name} does not describe {parameter}"
        assert ("\nReturns:\n" in text) == (signature.return_annotation is not None), name


@pytest.mark.parametrize("module", public_modules())
def test_public_arrays_have_shapes(module):
    for name, function in public_functions(module).items():
        for parameter, hint in function.__annotations__.items():
            parts = (hint, *typing.get_args(hint))
            assert not any(part in (jax.Array, np.ndarray) for part in parts), f"{name}: {parameter} has no shape"


def test_shapes_are_enforced():
    def transposed(x: Float[np.ndarray, "T S"]) -> Float[np.ndarray, "T S"]:
        return x.T

    shapes.checked(transposed)(np.zeros((2, 2)))
    with pytest.raises(AssertionError, match=r"return has shape \(3, 2\)"):
        shapes.checked(transposed)(np.zeros((2, 3)))
    assert scorers.dot.__code__.co_filename == shapes.__file__
