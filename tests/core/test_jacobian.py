import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import attend, gradient_flow, jacobian, normalizers, scorers
from tests import oracle

BUILT_IN = {
    name: functools.partial(getattr(normalizers, name), **oracle.OPTIONS.get(name, {})) for name in oracle.NORMALIZERS
}


def squared(logits, mask=None):
    return normalizers.softmax(logits, mask) ** 2


def exact_jacobian(logits, sink=None):
    with mpmath.workdps(80):
        e = [mpmath.exp(float(z)) for z in logits]
        p = [x / (sum(e) + (0 if sink is None else mpmath.exp(sink))) for x in e]
        return np.array([[a * ((i == j) - b) for j, b in enumerate(p)] for i, a in enumerate(p)], float)


@pytest.mark.parametrize(("gap", "expected"), [(10, 1.043e-4), (20, 4.735e-9), (60, 2.012e-26)])
def test_softmax_helpers_stay_accurate_in_saturation(gap, expected):
    logits = np.array([gap, 0, -1], np.float32)
    cotangent = np.array([1, -2, 0.5], np.float32)
    weights = normalizers.softmax(logits)
    exact = exact_jacobian(logits)
    assert_allclose(jacobian.softmax_jacobian_norm(weights), expected, rtol=5e-4)
    assert_allclose(jacobian.softmax_jacobian(weights)[0], exact[0], rtol=1e-4)
    assert_allclose(jacobian.softmax_vjp(weights, cotangent), exact @ cotangent, rtol=1e-4)


def test_a_sink_counts_among_the_other_weights():
    logits = np.array([40, 0, -1], np.float32)
    expected = np.linalg.norm(exact_jacobian(logits, sink=0.5))
    assert_allclose(jacobian.norm(BUILT_IN["softmax_with_sink"], logits), expected, rtol=1e-4)


@pytest.mark.parametrize("normalizer", [*BUILT_IN.values(), squared], ids=[*BUILT_IN, "custom"])
def test_closed_forms_match_autodiff(normalizer, float64):
    rng = np.random.default_rng(0)
    logits, cotangent = rng.normal(size=(2, 4, 6))
    mask = (rng.random((4, 6)) < 0.8) & (np.arange(4) > 0)[:, None]

    @jax.jit
    def both(logits):
        closed = jacobian.matrix(normalizer, logits, mask), jacobian.vjp(normalizer, logits, cotangent, mask)
        return jax.vmap(jax.jacfwd(normalizer))(logits, mask), *closed, jacobian.norm(normalizer, logits, mask)

    expected, matrix, vjp, norm = both(logits)
    assert_allclose(matrix, expected, atol=1e-10)
    assert_allclose(vjp, np.einsum("ri,rij->rj", cotangent, expected), atol=1e-10)
    assert_allclose(norm, np.linalg.norm(expected, axis=(1, 2)), atol=1e-10)


@pytest.mark.parametrize("name", ["softmax", "entmax15", "sigmoid"])
def test_the_backward_pass_matches_autodiff(name, float64):
    rng = np.random.default_rng(0)
    query, key, value, upstream = (rng.normal(size=(2, *s)) for s in ((5, 4, 3), (5, 2, 3), (5, 2, 6), (5, 4, 6)))
    options = {"normalizer": BUILT_IN[name], "is_causal": True, "mask": rng.random((2, 1, 1, 5)) < 0.7}

    def loss(query, key, value, bias):
        scorer = functools.partial(scorers.scaled_dot, scale=0.8)
        return jnp.sum(attend(query, key, value, scorer=scorer, bias=bias, **options).output * upstream)

    expected = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(query, key, value, np.zeros((2, 4, 5, 5)))
    flow = jax.jit(functools.partial(gradient_flow.backward, scale=0.8, **options))(query, key, value, upstream)
    for ours, theirs in zip((flow.query, flow.key, flow.value, flow.logits), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-12)
    assert_allclose(flow.rows.logits, np.linalg.norm(expected[3], axis=-1), atol=1e-12)


def test_the_backward_pass_shows_where_a_saturated_row_dies():
    key, value = (np.array(x, np.float32).reshape(3, 1, 1) for x in ([30, 0, -1], [1, 2, 6]))
    flow = jax.jit(gradient_flow.backward)(np.ones((1, 1, 1)), key, value, np.ones((1, 1, 1)))
    assert_allclose(flow.logits.ravel(), exact_jacobian(key.ravel()) @ value.ravel(), rtol=1e-4)
    assert flow.rows.weights.item() == pytest.approx(14**0.5)
    assert flow.rows.starved.item()
