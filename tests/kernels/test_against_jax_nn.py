"""Where `dot_product_attention` agrees with `jax.nn.dot_product_attention`, and where the docs say that it differs."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import attention_with_stats, dot_product_attention

RNG = np.random.default_rng(0)
QUERY = RNG.standard_normal((2, 3, 4, 8), np.float32)
KEY, VALUE = RNG.standard_normal((2, 2, 5, 2, 8), np.float32)


def theirs(**options):
    return jax.nn.dot_product_attention(QUERY, KEY, VALUE, **options)


def ours(**options):
    return dot_product_attention(QUERY, KEY, VALUE, **options)


def test_the_shared_arguments_mean_the_same():
    options = {
        "bias": RNG.standard_normal((1, 4, 3, 5), np.float32),
        "mask": (np.arange(5) != 1).reshape(1, 1, 5),
        "scale": 0.7,
        "query_seq_lengths": np.array([3, 2], np.int32),
        "key_value_seq_lengths": np.array([4, 5], np.int32),
    }
    assert_allclose(ours(**options), theirs(**options), atol=1e-5)


@pytest.mark.parametrize("limit", [{"is_causal": True}, {"local_window_size": (1, 2)}])
def test_an_offset_of_zero_gives_their_alignment(limit):
    with pytest.raises(ValueError, match="needs query_offset"):
        ours(**limit)
    assert_allclose(ours(**limit, query_offset=0), theirs(**limit), atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (4, 3, 5)])
@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", np.float32)])
def test_a_lower_rank_is_refused(name, dtype, shape):
    with pytest.raises(ValueError, match=f"{name} has shape"):
        ours(**{name: np.ones(shape, dtype)})


def test_a_boolean_bias_is_refused():
    with pytest.raises(TypeError, match="pass booleans as `mask`"):
        ours(bias=np.ones((2, 4, 3, 5), bool))


def test_an_empty_row_gives_zeros_where_theirs_gives_the_mean_value():
    mask = np.zeros((2, 1, 3, 5), bool)
    assert_allclose(ours(mask=mask), 0)
    assert_allclose(theirs(mask=mask)[:, 0, ::2], VALUE.mean(axis=1), atol=1e-5)


def test_their_residual_is_our_logsumexp_transposed():
    _, residual = theirs(return_residual=True)
    _, rows = attention_with_stats(QUERY, KEY, VALUE)
    assert_allclose(rows.logsumexp.swapaxes(-1, -2), residual, atol=1e-5)
