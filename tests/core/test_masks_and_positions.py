import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import masks, positions, scorers


def picture(mask):
    return " ".join("".join(".x"[int(x)] for x in row) for row in np.reshape(mask, mask.shape[-2:]))


def test_masks_drawn_by_hand():
    real = np.array([[True, True, False]])
    assert picture(masks.causal(2, 4, query_offset=1)) == "xx.. xxx."
    assert picture(masks.window(4, local_window_size=(1, 0))) == "x... xx.. .xx. ..xx"
    assert picture(masks.padding(real, query_is_real=real)) == "xx. xx. ..."
    assert picture(masks.segments(np.array([[1, 1, 2]]))) == "xx. xx. ..x"
    assert picture(masks.local(np.array([[[0.0, 2.5]]]), 5, half_width=1)) == "xx... ..xx."
    assert picture(masks.combine(None, masks.causal(3), masks.padding(real))) == "x.. xx. xx."


def test_masks_of_unclear_axes_do_not_combine():
    with pytest.raises(ValueError, match=r"masks\.padding"):
        masks.combine(masks.causal(3), np.ones((3, 3), bool))


def test_sinusoids():
    encodings = positions.sinusoidal(np.array([2]), 4)
    assert_allclose(encodings[0], [np.sin(2), np.cos(2), np.sin(0.02), np.cos(0.02)], rtol=1e-6)


def test_rotary_scores_depend_on_distance_alone():
    query, key = np.random.default_rng(0).normal(size=(2, 3, 1, 8))
    near, far = (scorers.dot(*(positions.rotary(x, np.arange(3) + start) for x in (query, key))) for start in (0, 50))
    assert_allclose(near, far, atol=1e-4)
    rotated = positions.rotary(np.array([[[1.0, 0]]]), np.array([1]))
    assert_allclose(rotated.ravel(), [np.cos(1), np.sin(1)], rtol=1e-6)


def test_alibi_slopes():
    bias = positions.alibi(np.array([3]), np.array([1]), num_heads=6)
    assert_allclose(bias.ravel(), -2 * 2.0 ** -np.array([2, 4, 6, 8, 1, 3]))


def test_t5_buckets():
    keys = np.array([-200, -16, -8, -7, 0, 1, 8, 200])
    both = positions.relative_buckets(np.array([0]), keys, bidirectional=True)[0].tolist()
    past = positions.relative_buckets(np.array([0]), keys, bidirectional=False)[0].tolist()
    assert both == [15, 10, 8, 7, 0, 17, 24, 31]
    assert past == [31, 16, 8, 7, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("function", "arguments", "options"),
    [
        (masks.segments, [[[1, 1, 2]]], {}),
        (masks.local, [[0.0, 2.5]], {"num_keys": 5, "half_width": 1}),
        (positions.sinusoidal, [[2]], {"size": 4}),
        (positions.relative_buckets, [[0], [-9, 3]], {"bidirectional": True}),
    ],
)
def test_lists_work_as_arrays_do(function, arguments, options):
    """The suite's shape checks take only arrays, so the lists go to the function as users have it."""
    from_lists = inspect.unwrap(function)(*arguments, **options)
    assert_allclose(from_lists, function(*map(np.array, arguments), **options))
