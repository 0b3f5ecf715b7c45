"""The theory against sampled rows, against one-dimensional integrals for two keys, and against its limits."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

from attention_jax import theory


def measures(weights):
    squares = np.sum(weights**2, axis=-1)
    cubes = np.sum(weights**3, axis=-1)
    return {
        theory.expected_entropy: np.sum(special.entr(weights), axis=-1),
        theory.expected_power_sum: squares,
        theory.expected_squared_jacobian_norm: squares - 2 * cubes + squares**2,
    }


def sampled_weights(num_keys, logit_std, rows):
    return special.softmax(logit_std * np.random.default_rng(0).normal(size=(rows, num_keys)), axis=-1)


def assert_within_sampling_error(expected, samples):
    assert expected == pytest.approx(np.mean(samples), abs=4 * stats.sem(samples))


@pytest.mark.parametrize("logit_std", [0.01, 1, 3, 22.6, 100])
@pytest.mark.parametrize(("num_keys", "rows"), [(3, 100_000), (64, 10_000), (2048, 1000)])
def test_sampled_rows_agree(num_keys, rows, logit_std):
    for function, samples in measures(sampled_weights(num_keys, logit_std, rows)).items():
        assert_within_sampling_error(function(num_keys, logit_std), samples)


def test_a_million_sampled_keys_agree():
    """Only the top logits of such a row count, and order statistics give those without drawing the others."""
    arrivals = np.cumsum(np.random.default_rng(0).exponential(size=(20_000, 30)), axis=-1)
    weights = special.softmax(-100 * special.ndtri(arrivals / 1e6), axis=-1)
    for function, samples in measures(weights).items():
        assert_within_sampling_error(function(10**6, 100), samples)
    assert_within_sampling_error(theory.saturated_share_bound(10**6, 100), weights[:, 0] > 99 * weights[:, 1])


@pytest.mark.parametrize("logit_std", [0.01, 0.3, 1, 7, 100, 10_000])
@pytest.mark.parametrize("function", measures(np.ones(1)), ids=lambda function: function.__name__)
def test_two_keys_agree_with_an_integral_over_their_gap(function, logit_std):
    gap_std = math.sqrt(2) * logit_std

    def integrand(gap):
        # Beyond the limits a row is one-hot, so the difference from such a row is integrated.
        difference = measures(special.expit([gap, -gap]))[function] - measures(np.ones(1))[function]
        return 2 * stats.norm.pdf(gap, scale=gap_std) * difference

    difference, _ = integrate.quad(integrand, 0, min(60, 12 * gap_std), epsabs=1e-13)
    assert function(2, logit_std) == pytest.approx(measures(np.ones(1))[function] + difference, rel=1e-8)


@pytest.mark.parametrize("num_keys", [1, 2, 1000, 10**6, 10**9])
def test_the_weights_sum_to_one_and_equal_logits_give_a_uniform_row(num_keys):
    assert theory.expected_power_sum(num_keys, [0, 0.01, 1, 5, 100, 1e4], power=1) == pytest.approx(1, rel=1e-9)
    assert theory.expected_entropy(num_keys, 0) == pytest.approx(math.log(num_keys), abs=1e-9)
    assert theory.expected_power_sum(num_keys, 0, power=4) * num_keys**3 == pytest.approx(1, rel=1e-8)
    assert theory.expected_squared_jacobian_norm(num_keys, 0) * num_keys == pytest.approx(1 - 1 / num_keys)


def test_many_keys_below_the_critical_spread_average_out():
    assert theory.critical_logit_std(10**6) == pytest.approx(5.2565, abs=1e-4)
    assert theory.expected_entropy(10**6, [0.01, 1]) == pytest.approx(math.log(1e6) - np.array([5e-5, 0.5]), abs=1e-5)
    assert theory.expected_power_sum(10**6, 1) == pytest.approx(math.e / 1e6, rel=1e-4)


def test_the_bound_on_saturation_is_exact_for_two_keys_and_tight_for_large_spreads():
    assert theory.saturated_share_bound(2, 3) == pytest.approx(2 * special.ndtr(-math.log(99) / (3 * math.sqrt(2))))
    assert theory.saturated_share_bound([1, 5], 0).tolist() == [1, 0]
    for logit_std, slack in ((8, 0.04), (64, 0.01)):
        share = np.mean(sampled_weights(64, logit_std, 40_000).max(axis=-1) > 0.99)
        assert share - 0.005 < theory.saturated_share_bound(64, logit_std) < share + slack


@pytest.mark.parametrize(("entropy", "num_keys", "head_dim"), [(2.0, 64, 2), (0.3, 16, 8), (4.0, 128, 32)])
def test_the_scale_for_an_entropy_gives_it_to_gaussian_queries_and_keys(entropy, num_keys, head_dim):
    rng = np.random.default_rng(0)
    rows = 4_000_000 // (num_keys * head_dim)
    products = np.einsum("rh,rsh->rs", rng.normal(size=(rows, head_dim)), rng.normal(size=(rows, num_keys, head_dim)))
    scale = theory.scale_for_entropy(entropy, num_keys=num_keys, head_dim=head_dim)
    assert_within_sampling_error(entropy, special.entr(special.softmax(scale * products, axis=-1)).sum(axis=-1))


def test_the_highest_entropy_needs_a_scale_of_zero():
    assert theory.scale_for_entropy(math.log(10), num_keys=10, head_dim=64) == 0


def test_arrays_broadcast_and_numbers_give_a_float():
    assert theory.expected_entropy(np.array([[2], [8]]), [0, 0, 0]) == pytest.approx(np.log([[2] * 3, [8] * 3]))
    assert type(theory.expected_entropy(2, 1)) is float


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.expected_entropy(0, 1), "num_keys is 0 but must be from 1 to 1e"),
        (lambda: theory.expected_entropy(1.5, 64), "num_keys is 1.5 but must be a whole number"),
        (lambda: theory.expected_entropy(8, [1, math.nan]), "logit_std is nan"),
        (lambda: theory.expected_power_sum(8, 1, power=5), "power is 5"),
        (lambda: theory.expected_query_gradient_ratio(1, 8), "at least 2"),
        (lambda: theory.scale_for_entropy(3, num_keys=8, head_dim=8), "from 0.001 to ln 8 = 2.079"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
