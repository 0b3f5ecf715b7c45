"""Matrix products, with a gradient that is fast on a CPU."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

# With fewer rows, the extra transpose costs more than the faster kernel saves.
_FEWEST_ROWS = 512


def batched_product(left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """`matmul` of many small matrices, as in attention."""
    if jax.default_backend() == "cpu" and left.size >= _FEWEST_ROWS * left.shape[-1] and left.shape[-2] > 8:
        return _with_upright_gradient(left, right, dtype, current_precision())
    return matmul(left, right, dtype)


def matmul(left: Array, right: Array, dtype: jnp.dtype) -> Array:
    """left @ right, summed in `dtype`."""
    return jnp.matmul(left, right, preferred_element_type=dtype)


def current_precision() -> str | None:
    """A custom derivative is traced late, when the caller's `jax.default_matmul_precision` may have ended."""
    return jax.default_matmul_precision.value


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _with_upright_gradient(left: Array, right: Array, dtype: jnp.dtype, precision: str | None) -> Array:
    with jax.default_matmul_precision(precision):
        return matmul(left, right, dtype)


@_with_upright_gradient.defjvp
def _tangent(
    dtype: jnp.dtype, precision: str | None, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """XLA's fast CPU kernels do not take a transposed left operand, which the gradient of `right`, leftᵀ g, has.

    Run backward, this tangent gives (gᵀ left)ᵀ, and the barriers keep both transposes out of the product.
    """
    (left, right), (d_left, d_right), barrier = primals, tangents, jax.lax.optimization_barrier
    with jax.default_matmul_precision(precision):
        by_right = barrier(matmul(barrier(d_right.mT), left.mT, dtype)).mT
        return batched_product(left, right, dtype), matmul(d_left, right, dtype) + by_right
