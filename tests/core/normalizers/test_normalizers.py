import functools

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import jacobian, normalizers
from tests import oracle

SPARSE = [normalizers.sparsemax, normalizers.entmax15, functools.partial(normalizers.entmax, alpha=1.3)]
LOGITS = np.random.default_rng(0).normal(size=(6, 9)).astype(np.float32) * 2


def test_values_worked_by_hand():
    logits = np.array([1, 0.5, -1])
    assert_allclose(normalizers.sparsemax(logits), [0.75, 0.25, 0])
    assert_allclose(normalizers.entmax15(logits), [0.674, 0.326, 0], atol=1e-3)


@pytest.mark.parametrize("normalizer", SPARSE)
def test_sparse_normalizers_on_huge_and_empty_rows(normalizer):
    logits = np.array([[1e8, 2e8, 0]] * 2)
    mask = np.array([[True], [False]])
    weights, gradient = jax.jit(
        lambda z: (normalizer(z, mask), jax.grad(lambda z: normalizer(z, mask)[:, 1].sum())(z))
    )(logits)
    assert_allclose(weights, [[0, 1, 0], [0, 0, 0]])
    assert_allclose(gradient, 0, atol=1e-7)


@pytest.mark.parametrize("normalizer", [normalizers.softmax, *SPARSE, functools.partial(normalizers.entmax, alpha=4)])
def test_a_visible_nan_is_not_hidden(normalizer):
    assert np.isnan(jax.jit(normalizer)(np.array([0, np.nan, 1]))).any()


def test_entmax_is_softmax_at_one_and_refuses_less():
    assert_allclose(normalizers.entmax(LOGITS, alpha=1.0), oracle.normalize(oracle.softmax, LOGITS), atol=1e-6)
    with pytest.raises(ValueError, match=r"alpha is 0\.5"):
        normalizers.entmax(LOGITS, alpha=0.5)


def test_a_traced_alpha_below_one_gives_nan():
    weights = jax.jit(normalizers.entmax)(LOGITS[:3], alpha=np.array([[0.5], [np.nan], [1.0]]))
    assert np.isnan(weights).all(axis=1).tolist() == [True, True, False]


def exact_entmax(logits, alpha):
    """Bisection with 400 bits. At alpha 10, even float64 cannot place the threshold."""
    with mpmath.workprec(400):
        scaled = [(alpha - 1) * (mpmath.mpf(float(z)) - float(max(logits))) for z in logits]
        low = mpmath.mpf(-1)
        high = mpmath.mpf(0)
        for _ in range(390):
            middle = (low + high) / 2
            weights = [max(z - middle, 0) ** (1 / mpmath.mpf(alpha - 1)) for z in scaled]
            low, high = (middle, high) if sum(weights) > 1 else (low, middle)
        return np.array(weights, float)


def test_a_large_alpha_finds_a_key_at_the_edge_of_the_support():
    logits = np.array([-0.111, 0], np.float32)
    steep = functools.partial(normalizers.entmax, alpha=10.0)
    assert steep(logits)[0] == pytest.approx(1 - 0.999 ** (1 / 9), rel=2e-3)
    slope = 0.999 ** (-8 / 9) * np.array([[1, -1], [-1, 1]])
    assert_allclose(jax.jacrev(steep)(logits), slope, rtol=1e-4)
    assert_allclose(jacobian.matrix(steep, logits), slope, rtol=1e-4)


def test_each_row_may_have_its_own_alpha_above_or_below_two():
    alphas = np.array([1.5, 2, 2.5, 4, 10, 30])
    logits = (LOGITS / alphas[:, None] ** 2 / 4).astype(np.float32)
    expected = [exact_entmax(row, alpha) for row, alpha in zip(logits, alphas, strict=True)]
    assert_allclose(jax.jit(normalizers.entmax)(logits, alpha=alphas[:, None]), expected, atol=2e-6)


@pytest.mark.parametrize("logits", [[0.0, 0, 0, -5], [0.1, 0, 0.05, -5], [0.1, 0, 0, -np.inf], [-np.inf] * 4])
def test_a_steep_entmax_has_the_closed_form_jacobian(logits, float64):
    steep = functools.partial(normalizers.entmax, alpha=3.0)
    assert_allclose(jax.jacrev(steep)(np.array(logits)), jacobian.matrix(steep, np.array(logits)), atol=1e-9)


@pytest.mark.parametrize("alpha", [1.01, 1.5, 1.9, 2.5])
def test_entmax_is_differentiable_in_alpha(alpha, float64):
    gradient = jax.jit(jax.grad(lambda alpha: (normalizers.entmax(LOGITS.astype(float), alpha=alpha) ** 2).sum()))(
        alpha
    )
    expected = oracle.slope(lambda t: (oracle.normalize(lambda z: oracle.entmax(z, alpha + t), LOGITS) ** 2).sum())
    assert gradient == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("index", range(3))
def test_sparse_normalizers_match_the_entmax_package(index):
    entmax = pytest.importorskip("entmax")
    torch = pytest.importorskip("torch")
    theirs = [entmax.sparsemax, entmax.entmax15, functools.partial(entmax.entmax_bisect, alpha=1.3)][index]
    logits = torch.tensor(LOGITS, requires_grad=True)
    (theirs(logits) ** 2).sum().backward()
    assert_allclose(jax.jit(SPARSE[index])(LOGITS), theirs(logits).detach(), atol=1e-5)
    assert_allclose(jax.jit(jax.grad(lambda z: (SPARSE[index](z) ** 2).sum()))(LOGITS), logits.grad, atol=1e-5)


def test_hard_attention_passes_no_gradient_unless_straight_through():
    hard, straight = (jax.jacobian(f)(np.zeros(2)) for f in (normalizers.hardmax, normalizers.straight_through))
    assert_allclose(hard, 0)
    assert_allclose(straight, [[0.25, -0.25], [-0.25, 0.25]])


def test_luongs_window_is_a_softmax_times_a_gaussian():
    weights = normalizers.local(normalizers.softmax, centers=np.array([[2.0]]), half_width=1)(np.zeros((1, 1, 5)), None)
    assert_allclose(weights[0, 0], np.array([0, np.exp(-2), 1, np.exp(-2), 0]) / 3, rtol=1e-6)


def test_a_parameter_along_the_keys_is_refused():
    with pytest.raises(ValueError, match=r"one value per head is \[N, 1, 1\]"):
        normalizers.softmax_with_sink(np.zeros((3, 3, 3)), sink_logit=np.zeros(3))
