import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from attention_jax._core.reductions import row_sum


@pytest.mark.parametrize("length", [0, 7, 128, 130, 512])
def test_a_row_sum_is_the_sum_whether_or_not_the_row_splits(length):
    terms = np.random.default_rng(0).normal(size=(2, 3, length))
    assert_allclose(jax.jit(row_sum)(terms), terms.sum(axis=-1), atol=1e-4)


def test_integers_stay_exact_and_keep_their_type():
    terms = np.zeros((1, 256), np.int32)
    terms[0, 200] = 2**30 + 1
    total = jax.jit(row_sum)(terms)
    assert total.dtype == np.int32
    assert total.tolist() == [2**30 + 1]


def test_what_is_not_finite_reaches_the_sum():
    terms = np.zeros((3, 256), np.float32)
    terms[:, 77] = np.nan, np.inf, -np.inf
    assert_array_equal(jax.jit(row_sum)(terms), [np.nan, np.inf, -np.inf])
