"""Gradients of saturated rows, which are small differences of large products, at each precision."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_jax import attend, dot_product_attention, scorers
from tests import oracle

BACK_ENDS = ["attend", "dense", "blockwise", "blockwise_jvp"]


def attention(name, query, key, value, scale, **options):
    if name == "attend":
        return attend(query, key, value, scorer=functools.partial(scorers.scaled_dot, scale=scale), **options).output
    return dot_product_attention(query, key, value, scale=scale, implementation=name, **options)


def gradients(name, query, key, value, upstream, **options):
    def run(query, key, value, upstream):
        return jax.vjp(lambda query, key: attention(name, query, key, value, **options), query, key)[1](upstream)

    return [np.asarray(x, float) for x in jax.jit(run)(query, key, value, upstream)]


def relative_errors(found, expected):
    """By row, leaving out rows whose gradient underflows float32."""
    norms = np.linalg.norm(expected, axis=-1)
    return np.linalg.norm(found - expected, axis=-1)[norms > 1e-30] / norms[norms > 1e-30]


@functools.cache
def unscaled(size):
    inputs = np.random.default_rng(0).standard_normal((4, 2, 256, 2, size), np.float32)
    return inputs, oracle.backward(*inputs, scale=1.0)[2:]


def test_the_test_mode_rounds_as_it_says(products):
    x = np.random.default_rng(0).uniform(1, 2, (4096, 1)).astype(np.float32)
    error = np.abs(jax.jit(jnp.matmul)(x, np.ones((1, 8), np.float32)) / x - 1).max()
    assert error == pytest.approx(products, rel=0.1, abs=1e-7)
    assert (jax.jit(functools.partial(jnp.matmul, precision="highest"))(x, np.ones((1, 8), np.float32)) == x).all()


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", BACK_ENDS)
def test_wide_unscaled_heads(name, products):
    inputs, expected = unscaled(2048)
    for found, wanted in zip(gradients(name, *inputs, scale=1.0), expected, strict=True):
        # Rounding the operands moves a logit of this size by about 0.1 on a TPU, and a small weight by 15%.
        assert np.median(relative_errors(found, wanted)) < max(1e-3, 50 * products)


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", BACK_ENDS)
@pytest.mark.usefixtures("small_blocks")
def test_even_the_most_starved_rows_are_right(name, products):
    inputs, (expected, _) = unscaled(512)
    assert np.quantile(np.linalg.norm(expected, axis=-1), 0.01) < 1e-9
    found, _ = gradients(name, *inputs, scale=1.0)
    assert np.quantile(relative_errors(found, expected), 0.99) < max(1e-3, 75 * products)


@pytest.mark.parametrize("name", BACK_ENDS)
def test_bfloat16_queries_that_find_themselves(name):
    x, upstream = np.random.default_rng(0).standard_normal((2, 1, 96, 1, 32)).astype(jnp.bfloat16)
    found, _ = gradients(name, x, x, x, upstream, scale=0.5)
    assert np.median(relative_errors(found, oracle.backward(x, x, x, upstream, scale=0.5)[2])) < 0.01


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", BACK_ENDS[1:])
@pytest.mark.usefixtures("small_blocks")
def test_a_bias_a_cap_and_a_sink_get_a_saturated_rows_gradient(name, products):
    """One key leads by 20 in every row. In float64, central differences are still good to 1e-3 there."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((3, 1, 40, 2, 8))
    upstream = rng.standard_normal((1, 40, 2, 8))
    given = {"bias": 20 * np.eye(40)[rng.permutation(40)][None], "sink_logits": np.array([1.0, 3.0])}
    given |= {"scale": np.array(0.3), "soft_cap": np.array(2.0)}
    found = jax.jit(jax.grad(lambda given: jnp.sum(attention(name, *inputs, **given) * upstream)))(given)
    for field, x in given.items():
        direction = rng.standard_normal(x.shape)

        def loss(t, field=field, direction=direction):
            return np.sum(oracle.attention(*inputs, **given | {field: given[field] + t * direction}) * upstream)

        expected = oracle.slope(loss, step=1e-3)
        assert np.sum(found[field] * direction) == pytest.approx(expected, rel=max(1e-3, 50 * products), abs=0), field


@pytest.mark.parametrize("inner", [None, "highest"])
@pytest.mark.parametrize("name", BACK_ENDS)
def test_every_product_has_the_callers_precision_also_going_backward(name, inner):
    def loss(x):
        with jax.default_matmul_precision(inner):
            return jnp.sin(attention(name, x, x, x, scale=1.0)).sum()

    with jax.default_matmul_precision(None):
        program = jax.jit(jax.grad(loss)).lower(np.zeros((2, 600, 2, 8), np.float32)).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert len(products) >= 5
    assert {"HIGHEST" in product for product in products} == {inner == "highest"}
