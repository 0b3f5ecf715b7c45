"""An import stays fast because it loads only the parts that it needs, and no heavy library."""

import subprocess
import sys

import pytest

from tests.package import ROOT

PARTS = ("_core", "_kernels", "_probe", "_models", "_lab", "_cli")


def modules_after(statement):
    """The names of all modules in a new interpreter that has run the statement."""
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())


@pytest.fixture(scope="module")
def loaded():
    """The modules that importing the package adds to those of JAX."""
    return modules_after("import attention_jax") - modules_after("import jax")


def test_the_only_library_besides_jax_and_numpy_is_jaxtyping(loaded):
    """In particular, it loads neither Flax nor SciPy."""
    packages = {name.partition(".")[0] for name in loaded}
    assert packages - sys.stdlib_module_names - {"jax", "numpy"} == {"attention_jax", "jaxtyping"}


def parts_in(modules):
    return [part for part in PARTS if f"attention_jax.{part}" in modules]


def test_the_functions_load_only_the_core_and_the_kernels(loaded):
    assert parts_in(loaded) == ["_core", "_kernels"]


def test_the_probes_load_no_model_decoder_or_tokenizer():
    modules = modules_after("import attention_jax.probes")
    assert parts_in(modules) == ["_core", "_kernels", "_probe"]
    assert modules.isdisjoint({"sentencepiece", "tokenizers"})


def test_the_commands_help_loads_no_flax():
    assert "flax" not in modules_after("from attention_jax._cli.main import main; main(['train', '--help'])")
