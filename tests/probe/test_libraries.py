"""Models in other libraries, against statistics worked out from their own weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from attention_jax import probes
from attention_jax.nn import Attention, AttentionSpec
from tests.probe import by_hand
from tests.probe.by_hand import CAUSAL, HEADS, REAL, SIZE, WIDTH, X, loss_of

pytestmark = [pytest.mark.usefixtures("as_users_have_it"), pytest.mark.filterwarnings("error::UserWarning")]
KEY = jax.random.key(0)
PROJECTIONS = ("query", "key", "value", "out")
close = functools.partial(assert_allclose, rtol=1e-3, atol=1e-3)


def as_layer(query, key, value, out):
    """From matrices [inputs, outputs], or kernels with a head axis."""
    layer = {name: np.reshape(x, (WIDTH, -1, SIZE)) for name, x in zip("qkv", (query, key, value), strict=True)}
    return layer | {"o": np.reshape(out, (HEADS, SIZE, WIDTH))}


class LinenBlock(linen.Module):
    options: tuple = ()

    @linen.compact
    def __call__(self, x, _=None):
        layer = linen.MultiHeadDotProductAttention(HEADS, use_bias=False, name="attention", **dict(self.options))
        return x + layer(x, mask=CAUSAL[None, None]), None


class Linen(linen.Module):
    is_scanned: bool

    @linen.compact
    def __call__(self, x):
        if not self.is_scanned:
            return LinenBlock()(LinenBlock()(x)[0])[0]
        scan = linen.scan(linen.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return scan(name="blocks")(x)[0]


def linen_model(is_scanned=False):
    model = Linen(is_scanned)
    variables = jax.jit(model.init)(KEY, X)
    if is_scanned:
        blocks = [jax.tree.map(lambda x, i=i: x[i], variables["params"]["blocks"]) for i in range(2)]
        names = ["blocks.0.attention", "blocks.1.attention"]
    else:
        # The outer block is made first, and runs last.
        blocks = [variables["params"][f"LinenBlock_{i}"] for i in (1, 0)]
        names = ["LinenBlock_1.attention", "LinenBlock_0.attention"]
    layers = [as_layer(*(block["attention"][name]["kernel"] for name in PROJECTIONS)) for block in blocks]
    return lambda variables, x: loss_of(model.apply(variables, x)), variables, layers, names


class HandWritten(nnx.Module):
    """In nanoGPT's style, with one projection for queries, keys and values."""

    def __init__(self, rngs, dropout=0.0):
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        q, k, v = (y.reshape(*x.shape[:2], HEADS, SIZE).swapaxes(1, 2) for y in jnp.split(self.qkv(x), 3, axis=-1))
        weights = self.dropout(jax.nn.softmax(jnp.where(CAUSAL, q @ k.mT / SIZE**0.5, -jnp.inf)))
        return self.out((weights @ v).swapaxes(1, 2).reshape(x.shape))


class Nnx(nnx.Module):
    def __init__(self, kinds, dropout=0.0):
        rngs = nnx.Rngs(0)
        make = {
            "hand": lambda: HandWritten(rngs, dropout),
            "stock": lambda: nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs),
            "ours": lambda: Attention(AttentionSpec(), width=WIDTH, num_heads=HEADS, rngs=rngs),
        }
        self.layers = nnx.List(make[kind]() for kind in kinds)

    def __call__(self, x):
        for layer in self.layers:
            x = x + (layer(x) if isinstance(layer, HandWritten) else layer(x, is_causal=True))
        return loss_of(x)


def nnx_model(*kinds, as_state=False):
    model = Nnx(kinds)
    layers = [
        as_layer(*np.split(x.qkv.kernel[...], 3, axis=1), x.out.kernel[...])
        if isinstance(x, HandWritten)
        else as_layer(*(getattr(x, name).kernel[...] for name in PROJECTIONS))
        for x in model.layers
    ]
    names = [f"layers.{index}" for index in range(len(kinds))]
    if not as_state:
        return lambda model, x: model(x), model, layers, names
    structure, params, rest = nnx.split(model, nnx.Param, ...)
    return lambda params, x: nnx.merge(structure, params, rest, copy=True)(x), params, layers, names


