"""Padded queries count in no statistic if a mask shows them, and real queries always count."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

from attention_jax import attend, dot_product_attention, probes
from attention_jax.nn import Attention, AttentionSpec
from tests.probe import by_hand
from tests.probe.by_hand import BATCH, CAUSAL, HEADS, LENGTH, REAL, SIZE, WIDTH, X

pytestmark = [pytest.mark.usefixtures("as_users_have_it"), pytest.mark.filterwarnings("error::UserWarning")]
LAYERS = [by_hand.weights(seed) for seed in range(2)]
LEFT = REAL[:, ::-1]
INSIDE = np.array([[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0], [1, 0, 0, 0, 1, 1, 1]], bool)
POSITIONS = np.arange(LENGTH)


def by_keys(real):
    return real[:, None, None, :]


def plain(q, k, v, hide):
    logits = hide(jnp.einsum("btnh,bsnh->bnts", q, k) / SIZE**0.5)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(logits), v)


SPELLINGS = {
    "where": lambda q, k, v, real: plain(q, k, v, lambda z: jnp.where(by_keys(real), z, -1e9)),
    "bias": lambda q, k, v, real: plain(q, k, v, lambda z: z - 1e4 * (1 - by_keys(real))),
    "jax.nn": lambda q, k, v, real: jax.nn.dot_product_attention(q, k, v, mask=by_keys(real)),
    "linen": lambda q, k, v, real: linen.dot_product_attention(q, k, v, mask=by_keys(real)),
    "vmap": jax.vmap(lambda q, k, v, real: jax.nn.dot_product_attention(q, k, v, mask=real[None, None])),
    "attend": lambda q, k, v, real: attend(q, k, v, mask=by_keys(real))[0],
    "fused, whole mask": lambda q, k, v, real: dot_product_attention(q, k, v, mask=by_keys(real).repeat(LENGTH, 2)),
    "fused, mask_mod": lambda q, k, v, real: dot_product_attention(
        q, k, v, mask_mod=lambda b, h, i, j: real[b, j], implementation="blockwise"
    ),
    "fused, segments": lambda q, k, v, real: dot_product_attention(
        q, k, v, query_segments=jnp.ones(real.shape, int), key_segments=1 * real
    ),
    "fused, lengths": lambda q, k, v, real: dot_product_attention(
        q, k, v, key_value_seq_lengths=real.sum(-1), implementation="blockwise"
    ),
}


def block(attention, layer, x, memory=None):
    inputs = (x, *[x if memory is None else memory] * 2)
    q, k, v = (jnp.einsum("btd,dnh->btnh", y, layer[name]) for y, name in zip(inputs, "qkv", strict=True))
    return x + jnp.einsum("btnh,nhd->btd", attention(q, k, v), layer["o"])


def model(spelling, layers, x, real):
    for layer in layers:
        x = block(lambda *qkv: SPELLINGS[spelling](*qkv, real), layer, x)
    return by_hand.loss_of(x)


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("spelling", "real"),
    [*((name, REAL) for name in SPELLINGS), ("where", LEFT), ("bias", INSIDE), ("fused, mask_mod", INSIDE)],
)
def test_a_key_mask_shows_the_padded_queries(spelling, real):
    fn = functools.partial(model, spelling)
    wanted = by_hand.expected(LAYERS, visible=by_keys(real), real=real)
    for probe in (probes.observe, probes.value_and_grad):
        by_hand.assert_matches(jax.jit(probe(fn))(LAYERS, X, real)[-1], wanted)


@pytest.mark.parametrize("kind", ["stock", "ours"])
def test_layers_that_we_know_under_a_causal_mask(kind):
    rngs = nnx.Rngs(0)
    ours = Attention(AttentionSpec(), width=WIDTH, num_heads=HEADS, rngs=rngs)
    layer = ours if kind == "ours" else nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
    site = jax.jit(probes.observe(lambda layer: layer(X, mask=by_keys(REAL) & CAUSAL)))(layer)[1]["attention"]
    alone = jax.jit(probes.observe(lambda layer: [layer(X[[i], :n], is_causal=True) for i, n in enumerate((7, 4, 2))]))
    for name, wanted in alone(layer)[1]["attention"].items():
        assert_allclose(site[name], wanted, rtol=1e-4, atol=1e-6, err_msg=name)


def rows_of(fn, *args, **options):
    return [int(site["rows"][0]) for site in jax.jit(probes.observe(fn, **options))(*args)[1].values()]


def masked(mask):
    return lambda q, k, v: plain(q, k, v, lambda z: jnp.where(mask, z, -jnp.inf))


def encoder_decoder(layers, source, target):
    memory = block(masked(by_keys(REAL)), layers["a"], source)
    x = block(masked(by_keys(LEFT[::-1] | LEFT)), layers["b"], target)
    return block(masked(by_keys(REAL)), layers["c"], x, memory)


def test_cross_attention_has_the_padding_of_its_queries_and_not_of_its_keys():
    layers = dict.fromkeys("abc", LAYERS[0])
    assert rows_of(encoder_decoder, layers, X, X + 1) == [13, 18, 18]

    def alone(layer, texts):
        return block(masked(by_keys(REAL)), layer, texts[0], texts[1])

    assert rows_of(alone, LAYERS[0], np.stack([X, X])) == [BATCH * LENGTH]


def test_one_is_real_for_two_texts_is_refused():
    layers = dict.fromkeys("abc", LAYERS[0])
    with pytest.raises(ValueError, match="queries of a and b come from different inputs"):
        rows_of(encoder_decoder, layers, X, X, is_real=REAL)
    assert rows_of(encoder_decoder, layers, X, X, is_real={"*": REAL}) == [13] * 3
    assert rows_of(encoder_decoder, layers, X, X, is_real=True) == [21] * 3


@pytest.mark.parametrize(
    "mask",
    [
        np.tile(POSITIONS % 2 == 0, (LENGTH, 1)),
        np.tri(LENGTH, k=-1, dtype=bool) | (POSITIONS == 0),
        ~np.eye(LENGTH, dtype=bool),
        POSITIONS[:, None] // 4 == POSITIONS // 4,
    ],
    ids=["every other key", "strictly causal", "not itself", "packed"],
)
@pytest.mark.parametrize("is_ours", [False, True])
def test_other_masks_show_no_padding(mask, is_ours):
    attention = functools.partial(dot_product_attention, mask=mask[None]) if is_ours else masked(mask)
    assert rows_of(functools.partial(block, attention), LAYERS[0], X) == [BATCH * (mask.sum(-1) > 1).sum()]
