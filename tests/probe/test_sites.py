"""Which sites a model has, their order, and stock Flax layers under a probe."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from numpy.testing import assert_allclose

from attention_jax import models, probes
from attention_jax._kernels import dispatch
from attention_jax._probe.sites import find_sites, intercept
from attention_jax.nn import Attention, AttentionSpec, Sequences, flax_attention_fn

X = np.random.default_rng(0).normal(size=(2, 10, 8)).astype(np.float32)
GAINS = (1.0, 1.0, 100.0)


@pytest.fixture(autouse=True)
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


class Block(nnx.Module):
    def __init__(self, kind, seed, gain):
        rngs = nnx.Rngs(seed)
        if kind == "stock":
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        else:
            self.attention = Attention(AttentionSpec(), width=8, num_heads=2, rngs=rngs)
        self.attention.query.kernel[...] *= gain

    def __call__(self, x):
        return x + self.attention(x)


class Listed(nnx.Module):
    def __init__(self, kind):
        self.head = nnx.Linear(8, 1, rngs=nnx.Rngs(0))
        self.layers = nnx.List(Block(kind, seed, gain) for seed, gain in enumerate(GAINS))

    def __call__(self, order):
        return jnp.sin(self.head(functools.reduce(lambda x, layer: layer(x), list(self.layers)[::order], X))).sum()


class Stacked(nnx.Module):
    def __init__(self, listed, axis):
        self.head, self.axis = listed.head, axis
        self.layers = jax.tree.map(lambda *x: jnp.stack(x, axis), *listed.layers)

    def __call__(self, order):
        run = nnx.scan(
            nnx.remat(lambda x, layer: layer(x)) if self.axis else lambda x, layer: layer(x),
            in_axes=(nnx.Carry, self.axis),
            out_axes=nnx.Carry,
            reverse=order < 0,
        )
        return jnp.sin(self.head(run(jnp.asarray(X), self.layers))).sum()


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("probe", "kind", "axis", "order"),
    [
        (probes.observe, "ours", 0, 1),
        (probes.observe, "stock", 1, -1),
        (probes.value_and_grad, "stock", 0, 1),
        (probes.value_and_grad, "ours", 1, -1),
        (probes.attention_maps, "stock", 0, -1),
    ],
)
def test_a_stack_of_layers_has_the_sites_of_a_list(probe, kind, axis, order):
    listed = Listed(kind)
    run = jax.jit(probe(lambda model: model(order)))
    (value, *_, sites), (expected_value, *_, expected) = run(Stacked(listed, axis)), run(listed)
    assert list(sites) == ["layers.0.attention", "layers.1.attention", "layers.2.attention"]
    assert_allclose(value, expected_value, rtol=1e-4)
    jax.tree.map(functools.partial(assert_allclose, rtol=0.01, atol=1e-4), sites, expected)
    if probe is probes.value_and_grad:
        assert [site["starved"].mean() > 0.5 for site in sites.values()] == [False, False, True]


def test_sites_are_in_layer_order():
    model = models.build(models.ModelConfig(width=4, num_heads=1, encoder_layers=11, decoder_layers=1), vocab_size=3)
    tokens = Sequences.pad([[1, 2]])
    expected = [f"encoder.blocks.{i}.self_attention" for i in range(11)]
    expected += ["decoder.blocks.0.self_attention", "decoder.blocks.0.cross_attention"]
    orders = []
    for probe in (probes.observe, probes.value_and_grad, probes.attention_maps):
        probed = probe(lambda model: model(tokens, tokens).sum())
        jax.eval_shape(lambda model, probed=probed: orders.append(list(probed(model)[-1])), model)
    assert orders == [expected] * 3
    norms = jax.device_get(jax.jit(probes.projection_norms)(model))
    assert probes.in_layer_order(norms) == expected
    # Programs store these results and pair them with their own dictionaries, which needs plain keys.
    restored = serialization.msgpack_restore(serialization.msgpack_serialize(norms))
    jax.tree.map(assert_allclose, norms, restored)


@pytest.mark.parametrize("change", [lambda x: x + 1e-3, lambda x: jnp.round(128 * x) / 128], ids=["noise", "rounding"])
def test_a_stack_keeps_its_sites_when_fn_changes_every_parameter(change):
    listed = Listed("ours")
    run = jax.jit(probes.observe(lambda model: jax.tree.map(change, model)(1)))
    sites, expected = run(Stacked(listed, 0))[1], run(listed)[1]
    jax.tree.map(functools.partial(assert_allclose, rtol=0.01, atol=1e-4), sites, expected)


def test_a_projection_without_a_kernel_of_its_own():
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    layer.query = nnx.Sequential(layer.query)
    site = jax.jit(probes.value_and_grad(lambda layer: jnp.sin(layer(X)).sum()))(layer)[2]["attention"]
    assert site["gradient_rows"].tolist() == [20, 20]
    assert ("query_gradient" in site, "key_gradient" in site) == (False, True)


def test_a_loss_with_a_gradient_inside_it_has_forward_statistics():
    def penalized(layer):
        value, gradient = jax.value_and_grad(lambda x: jnp.sin(layer(x)).sum())(X)
        return value + jnp.sum(gradient**2)

    layer = Block("ours", 0, 1.0)
    site = jax.jit(probes.value_and_grad(penalized))(layer)[2]["attention"]
    plain = jax.jit(probes.observe(lambda layer: layer(X)))(layer)[1]["attention"]
    assert_allclose([site["rows"], site["entropy"]], [plain["rows"], plain["entropy"]], rtol=1e-5)


@pytest.mark.parametrize("kind", ["ours", "stock"])
def test_a_handler_gets_each_call_with_its_site_and_may_replace_it(kind):
    model = Listed(kind)
    seen = []

    def silence(call):
        seen.append(call.caller.site)
        return dispatch.run(call.replace(value=0 * call.value))

    def run(model):
        return model(1)

    silenced = jax.jit(intercept(run, silence))(model)
    assert seen == list(find_sites(model))
    for layer in find_sites(model).values():
        layer.value.kernel[...] *= 0
    assert_allclose(silenced, run(model), atol=1e-6)


@pytest.mark.parametrize("probe", [probes.find, probes.observe, probes.value_and_grad, probes.attention_maps])
def test_a_probe_traces_once_and_lets_exceptions_through(probe):
    calls = []

    def loss(layer, error):
        calls.append(error)
        total = layer(X).sum()
        if error:
            raise error
        return total

    layer = Block("ours", 0, 1.0)
    jax.eval_shape(lambda layer: probe(loss)(layer, None) and None, layer)
    error = KeyError("the user's own")
    with pytest.raises(KeyError) as raised:
        probe(loss)(layer, error)
    assert raised.value is error
    assert calls == [None, error]


PADDING = (np.arange(10) >= np.array([[0], [3]]))[:, None, None]
STOCK_CALLS = {
    "precision pair": ({"precision": (jax.lax.Precision.HIGHEST, jax.lax.Precision.HIGH)}, {}),
    "precision preset": ({"precision": jax.lax.DotAlgorithmPreset.F32_F32_F32}, {}),
    "precision by name": ({"precision": "F32_F32_F32"}, {}),
    "fewer queries": ({}, {"inputs_q": X[:, :4], "inputs_k": X, "is_causal": True}),
    "fewer keys": ({}, {"inputs_k": X[:, :4], "is_causal": True}),
    "left padding": ({}, {"mask": PADDING, "is_causal": True}),
    "sown": ({}, {"mask": PADDING & PADDING.mT, "sow_weights": True}),
}


@pytest.mark.mostly_long
@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize("call", STOCK_CALLS)
@pytest.mark.usefixtures("small_blocks")
def test_a_probed_stock_layer_behaves_as_flax_does(call):
    options, arguments = STOCK_CALLS[call]

    def loss(layer):
        output = layer(**{"inputs_q": X} | arguments)
        return jnp.sin(output).sum(), jax.tree.leaves(nnx.pop(layer, nnx.Intermediate))

    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(layer)
    assert len(expected[0][1]) == (call == "sown")
    close = functools.partial(assert_allclose, atol=1e-4)
    jax.tree.map(close, jax.jit(probes.value_and_grad(loss, has_aux=True))(layer)[:2], expected)
    jax.tree.map(close, jax.jit(probes.observe(loss))(layer)[0], expected[0])


def test_a_linen_layer_sows_the_weights_of_our_function():
    def sown(**options):
        layer = linen.MultiHeadDotProductAttention(2, precision=(jax.lax.Precision.HIGHEST,) * 2, **options)
        variables = {"params": layer.init(jax.random.key(0), X)["params"]}
        return layer.apply(variables, X, sow_weights=True, mutable="intermediates")

    ours, stock = (jax.jit(functools.partial(sown, **x))() for x in ({"attention_fn": flax_attention_fn()}, {}))
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), ours, stock)
