import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import masks, normalizers, stats


def test_entropy_has_a_finite_gradient_at_a_zero_weight():
    value, gradient = jax.value_and_grad(lambda z: stats.entropy(normalizers.softmax(z)))(np.array([0.0, 0, -200]))
    assert value == pytest.approx(np.log(2))
    assert np.isfinite(gradient).all()


def test_entropy_renormalizes_and_is_undefined_for_negative_weights():
    weights = np.array([[0.1, 0.1, 0], [0, 0, 0], [1, -1, 1]])
    assert_allclose(stats.entropy(weights), [np.log(2), 0, np.nan], rtol=1e-6)
    assert_allclose(stats.effective_keys(weights), [2, 0, np.nan], rtol=1e-6)


def test_entropy_of_a_saturated_row():
    assert_allclose(stats.entropy(normalizers.softmax(np.array([30.0, 0]))), 31 * np.exp(-30), rtol=1e-4)


def test_the_first_causal_row_is_not_called_saturated():
    weights = np.array([[[1, 0, 0], [0.5, 0.5, 0], [0, 0, 1]]])
    summary = stats.per_head(weights, masks.causal(3))
    assert_allclose(np.ravel(summary), [np.log(2) / 2, 1.5, 0.75, 0.5, 2], rtol=1e-6)


def test_concentration():
    row_norms = np.array([np.ones(20), np.eye(20)[0], np.r_[3, 4, np.ones(18)], np.zeros(20)])
    assert_allclose(stats.concentration(row_norms), [0.1, 1, 25 / 43, 0], rtol=1e-6)


def test_a_row_on_the_boundary_of_the_top_tenth_counts_in_part():
    """The top tenth of 15 rows is one row and a half."""
    assert_allclose(stats.concentration(np.r_[3, 4, np.ones(13)]), (16 + 9 / 2) / 38, rtol=1e-6)
