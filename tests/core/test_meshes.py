"""JAX fixes its devices when it starts, so the tests that need four run in a process of their own."""

from pathlib import Path

import jax
import pytest

from tests.commands import finish, start

pytestmark = [pytest.mark.long, pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses four CPU devices")]


def run(name, *options):
    arguments = Path(__file__).with_name(name), "--quiet", "--tb=short", "-p", "no:cacheprovider", *options
    return finish(start(*arguments, devices=4, program=("-m", "pytest")))


@pytest.mark.parametrize("axes", ["automatic", "explicit", "manual"])
def test_on_four_devices(axes):
    assert "skipped" not in run("four_devices.py", "-k", axes)


def test_programs_of_an_accelerators_size_are_partitioned():
    assert "skipped" not in run("accelerator_sizes.py")
