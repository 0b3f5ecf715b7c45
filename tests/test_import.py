"""`import attention_jax` stays fast because it loads only the package's first wing, and no heavy library."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FIRST_WING = {
    "_core",
    "fused",
    "gradient_flow",
    "jacobian",
    "masks",
    "mods",
    "normalizers",
    "positions",
    "scorers",
    "stats",
    "theory",
}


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


def test_only_the_first_wing_is_loaded(loaded):
    parts = {name.split(".")[1] for name in loaded if name.startswith("attention_jax.")}
    assert parts == FIRST_WING | {"errors"}


def test_the_commands_help_loads_no_flax():
    assert "flax" not in modules_after("from attention_jax.cli.main import main; main(['train', '--help'])")
