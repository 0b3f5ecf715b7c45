"""A site that is put together from several calls has the statistics of one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from attention_jax import probes
from attention_jax.nn import Attention, AttentionSpec
from tests.probe import by_hand
from tests.probe.by_hand import CAUSAL, HEADS, SIZE, WIDTH, X

pytestmark = [pytest.mark.usefixtures("as_users_have_it"), pytest.mark.filterwarnings("error::UserWarning")]
LAYERS = [by_hand.weights(seed) for seed in range(2)]


def one_head(q, k, v):
    return jax.nn.softmax(jnp.where(CAUSAL, q @ k.mT / SIZE**0.5, -jnp.inf)) @ v


def sliced_results(layer, x):
    projected = [x @ layer["flat"][name] for name in "qkv"]
    return [one_head(*(y[..., n * SIZE : (n + 1) * SIZE] for y in projected)) for n in range(HEADS)]


def sliced_weights(layer, x):
    return [one_head(*(x @ layer[name][:, n] for name in "qkv")) for n in range(HEADS)]


def own_modules(layer, x):
    return [one_head(*(x @ head[name] for name in "qkv")) for head in layer["heads"]]


@pytest.mark.parametrize("heads", [sliced_results, sliced_weights, own_modules])
def test_heads_in_a_python_loop_are_one_site(heads):
    def loss(params, x):
        for layer in params["layers"]:
            x = x + jnp.einsum("nbth,nhd->btd", jnp.stack(heads(layer, x)), layer["o"])
        return by_hand.loss_of(x)

    layers = [x | {"heads": [{name: x[name][:, n] for name in "qkv"} for n in range(HEADS)]} for x in LAYERS]
    layers = [x | {"flat": {name: x[name].reshape(WIDTH, -1) for name in "qkv"}} for x in layers]
    arguments = ({"layers": layers}, X)
    ending = {own_modules: ".heads", sliced_results: ".flat"}.get(heads, "")
    found = probes.find(loss)(*arguments).sites
    assert {name: site.heads for name, site in found.items()} == {f"layers.{i}{ending}": HEADS for i in range(2)}
    for probe in (probes.attention_maps, probes.value_and_grad):
        sites = jax.jit(probe(loss))(*arguments)[-1]
        by_hand.assert_matches(sites, by_hand.expected(LAYERS))
    assert "8 heads of 2 layers" in probes.diagnose(sites).verdict


def in_python(step, xs):
    return sum(map(step, xs))


def in_scan(step, xs):
    return jax.lax.map(step, xs).sum()


def in_while_and_cond(step, xs):
    def body(state):
        index, total = state
        return index + 1, total + jax.lax.cond(index < len(xs), lambda: step(xs[index]), lambda: 0.0)

    return jax.lax.while_loop(lambda state: state[0] <= len(xs), body, (0, 0.0))[1]


@pytest.mark.parametrize(
    ("loop", "probe"),
    [(in_python, probes.value_and_grad), (in_scan, probes.value_and_grad), (in_while_and_cond, probes.observe)],
)
def test_the_largest_logit_of_many_calls_is_exact(loop, probe):
    """The calls' largest logits lie within 5% of each other, and are negative."""
    layer = Attention(AttentionSpec(), width=WIDTH, num_heads=HEADS, rngs=nnx.Rngs(0))
    xs = X[None] * np.float32([1, 1.02, 0.99])[:, None, None, None]
    bias = np.full((1, 1, 1, 1), -50, np.float32)
    sites = jax.jit(probe(lambda layer, xs: loop(lambda x: layer(x, bias=bias).sum(), xs)))(layer, xs)[-1]
    q, k = ((xs[1] @ x.kernel[...]).reshape(*X.shape[:2], HEADS, SIZE) for x in (layer.query, layer.key))
    wanted = np.einsum("btnh,bsnh->bnts", q, k).max(axis=(0, 2, 3)) / SIZE**0.5 - 50
    assert_allclose(sites["attention"]["max_logit"], wanted, rtol=1e-6)
