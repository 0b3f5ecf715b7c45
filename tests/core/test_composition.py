"""Every scorer with every normalizer, over seeded shapes, types and masks, against the float64 oracle."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from attention_jax import attend, normalizers, scorers
from tests import oracle

SCORERS = ("dot", "scaled_dot", "general", "additive", "cosine", "pairwise", "soft_capped")
PAIRS = list(itertools.product(SCORERS, oracle.NORMALIZERS))


def scorer_and_rule(name, rng, heads, size):
    kernel, (left, right), vector = (rng.normal(size=s) for s in ((heads, size, size), (2, heads, size, 3), (heads, 3)))
    return {
        "dot": (scorers.dot, lambda n, q, k: q @ k),
        "scaled_dot": (scorers.scaled_dot, lambda n, q, k: q @ k / size**0.5),
        "general": (functools.partial(scorers.general, kernel=kernel), lambda n, q, k: q @ kernel[n] @ k),
        "additive": (
            functools.partial(scorers.additive, vector=vector, query_kernel=left, key_kernel=right),
            lambda n, q, k: vector[n] @ np.tanh(q @ left[n] + k @ right[n]),
        ),
        "cosine": (scorers.cosine, lambda n, q, k: q @ k / norm(q) / norm(k)),
        "pairwise": (scorers.pairwise(lambda q, k: -jnp.sum((q - k) ** 2)), lambda n, q, k: -(norm(q - k) ** 2)),
        "soft_capped": (scorers.soft_capped(scorers.dot, cap=2.0), lambda n, q, k: 2 * np.tanh(q @ k / 2)),
    }[name]


def draw(seed, scorer_name, normalizer_name):
    """Inputs, the library's function of them, and the oracle's."""
    rng = np.random.default_rng(seed)
    batch = [(), (2,), (2, 1)][seed % 3]
    queries, keys, size, key_heads, group = (int(rng.integers(*r)) for r in ((1, 5), (2, 7), (2, 5), (1, 3), (1, 3)))
    heads = key_heads * group
    shapes = ((queries, heads, size), (keys, key_heads, size), (keys, key_heads, 3))
    inputs = [rng.normal(size=batch + shape) for shape in shapes]
    mask = rng.random([rng.choice([1, n]) for n in (*batch, heads, queries)] + [keys]) < 0.7
    bias = rng.normal(size=(1, queries, keys))
    scorer, rule = scorer_and_rule(scorer_name, rng, heads, size)
    normalizer = functools.partial(getattr(normalizers, normalizer_name), **oracle.OPTIONS.get(normalizer_name, {}))

    def expected(query, key, value):
        weights = oracle.normalize(oracle.NORMALIZERS[normalizer_name], oracle.score(rule, query, key) + bias, mask)
        return oracle.mix(weights, value), weights

    return inputs, functools.partial(attend, scorer=scorer, normalizer=normalizer, mask=mask, bias=bias), expected


@pytest.mark.parametrize(("scorer", "normalizer"), PAIRS)
def test_values(scorer, normalizer):
    seed = PAIRS.index((scorer, normalizer))
    dtype, tolerance = [(jnp.float32, 1e-4), (jnp.float32, 1e-4), (jnp.bfloat16, 5e-2), (jnp.float16, 1e-2)][seed % 4]
    inputs, ours, expected = draw(seed, scorer, normalizer)
    inputs = [x.astype(dtype) for x in inputs]
    output, weights = jax.jit(ours)(*inputs)
    wanted_output, wanted_weights = expected(*(x.astype(float) for x in inputs))
    assert (output.dtype, weights.dtype) == (dtype, jnp.float32)
    assert_allclose(weights, wanted_weights, atol=1e-4, rtol=1e-4)
    assert_allclose(np.asarray(output, float), wanted_output, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("scorer", "normalizer"),
    [pair for pair in zip(itertools.cycle(SCORERS), oracle.NORMALIZERS) if pair[1] != "straight_through"],
)
def test_first_and_second_derivatives_in_both_modes_under_vmap(scorer, normalizer, float64):
    inputs, ours, expected = draw(PAIRS.index((scorer, normalizer)), scorer, normalizer)
    direction = [np.random.default_rng(1).normal(size=x.shape) for x in inputs]

    def along(attention, sine):
        return lambda t: sine(attention(*(x + t * d for x, d in zip(inputs, direction, strict=True)))[0]).sum()

    f = along(ours, jnp.sin)
    reference = along(expected, np.sin)

    def derivatives(t):
        return jax.jvp(f, (t,), (1.0,))[1], *jax.jvp(jax.grad(f), (t,), (1.0,))

    forward, backward, second = jax.jit(jax.vmap(derivatives))(np.zeros(2))
    assert_allclose([forward, backward], oracle.slope(reference), rtol=1e-5, atol=1e-7)
    assert_allclose(second, oracle.curvature(reference), rtol=1e-3, atol=1e-4)


def test_additive_scoring_in_chunks_is_the_same(monkeypatch):
    monkeypatch.setattr(scorers, "_ADDITIVE_CHUNK", 60)
    rng = np.random.default_rng(0)
    query = rng.normal(size=(7, 2, 4))
    key = rng.normal(size=(5, 2, 4))
    scorer, rule = scorer_and_rule("additive", rng, 2, 4)
    assert_allclose(jax.jit(scorer)(query, key), oracle.score(rule, query, key), atol=1e-5)


def test_additive_scoring_never_holds_all_its_activations():
    x = jax.ShapeDtypeStruct((2048, 1, 256), jnp.float32)
    vector = jax.ShapeDtypeStruct((1, 256), jnp.float32)

    def loss(query, key, value, vector):
        return attend(query, key, value, scorer=functools.partial(scorers.additive, vector=vector)).output.sum()

    plan = jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(x, x, x, vector).compile().memory_analysis()
    assert plan.temp_size_in_bytes < 2048 * 2048 * 256 * 4 / 10


def test_cosine_of_a_zero_or_huge_vector():
    query = np.array([[[0.0, 0]], [[3e30, 4e30]]], np.float32)
    assert_allclose(scorers.cosine(query, np.array([[[1.0, 0]]])).ravel(), [0, 0.6], rtol=1e-6)
    assert np.isfinite(jax.grad(lambda query: scorers.cosine(query, query).sum())(query)).all()


def test_many_rows_take_the_faster_product_and_keep_their_derivatives(float64):
    query, key, value, tangent = np.random.default_rng(0).standard_normal((4, 8, 20, 4, 3))

    def plain(query, key, value):
        weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", query, key) / 3**0.5)
        return jnp.einsum("bnts,bsnh->btnh", weights, value)

    def derivatives(fn):
        gradient = jax.grad(lambda *inputs: jnp.sum(fn(*inputs) ** 2), (0, 1, 2))
        return jax.jit(lambda *inputs: jax.jvp(gradient, inputs, (tangent,) * 3))(query, key, value)

    assert "optimization_barrier" in str(jax.make_jaxpr(jax.grad(lambda x: attend(query, x, value)[0].sum()))(key))
    np.testing.assert_allclose(derivatives(lambda *inputs: attend(*inputs).output), derivatives(plain), atol=1e-11)