def equinox_layers():
    eqx = pytest.importorskip("equinox")
    return eqx, [eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key) for key in jax.random.split(KEY)]


def equinox_loss(model, x):
    def one_example(x):
        for layer in model["layers"]:
            x = x + layer(x, x, x, mask=CAUSAL)
        return x

    return loss_of(jax.vmap(one_example)(x))


def equinox_model():
    eqx, modules = equinox_layers()
    layers = [as_layer(*(x.weight.T for x in (m.query_proj, m.key_proj, m.value_proj, m.output_proj))) for m in modules]
    arrays, settings = eqx.partition({"layers": modules}, eqx.is_array)
    return lambda arrays, x: equinox_loss(eqx.combine(arrays, settings), x), arrays, layers, ["layers.0", "layers.1"]


def haiku_model():
    hk = pytest.importorskip("haiku")

    @hk.without_apply_rng
    @hk.transform
    def model(x):
        for index in range(2):
            options = {"w_init": hk.initializers.VarianceScaling(2), "with_bias": False, "name": f"attention_{index}"}
            x = x + hk.MultiHeadAttention(HEADS, SIZE, **options)(x, x, x, mask=CAUSAL[None, None])
        return loss_of(x)

    params = jax.jit(model.init)(KEY, X)
    names = ["attention_0", "attention_1"]
    layers = [as_layer(*(params[f"{x}/{part}"]["w"] for part in ("query", "key", "value", "linear"))) for x in names]
    return model.apply, params, layers, names


