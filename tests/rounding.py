"""Matrix products on a CPU, rounded as an accelerator rounds them at its default precision.

A TPU keeps 7 mantissa bits of each float32 operand, and a recent NVIDIA GPU 10. Both sum in float32.
"""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import mlir

MANTISSA_BITS = {"exact": 23, "gpu": 10, "tpu": 7}
# JAX keys its caches by this setting, so each mode gets a name of its own for the default precision. On a CPU all
# three mean float32, and the first two are what the accelerators do by default.
_SETTINGS = {"exact": "highest", "gpu": "tensorfloat32", "tpu": "default"}
_BITS = {jax.lax.Precision.HIGH: 10, jax.lax.Precision.DEFAULT: 7}


def own_mode():
    """How this device rounds by default."""
    return "exact" if jax.default_backend() == "cpu" else jax.default_backend()


@contextlib.contextmanager
def products(mode):
    if jax.default_backend() != "cpu" and mode not in ("exact", jax.default_backend()):
        pytest.skip(f"only a CPU can imitate a {mode}")
    exact = _platform_specific_lowerings["cpu"][dot_general_p]

    def lower(context, *operands, precision, **parameters):
        if precision is not None and precision[0] in _BITS:
            bits = _BITS[precision[0]]
            rounded = mlir.lower_fun(lambda *operands: [_round(x, bits) for x in operands])
            operands = rounded(context.replace(avals_out=context.avals_in), *operands)
        return exact.rule(context, *operands, precision=precision, **parameters)

    mlir.register_lowering(dot_general_p, lower, platform="cpu")
    try:
        with jax.default_matmul_precision(_SETTINGS[mode]):
            yield
    finally:
        _platform_specific_lowerings["cpu"][dot_general_p] = exact


def _round(x, bits):
    return jax.lax.reduce_precision(x, 8, bits) if x.dtype == jnp.float32 else x
