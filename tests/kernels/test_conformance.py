"""One suite for every back end: values, gradients and statistics against the float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import attention_with_stats, dot_product_attention
from attention_jax._kernels import support
from tests import oracle

RNG = np.random.default_rng(0)
QUERIES = 37
KEYS = 45
CASES = {
    "full": {},
    "causal": {"is_causal": True, "query_offset": 8},
    "queries before all keys": {"is_causal": True, "query_offset": -20},
    "window, traced offset": {"local_window_size": (9, 3), "query_offset": np.array(4)},
    "lengths": {"query_seq_lengths": np.array([37, 10]), "key_value_seq_lengths": np.array([0, 33])},
    "mask and shared bias": {"mask": RNG.random((2, 4, QUERIES, KEYS)) < 0.1, "bias": RNG.normal(size=(1, 4, 1, KEYS))},
    "everything": {
        "is_causal": True,
        "query_offset": 2,
        "local_window_size": (20, 5),
        "key_value_seq_lengths": np.array([45, 7]),
        "bias": np.where(RNG.random((2, 1, QUERIES, KEYS)) < 0.2, -np.inf, RNG.normal(size=(2, 1, QUERIES, KEYS))),
        "scale": np.array(0.9),
        "soft_cap": np.array(3.0),
        "sink_logits": RNG.normal(size=4),
    },
}
INPUTS = {
    "query": RNG.normal(size=(2, QUERIES, 4, 8)),
    "key": RNG.normal(size=(2, KEYS, 2, 8)),
    "value": RNG.normal(size=(2, KEYS, 2, 5)),
}


# Blocks of 16 divide neither length.
pytestmark = pytest.mark.usefixtures("small_blocks")


def split(case):
    """The differentiable arguments, a direction for each, and the other arguments."""
    given = INPUTS | CASES[case]
    numbers = {name: x for name, x in given.items() if np.asarray(x).dtype == float}
    directions = {name: np.random.default_rng(1).normal(size=x.shape) for name, x in numbers.items()}
    return numbers, directions, {name: x for name, x in given.items() if name not in numbers}


def oracle_along(numbers, directions, options):
    def loss(t):
        moved = {name: x + t * directions.get(name, 0) for name, x in numbers.items()}
        return np.sin(oracle.attention(**moved, **options)).sum()

    return loss


@pytest.mark.mostly_long
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_values_gradients_and_statistics(implementation, case, products):
    numbers, directions, options = split(case)
    close = functools.partial(assert_allclose, atol=max(1e-5, 16 * products))

    def loss(numbers):
        output, rows = attention_with_stats(**numbers, **options, implementation=implementation)
        return jnp.sin(output).sum(), (output, rows)

    gradients, (output, rows) = jax.jit(jax.grad(loss, has_aux=True))(numbers)
    close(output, oracle.attention(**numbers, **options))
    for name, direction in directions.items():
        expected = oracle.slope(oracle_along(numbers, {name: direction}, options))
        # Rounding errors add up as a random walk does.
        tolerance = max(1e-3, 16 * products * max(1, float(np.linalg.norm(gradients[name] * direction))))
        assert np.sum(gradients[name] * direction) == pytest.approx(expected, rel=1e-3, abs=tolerance), name

    scoring = {name: x for name, x in (numbers | options).items() if name != "value"}
    weights = oracle.softmax_weights(**scoring)
    sinks = scoring.pop("sink_logits", np.full(4, -np.inf))
    logits = oracle.masked_logits(**scoring)
    logsumexp = np.logaddexp(np.logaddexp.reduce(logits, axis=-1), sinks[:, None])
    close(rows.entropy, oracle.entropy(weights))
    close(rows.max_weight, weights.max(-1))
    close(rows.max_logit, logits.max(-1))
    close(rows.logsumexp, np.where(weights.any(-1), logsumexp, -np.inf))
    close(rows.jacobian_norm, oracle.jacobian_norm(weights))


@pytest.mark.parametrize("case", ["full", "queries before all keys", "lengths"])
def test_the_dense_back_ends_shortcut_without_statistics(case, products):
    numbers, directions, options = split(case)

    def loss(t):
        moved = {name: x + t * directions[name] for name, x in numbers.items()}
        return jnp.sin(dot_product_attention(**moved, **options, implementation="dense")).sum()

    expected = oracle_along(numbers, directions, options)
    result = jax.jit(jax.value_and_grad(loss))(0.0)
    assert result == pytest.approx((expected(0), oracle.slope(expected)), abs=max(1e-3, 64 * products))


@pytest.mark.mostly_long
@pytest.mark.parametrize("implementation", [None, "dense", "blockwise_jvp"])
def test_hessian_vector_products_and_jvp(implementation, float64):
    numbers, directions, options = split("everything")

    def loss(t):
        moved = {name: x + t * directions[name] for name, x in numbers.items()}
        return jnp.sin(dot_product_attention(**moved, **options, implementation=implementation)).sum()

    first = jax.grad(loss) if implementation is None else lambda t: jax.jvp(loss, (t,), (1.0,))[1]
    slope, curvature = jax.jit(lambda t: jax.jvp(first, (t,), (1.0,)))(0.0)
    assert slope == pytest.approx(oracle.slope(oracle_along(numbers, directions, options)), rel=1e-6)
    assert curvature == pytest.approx(oracle.curvature(oracle_along(numbers, directions, options)), rel=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("implementation", support.BACK_ENDS)
def test_half_precision(implementation, dtype):
    if not support.BACK_ENDS[implementation].has_device():
        pytest.skip(f"needs {support.BACK_ENDS[implementation].device}")
    inputs = RNG.normal(size=(3, 2, 64, 2, 16)).astype(dtype)
    direction = RNG.normal(size=(3, 2, 64, 2, 16))
    options = {"is_causal": True, "local_window_size": (20, 0)}

    def loss(inputs):
        output = dot_product_attention(*inputs, **options, implementation=implementation)
        return jnp.sin(output.astype(jnp.float32)).sum(), output

    gradient, output = jax.jit(jax.grad(loss, has_aux=True))(inputs)
    exact = inputs.astype(float)
    assert output.dtype == gradient.dtype == dtype
    assert_allclose(np.asarray(output, float), oracle.attention(*exact, **options), atol=3e-2)
    expected = oracle.slope(lambda t: np.sin(oracle.attention(*(exact + t * direction), **options)).sum())
    assert np.sum(np.asarray(gradient, float) * direction) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_statistics_stay_accurate_in_saturation(implementation, products):
    """Logits (g, 0, -1), in three different blocks."""
    gaps = np.array([10, 20, 60])
    bias = np.full((1, 3, 400), -np.inf)
    bias[0, :, 3] = 0
    bias[0, :, 200] = gaps
    bias[0, :, 399] = -1
    attention = functools.partial(attention_with_stats, implementation=implementation)
    _, rows = jax.jit(attention)(np.zeros((3, 1, 1)), *np.zeros((2, 400, 1, 1)), bias)
    assert_allclose(rows.jacobian_norm[0], [1.043e-4, 4.735e-9, 2.012e-26], rtol=5e-4)
    assert_allclose(rows.entropy[0], (gaps + 1) * np.exp(-gaps) + (gaps + 2) * np.exp(-gaps - 1), rtol=1e-3)


def test_poison_behind_lengths_reaches_nothing_across_blocks():
    options = CASES["lengths"]
    poisoned = {name: x.copy() for name, x in INPUTS.items()}
    poisoned["query"][1, 10:] = poisoned["key"][1, 33:] = poisoned["value"][0] = np.nan
    run = jax.jit(jax.value_and_grad(lambda inputs: dot_product_attention(**inputs, **options).sum()))
    jax.tree.map(functools.partial(assert_allclose, equal_nan=False), run(poisoned), run(INPUTS))


def test_a_sweep_over_scales_is_a_vmap():
    scales = np.array([0.1, 1.0])
    swept = jax.jit(jax.vmap(lambda scale: dot_product_attention(**INPUTS, scale=scale)))(scales)
    assert_allclose(swept, [oracle.attention(**INPUTS, scale=scale) for scale in scales], atol=1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_a_row_that_is_not_finite_has_nan_statistics_and_no_other_does(implementation, poison):
    """In the first, a middle and the last block; and one logit that the causal limit hides."""
    bias = np.zeros((1, QUERIES, KEYS))
    bias[0, 5, 0] = bias[0, 20, 17] = bias[0, 36, 44] = bias[0, 2, 40] = poison
    run = jax.jit(functools.partial(attention_with_stats, **INPUTS, **CASES["causal"], implementation=implementation))
    _, rows = run(bias=bias)
    _, clean = run(bias=np.zeros_like(bias))
    is_poisoned = np.isin(np.arange(QUERIES), [5, 20, 36])
    for name, statistic in rows._asdict().items():
        assert_allclose(statistic, np.where(is_poisoned, np.nan, getattr(clean, name)), rtol=1e-6, err_msg=name)
