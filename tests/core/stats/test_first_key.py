"""`first_key_excess`, the statistic that shows a sink, against NumPy on the dense and the blockwise paths."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import normalizers
from attention_jax._core.stats import tally
from attention_jax._core.stats.rows import Rows
from tests.probe.test_measures import PATHS, measure


@pytest.mark.parametrize("implementation", PATHS)
@pytest.mark.usefixtures("small_blocks")
def test_each_row_uses_its_own_first_visible_key(implementation):
    """With left padding, that key lies in a block that is not the first to be visited."""
    inputs = np.random.default_rng(0).standard_normal((4, 2, 50, 2, 8))
    starts = np.array([0, 21])
    mask = (np.arange(50) >= starts[:, None])[:, None, None]
    bias = np.zeros((2, 2, 1, 50))
    bias[[0, 1], 1, 0, starts] = 5
    found = measure(inputs, {"is_causal": True, "mask": mask, "bias": bias}, implementation=implementation)

    exponentials = np.exp(np.einsum("btnh,bsnh->bnts", *inputs[:2]) / 8**0.5 + bias)
    excess = []
    for example, start in enumerate(starts):
        for query in range(start + 1, 50):
            row = exponentials[example, :, query, start : query + 1]
            excess.append((row[:, 0] - row[:, 1:].mean(axis=1)) / row.sum(axis=1))
    assert_allclose(found["first_key_excess"], np.mean(excess, axis=0), atol=1e-5)
    assert abs(found["first_key_excess"][0]) < 0.05 < 0.6 < found["first_key_excess"][1]


@pytest.mark.parametrize("normalizer", [normalizers.softmax, normalizers.sparsemax, normalizers.sigmoid])
def test_equal_weights_give_zero_and_a_sink_gives_one(normalizer):
    logits = np.array([[[30.0, 30, 30, 30]], [[-30, 30, -30, -30]], [[0, 0, 0, 0]]], np.float32)
    mask = np.array([[[True] * 4], [[False, True, True, True]], [[False] * 4]])
    with jax.debug_nans(True):
        sums = tally.of(Rows.from_logits(logits, mask, normalizer))
    assert_allclose(tally.summarize(sums)["first_key_excess"], [0, 1, np.nan], atol=1e-6)
