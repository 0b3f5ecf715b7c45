import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from attention_jax import masks, mods, normalizers, probes, scorers
from attention_jax._models.nn.layers import dropout
from attention_jax.nn import Attention, AttentionSpec, Cache, flax_attention_fn
from tests import oracle

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)


def build(**spec):
    return Attention(AttentionSpec(**spec), width=8, num_heads=2, head_dim=6, rngs=nnx.Rngs(0))


def by_hand(layer, logits=lambda q, k: q @ k / 6**0.5, rule=oracle.softmax, kernel=lambda w: w, gate=1):
    w_q, w_k, w_v, w_o = (kernel(np.asarray(x.kernel[...])) for x in (layer.query, layer.key, layer.value, layer.out))
    query, key, value = ((X @ w).reshape(2, 5, 2, 6) for w in (w_q, w_k, w_v))
    weights = oracle.normalize(rule, oracle.score(lambda _, q, k: logits(q, k), query, key))
    return (oracle.mix(weights, value).reshape(2, 5, 12) * gate) @ w_o


def rms(x):
    return x / np.sqrt(np.mean(x**2))


@pytest.mark.parametrize(
    ("spec", "formula"),
    [
        ({}, {}),
        ({"scorer": "dot", "temperature": 2.0, "learn_temperature": True}, {"logits": lambda q, k: q @ k / 2}),
        ({"scorer": "mup_dot"}, {"logits": lambda q, k: q @ k / 6}),
        ({"scorer": "cosine", "temperature": 0.1}, {"logits": lambda q, k: 10 * rms(q) @ rms(k) / 6}),
        ({"qk_norm": True}, {"logits": lambda q, k: rms(q) @ rms(k) / 6**0.5}),
        ({"scorer": "dot", "soft_cap": 1.5}, {"logits": lambda q, k: 1.5 * np.tanh(q @ k / 1.5)}),
        ({"sigma_reparam": True}, {"kernel": lambda w: w / np.linalg.norm(w, 2)}),
        ({"normalizer": "softmax_with_sink", "sink_logit": 0.5}, {"rule": oracle.NORMALIZERS["softmax_with_sink"]}),
        ({"normalizer": "entmax", "alpha": 1.3, "learn_normalizer": True}, {"rule": oracle.NORMALIZERS["entmax"]}),
        ({"normalizer": "scalable_softmax", "strength": 0.7}, {"rule": oracle.NORMALIZERS["scalable_softmax"]}),
        ({"normalizer": "none"}, {"rule": lambda z: z}),
        ({"scorer": scorers.pairwise(lambda q, k: q[0] * k[1])}, {"logits": lambda q, k: q[0] * k[1]}),
    ],
)
def test_a_spec_computes_its_formula_and_every_parameter_learns(spec, formula):
    layer = build(**spec)
    gradients, output = jax.jit(jax.grad(lambda layer: (jnp.sin(layer(X)).sum(), layer(X)), has_aux=True))(layer)
    assert_allclose(output, by_hand(layer, **formula), atol=1e-4)
    assert all(0 < np.abs(gradient).max() < np.inf for gradient in jax.tree.leaves(gradients))


def test_the_output_gate():
    layer = build(output_gate=True)
    gate = 1 / (1 + np.exp(-X @ np.asarray(layer.gate.kernel[...])))
    assert_allclose(layer(X), by_hand(layer, gate=gate), atol=1e-5)


def test_the_scale_in_the_initializer_starts_as_scaled_attention():
    assert_allclose(build(scorer="dot", scale_in_init=True)(X), build()(X), atol=1e-5)


def test_luongs_monotonic_window():
    spec = AttentionSpec(local="monotonic", local_half_width=1)
    layer = Attention(spec, width=8, num_heads=1, memory_dim=8, rngs=nnx.Rngs(0))
    _, maps = jax.jit(probes.attention_maps(lambda layer: layer(X, layer.project_memory(X))))(layer)
    assert ((maps["attention"] > 0) == masks.window(5, local_window_size=1)[None]).all()


def test_a_named_back_end_that_cannot_serve_says_why():
    with pytest.raises(ValueError, match="'blockwise' needs a dot-product scorer"):
        build(scorer="additive", implementation="blockwise")(X)


def test_running_past_a_cache_is_never_silent():
    layer, cache = build(), Cache.empty(2, 4, 2, 6, jnp.float32)

    def attend(slots):
        return layer(X[:, :1], cache.write(layer.project_memory(X[:, :1]), slots).read())

    with pytest.raises(ValueError, match="capacity is 4"):
        attend(np.array([[3], [4]]))
    assert np.isnan(jax.jit(attend)(np.array([[3], [4]]))).all(axis=(1, 2)).tolist() == [False, True]


def test_dropout_keeps_the_right_share_independently():
    first, second = (np.asarray(dropout(jnp.ones((256, 256)), 0.3, jax.random.key(seed))) for seed in (0, 1))
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in (second, np.roll(first, 1, axis=0), np.roll(first, 1, axis=1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02


def stock_layer(kind, **options):
    options |= {"num_heads": 2, "dropout_rate": 0.2, "deterministic": False}
    mask = linen.make_causal_mask(X[..., 0])
    if kind == "nnx":
        layer = nnx.MultiHeadAttention(in_features=8, decode=False, rngs=nnx.Rngs(0), **options)
        return nnx.jit(lambda layer: layer(X, mask=mask))(layer)
    init = functools.partial(linen.MultiHeadDotProductAttention(**options).init_with_output, mask=mask)
    return jax.jit(init)(jax.random.key(0), X)[0]


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_stock_flax_layers_take_our_functions(kind):
    """The mask and Flax's own dropout arrive, and another normalizer changes all rows but the first."""
    with jax.numpy_rank_promotion("allow"):
        stock, ours = stock_layer(kind), stock_layer(kind, attention_fn=flax_attention_fn())
        sparse = stock_layer(kind, attention_fn=flax_attention_fn(scorer=scorers.dot, normalizer=normalizers.sparsemax))
    assert_allclose(ours, stock, atol=1e-5)
    assert_allclose(sparse[:, 0], stock[:, 0], atol=1e-5)
    assert np.abs(sparse - stock)[:, 1:].max() > 0.1


@pytest.mark.parametrize("scorer", ["scaled_dot", "cosine"])
def test_mods_give_a_cached_step_what_they_give_the_whole_pass(scorer):
    layer = build(scorer=scorer)
    options = {"score_mod": mods.alibi(2), "mask_mod": lambda b, h, q, k: (k <= q) & (k != 1)}
    memory = layer.project_memory(X)
    found = layer(X[:, 3:4], memory, positions=3, **options)
    assert_allclose(found, layer(X, **options)[:, 3:4], atol=1e-5)
    with pytest.raises(ValueError, match="needs the queries' positions"):
        layer(X[:, 3:4], memory, **options)


def test_a_window_over_a_cache_needs_the_positions():
    layer = build(window=1)
    with pytest.raises(ValueError, match="needs the queries' positions"):
        layer(X[:, 3:4], layer.project_memory(X))


def test_slots_that_are_not_written_need_no_mask():
    layer = build()
    cache = Cache.empty(2, 9, 2, 6, X.dtype).write(layer.project_memory(X), slots=np.arange(5)[None])
    assert_allclose(layer(X, cache.read()), by_hand(layer), atol=1e-5)