MODELS = {
    "linen": linen_model,
    "linen, scanned and rematerialized": functools.partial(linen_model, is_scanned=True),
    "hand-written nnx": functools.partial(nnx_model, "hand", "hand"),
    "three kinds of layer": functools.partial(nnx_model, "ours", "hand", "stock"),
    "nnx state": functools.partial(nnx_model, "ours", "hand", "stock", as_state=True),
    "equinox": equinox_model,
    "haiku": haiku_model,
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", MODELS)
def test_every_probe_gives_what_the_weights_imply(name):
    fn, params, layers, names = MODELS[name]()

    def run(params, x):
        with_padding = probes.value_and_grad(fn, is_real=REAL)(params, x)
        return with_padding, probes.observe(fn)(params, x), probes.attention_maps(fn)(params, x)

    (value, gradients, sites), (output, forward), (_, maps) = jax.jit(run)(params, X)
    plain = nnx.jit(nnx.value_and_grad(fn)) if isinstance(params, nnx.Module) else jax.jit(jax.value_and_grad(fn))
    plain_value, plain_gradients = plain(params, X)
    close([value, output], plain_value)
    jax.tree.map(
        close, nnx.state(gradients, nnx.Param) if isinstance(params, nnx.Module) else gradients, plain_gradients
    )

    assert list(probes.find(fn)(params, X).sites) == list(sites) == sorted(names)
    for found, real in ((sites, REAL), (forward, True), (maps, True)):
        by_hand.assert_matches({name: found[name] for name in names}, by_hand.expected(layers, real=real))


def test_an_equinox_model_goes_in_whole_and_its_gradients_are_equinoxs():
    eqx, modules = equinox_layers()
    model = {"layers": modules}
    _, gradients, sites = eqx.filter_jit(probes.value_and_grad(equinox_loss))(model, X)
    jax.tree.map(close, gradients, eqx.filter_jit(eqx.filter_grad(equinox_loss))(model, X))
    assert list(sites) == ["layers.0", "layers.1"]


def test_linen_with_dropout_in_bfloat16():
    block = LinenBlock((("dtype", jnp.bfloat16), ("dropout_rate", 0.3), ("deterministic", False)))
    variables = jax.jit(block.init)(KEY, X)

    def loss(variables):
        return loss_of(block.apply(variables, X, rngs={"dropout": KEY})[0])

    *results, sites = jax.jit(probes.value_and_grad(loss))(variables)
    jax.tree.map(
        functools.partial(assert_allclose, rtol=0.02, atol=0.1),
        tuple(results),
        jax.jit(jax.value_and_grad(loss))(variables),
    )
    layer = as_layer(*(variables["params"]["attention"][name]["kernel"] for name in PROJECTIONS))
    for name in ("rows", "entropy", "logit_std", "max_weight"):
        assert_allclose(sites["attention"][name], by_hand.expected([layer])[0][name], rtol=0.02)


def test_decoding_with_a_linen_cache_gives_the_rows_of_the_whole_pass():
    layer = linen.MultiHeadDotProductAttention(HEADS, use_bias=False, decode=True)
    variables = jax.jit(layer.init)(KEY, X)

    def decode(params, cache):
        def step(cache, token):
            output, changed = layer.apply({"params": params, "cache": cache}, token[:, None], mutable="cache")
            return changed["cache"], output

        return loss_of(jax.lax.scan(step, cache, X.swapaxes(0, 1))[1][:, :, 0].swapaxes(0, 1) + X)

    weights = [as_layer(*(variables["params"][name]["kernel"] for name in PROJECTIONS))]
    for probe, real in ((probes.attention_maps, True), (functools.partial(probes.value_and_grad, is_real=REAL), REAL)):
        sites = jax.jit(probe(decode))(variables["params"], variables["cache"])[-1]
        by_hand.assert_matches(sites, by_hand.expected(weights, real=real))


@pytest.mark.parametrize("kinds", [["hand"], ["hand", "stock"]])
def test_an_nnx_training_step_draws_new_dropout_each_time(kinds):
    def losses(differentiate):
        model = Nnx(kinds, dropout=0.5)
        step = nnx.jit(lambda model: differentiate(lambda model: model(X))(model)[0])
        return [step(model) for _ in range(3)]

    plain = losses(nnx.value_and_grad)
    assert len(np.unique(plain)) == 3
    close(losses(probes.value_and_grad), plain)


@pytest.mark.parametrize("kinds", [["hand"], ["hand", "stock"]])
def test_observe_leaves_the_model_alone_but_draws_from_other_arguments(kinds):
    def run(model, rngs):
        return model(X + rngs.normal(X.shape))

    model, rngs = Nnx(kinds, dropout=0.5), nnx.Rngs(1)
    expected = run(nnx.clone(model), nnx.Rngs(1))
    close(probes.observe(run)(model, rngs)[0], expected)
    assert (model.layers[0].dropout.rngs.count[...], rngs.default.count[...]) == (0, 1)


def test_a_stock_layer_with_a_function_of_its_own_is_read():
    def attention_fn(q, k, v, **_):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    fn, model, layers, _ = nnx_model("stock", "ours")
    model.layers[0].attention_fn = attention_fn
    by_hand.assert_matches(jax.jit(probes.value_and_grad(fn))(model, X)[2], by_hand.expected(layers))


@pytest.mark.parametrize("transform", [lambda x: x, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_batch_statistics_advance_as_under_nnx(kind, transform):
    def running_mean():
        model = Nnx([kind])
        model.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=nnx.Rngs(0))
        step = transform(lambda model: probes.value_and_grad(lambda model: model(model.norm(X + 1)))(model)[0])
        for _ in range(2):
            step(model)
        return model.norm.mean[...]

    close(running_mean(), 0.75 * (X + 1).mean(axis=(0, 1)))


def test_a_teacher_beside_the_model_leaves_the_models_sites_as_they_were():
    probed = probes.value_and_grad(lambda model, teacher: (teacher(X) - model(X)) ** 2)
    sites = jax.eval_shape(probed, Nnx(["ours"]), Nnx(["ours"]))[2]
    assert {name: "query_gradient" in site for name, site in sites.items()} == {
        "layers.0": True,
        "arg1.layers.0": False,
    }


def test_a_function_that_can_run_only_once_gives_that_runs_result():
    _, model, layers, _ = nnx_model("stock")
    batches = iter([X])
    _, sites = probes.observe(lambda model: model(next(batches)))(model)
    by_hand.assert_matches(sites, by_hand.expected(layers))
