"""Inputs that break other libraries, through `attend` and every back end. q = k = 0 and the values are 1, 2, 6."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import attend, attend_single_head, dot_product_attention, jacobian, masks, normalizers, scorers
from tests import oracle

T = True
F = False
VALUES = np.array([1.0, 2, 6], np.float32).reshape(3, 1, 1)


def heads(*numbers, dtype=np.float32):
    return jnp.asarray(numbers, dtype).reshape(-1, 1, 1)


def zeros(length):
    return np.zeros((length, 1, 1), np.float32)


@pytest.fixture(params=["attend", "dense", "blockwise", "blockwise_jvp"])
def attention(request):
    if request.param == "attend":
        return lambda *inputs, **options: attend(*inputs, **options).output
    return functools.partial(dot_product_attention, implementation=request.param)


def with_gradients(attention, *inputs, **options):
    def run(*inputs):
        output, pull_back = jax.vjp(functools.partial(attention, **options), *inputs)
        return [x.ravel() for x in (output, *pull_back(jnp.ones_like(output)))]

    return jax.jit(run)(*inputs)


def test_an_empty_row_gives_zero_and_a_hidden_value_gets_no_gradient(attention):
    mask = np.array([[[T, T, F], [F, F, F]]])
    output, _, _, grad_value = with_gradients(attention, zeros(2), zeros(3), VALUES, mask=mask)
    assert_allclose(output, [1.5, 0])
    assert_allclose(grad_value, [0.5, 0.5, 0])


def test_no_nan_arises_even_on_the_way(attention):
    mask = np.array([[[T, T, F], [F, F, F]]])
    with jax.debug_nans(True), jax.disable_jit():
        gradient = jax.grad(lambda query: attention(query, zeros(3), VALUES, mask=mask).sum())(zeros(2))
    assert_allclose(gradient, 0)


def test_left_padding_does_not_read_the_future(attention):
    output = attention(zeros(3), zeros(3), VALUES, mask=masks.padding(np.array([F, T, T])), is_causal=True)
    assert_allclose(output.ravel(), [0, 2, 4])


def test_a_row_of_minus_infinite_bias_is_empty(attention):
    bias = np.array([[[0, 0, -np.inf], [-np.inf] * 3]], np.float32)
    output, *gradients = with_gradients(attention, zeros(2), zeros(3), VALUES, bias=bias)
    assert_allclose(output, [1.5, 0])
    assert np.isfinite(np.concatenate(gradients)).all()


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_a_key_length_of_zero_gives_zeros(implementation):
    output = dot_product_attention(zeros(2), zeros(3), VALUES, key_value_seq_lengths=0, implementation=implementation)
    assert_allclose(output, 0)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_nothing_sees_reaches_nothing(attention, poison):
    mask = np.array([[[T, T, F], [F, F, F]]])
    output, *gradients = with_gradients(
        attention, heads(0, poison), heads(0, 0, poison), heads(1, 2, poison), mask=mask
    )
    assert_allclose(output, [1.5, 0])
    assert np.isfinite(np.concatenate(gradients)).all()


def test_a_hugely_negative_score_still_beats_a_masked_key(attention):
    assert attention(heads(1), heads(-1e10, 0), heads(1, 2), mask=np.array([[[T, F]]])).item() == 1


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float32, 3), (jnp.float32, 1), (jnp.bfloat16, 3)])
def test_huge_scores_survive_a_fused_multiply_add(attention, dtype, size):
    """scale · z - top need not be zero at the top key, if the compiler rounds only once."""
    query, key = (1e6 * np.random.default_rng(0).normal(size=(2, 32, 1, size))).astype(dtype)
    value = np.arange(32, dtype=np.float32).reshape(32, 1, 1)
    output, *gradients = with_gradients(attention, query, key, value)
    assert_allclose(output, oracle.attention(query, key, value).ravel())
    assert all(np.isfinite(np.asarray(gradient, float)).all() for gradient in gradients)


def test_float16_scores_may_pass_its_range(attention):
    half = functools.partial(heads, dtype=np.float16)
    output = jax.jit(attention)(half(300), half(300, -300), half(1, 2))
    assert output.dtype == np.float16
    assert output.item() == 1


def test_bfloat16_scores_are_not_rounded(attention):
    query, key = (jnp.array(x, jnp.bfloat16)[:, None] for x in ([[2, 2, 0, 0]], [[256, 1, 0, 0], [256, 0, 0, 0]]))
    assert attention(query, key, heads(1, 0, dtype=jnp.bfloat16)).item() == pytest.approx(0.731, abs=4e-3)


def test_float64_keeps_its_precision(attention, float64):
    inputs = np.random.default_rng(0).standard_normal((3, 5, 2, 4))
    assert_allclose(jax.jit(attention)(*inputs), oracle.attention(*inputs), atol=2e-15, rtol=0)


def test_integers_are_promoted(attention):
    assert attention(heads(0, dtype=int), heads(0, 0, dtype=int), heads(1, 2, dtype=int)).item() == 1.5


@pytest.mark.parametrize("mask", [[1.0, 1, 0], [1, 1, 0], [0, 0, -1e9]])
def test_a_mask_must_be_boolean(attention, mask):
    with pytest.raises(TypeError, match=r"True = attend.*`bias`"):
        attention(zeros(1), zeros(3), VALUES, mask=np.array([[mask]]))


def test_a_padding_mask_is_not_mistaken_for_a_square_one(attention):
    x = np.zeros((3, 3, 1, 1))
    with pytest.raises(ValueError, match=r"masks\.padding"):
        attention(x, x, x, mask=np.ones((3, 3), bool))


def test_causal_attention_between_lengths_needs_an_offset(attention):
    with pytest.raises(ValueError, match="query_offset"):
        attention(zeros(1), zeros(3), VALUES, is_causal=True)
    assert attention(zeros(1), zeros(3), VALUES, is_causal=True, query_offset=2).item() == pytest.approx(3)


def test_sizes_and_head_counts(attention):
    value = np.arange(30.0).reshape(3, 2, 5)
    output = jax.jit(attention)(np.zeros((1, 4, 2)), np.zeros((3, 2, 2)), value)
    assert_allclose(output[0], np.repeat(value.mean(axis=0), 2, axis=0), rtol=1e-6)
    assert attention(zeros(2), zeros(0), zeros(0)).tolist() == zeros(2).tolist()
    with pytest.raises(ValueError, match="3 heads"):
        attention(np.zeros((1, 3, 2)), np.zeros((3, 2, 2)), value)
    with pytest.raises(ValueError, match="attend_single_head"):
        attention(*np.zeros((3, 2, 2)))


def test_the_textbook_example():
    output, weights = attend_single_head(np.eye(2)[:1], np.eye(2), np.eye(2))
    assert_allclose([output[0], weights[0]], [[0.6698, 0.3302]] * 2, atol=1e-4)


def test_dropout_is_independent_per_example_and_head_and_off_without_an_rng():
    x = np.zeros((2, 16, 2, 1))
    dropping = functools.partial(normalizers.with_dropout, normalizers.softmax, rate=0.25)
    weights = attend(x, x, x, normalizer=dropping(rng=jax.random.key(0))).weights
    assert len({head.tobytes() for head in np.reshape(weights, (4, -1))}) == 4
    assert_allclose(np.unique(weights), [0, 1 / 16 / 0.75])
    assert np.mean(weights == 0) == pytest.approx(0.25, abs=0.05)
    assert_allclose(attend(x, x, x, normalizer=dropping(rng=None)).weights, 1 / 16)


def test_a_sweep_over_scales_is_a_vmap():
    inputs = np.random.default_rng(0).standard_normal((3, 5, 2, 4))
    scales = np.array([0.1, 1.0])
    swept = jax.vmap(lambda scale: attend(*inputs, scorer=functools.partial(scorers.scaled_dot, scale=scale)).output)
    assert_allclose(jax.jit(swept)(scales), [oracle.attention(*inputs, scale=scale) for scale in scales], atol=1e-5)


@pytest.mark.parametrize("side", [2**31 - 1, 2**40])
@pytest.mark.parametrize("offset", [None, -1, np.array(-1), np.array(2**31 - 2**20)], ids=repr)
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_a_window_without_end_cannot_overflow(implementation, offset, side):
    inputs = np.random.default_rng(0).standard_normal((3, 5, 1, 2))
    for window in ((side, 0), (0, side), (side, side)):
        limits = {"local_window_size": window, "query_offset": offset}
        expected = oracle.attention(*inputs, local_window_size=window, query_offset=int(offset or 0))
        assert_allclose(dot_product_attention(*inputs, **limits, implementation=implementation), expected, atol=1e-6)
        assert_allclose(attend(*inputs, mask=masks.window(5, **limits)).output, expected, atol=1e-6)


def test_a_traced_cap_that_is_not_positive_gives_nan():
    def both(cap):
        composed = attend(VALUES, VALUES, VALUES, scorer=scorers.soft_capped(scorers.dot, cap=cap)).output
        return composed, dot_product_attention(VALUES, VALUES, VALUES, soft_cap=cap)

    assert np.isnan(jax.vmap(both)(np.array([0.0, -1.0]))).all()


def test_causal_attention_runs_under_debug_infs(attention):
    with jax.debug_infs(True):
        output = attention(zeros(3), zeros(3), VALUES, is_causal=True)
        gradient = jax.grad(lambda value: attention(value * 0, value * 0, value, is_causal=True).sum())(VALUES)
    assert_allclose(output.ravel(), [1, 1.5, 3], rtol=1e-6)
    assert_allclose(gradient.ravel(), [11 / 6, 5 / 6, 2 / 6], rtol=1e-6)


@pytest.mark.parametrize("name", oracle.NORMALIZERS)
def test_no_normalizer_shows_its_hidden_keys_to_debug_infs(name):
    normalizer = functools.partial(getattr(normalizers, name), **oracle.OPTIONS.get(name, {}))
    logits = np.array([1.0, 0.5, 2])
    mask = np.array([T, T, F])
    with jax.debug_infs(True):
        weights, pull_back = jax.vjp(lambda z: normalizer(z, mask), logits)
        assert pull_back(np.ones(3, np.float32))[0][2] == jacobian.vjp(normalizer, logits, np.ones(3), mask)[2] == 0
    assert_allclose(weights, oracle.normalize(oracle.NORMALIZERS[name], logits, mask), atol=1e-6)
