"""A gradient that is a sum over many positions is within 1% of float64's, even if its operand is in half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attention_jax import dot_product_attention, models, mods, positions
from attention_jax.nn import Sequences
from tests import oracle

LENGTH = 1000
HEADS = 2
INDEX = np.arange(LENGTH)
BUCKETS = np.minimum(abs(INDEX[:, None] - INDEX) // 8, 31)
RNG = np.random.default_rng(3)
# Values and gradients with a mean, as a trained model has, make the rounding of the products matter too.
QKVG = [RNG.normal(size=(LENGTH, HEADS, 32)) + mean for mean in (0, 0, 1, 1)]
TABLE = RNG.normal(size=(32, HEADS))
GAIN = 1 + RNG.random(HEADS, np.float32)
back_ends = pytest.mark.parametrize("implementation", ["blockwise", "dense", "blockwise_jvp"])
half_types = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def gradients(options, arrays, implementation, dtype):
    """Of the arrays from which `options` makes the arguments of causal attention."""

    def loss(arrays, query, key, value, upstream):
        output = dot_product_attention(
            query, key, value, **options(*arrays), is_causal=True, implementation=implementation
        )
        assert output.dtype == dtype
        return jnp.sum(output.astype(jnp.float32) * upstream)

    return jax.jit(jax.grad(loss))(arrays, *(x.astype(dtype) for x in QKVG))


def at_the_logits(dtype, **options):
    """Their gradient, in float64."""
    query, key, value, upstream = (x.astype(dtype).astype(float) for x in QKVG)
    weights = oracle.softmax_weights(query, key, is_causal=True, **options)
    at_weights = np.einsum("tnh,snh->nts", upstream, value)
    return weights * (at_weights - np.sum(weights * at_weights, axis=-1, keepdims=True))


def by_bucket(at_logits, buckets):
    return np.stack([np.bincount(buckets.ravel(), head.ravel(), len(TABLE)) for head in at_logits], axis=1)


def assert_within_a_percent(found, wanted):
    found, wanted = (np.asarray(x, float) for x in (found, wanted))
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.mostly_long
@half_types
@back_ends
def test_a_table_and_a_gain_in_a_score_mod(implementation, dtype):
    def options(table, gain):
        return {"score_mod": lambda z, b, h, q, k: z * gain[h] + table[jnp.minimum(abs(q - k) // 8, 31), h]}

    table = TABLE.astype(dtype)
    found = gradients(options, (table, GAIN), implementation, dtype)
    bias = table.astype(float)[BUCKETS].transpose(2, 0, 1)
    scores = oracle.masked_logits(*(x.astype(dtype) for x in QKVG[:2]))
    at_logits = at_the_logits(dtype, bias=bias, scale=GAIN.astype(float)[:, None, None] * 32**-0.5)
    assert (found[0].dtype, found[1].dtype) == (dtype, jnp.float32)
    assert_within_a_percent(found[0], by_bucket(at_logits, BUCKETS))
    assert_within_a_percent(found[1], np.sum(at_logits * scores, (1, 2)))


TABLE_READERS = {
    "relative_bias": lambda table: mods.relative_bias(table, bidirectional=False),
    "in a branch": lambda table: (
        lambda z, b, h, q, k: jax.lax.cond(k <= q, lambda: z + jax.nn.leaky_relu(t5(table, q, k, h), 1), lambda: z)
    ),
}


def t5(table, query, key, head):
    return table[positions.relative_buckets(query[None], key[None], bidirectional=False)[0, 0], head]


@pytest.mark.mostly_long
@back_ends
@pytest.mark.parametrize("name", TABLE_READERS)
def test_t5s_table(name, implementation):
    table = TABLE.astype(jnp.bfloat16)
    (found,) = gradients(lambda x: {"score_mod": TABLE_READERS[name](x)}, (table,), implementation, jnp.bfloat16)
    buckets = np.asarray(positions.relative_buckets(INDEX, INDEX, bidirectional=False))
    at_logits = at_the_logits(jnp.bfloat16, bias=table.astype(float)[buckets].transpose(2, 0, 1))
    assert_within_a_percent(found, by_bucket(at_logits, buckets))


@pytest.mark.mostly_long
@half_types
@back_ends
@pytest.mark.parametrize("name", ["scale", "soft_cap", "bias", "sink_logits"])
def test_the_other_arguments(name, implementation, dtype):
    given = {"scale": 0.25, "soft_cap": 3.0, "bias": QKVG[0][:, :, 0].T[:, None], "sink_logits": GAIN}
    start = np.asarray(given[name], dtype)
    (found,) = gradients(lambda x: {name: x}, (start,), implementation, dtype)
    if name == "bias":
        assert_within_a_percent(found, at_the_logits(dtype, bias=start.astype(float)).sum(1, keepdims=True))
        return
    *inputs, upstream = (x.astype(dtype).astype(float) for x in QKVG)

    def loss(t):
        return np.sum(upstream * oracle.attention(*inputs, is_causal=True, **{name: start.astype(float) + t}))

    assert_within_a_percent(np.sum(np.asarray(found, float)), oracle.slope(loss))


@pytest.mark.parametrize("length", [400, pytest.param(600, marks=pytest.mark.long)], ids=["as a bias", "as a mod"])
def test_a_models_tables_of_tokens_and_distances(length):
    """The reference is the same model in float32. The rest of a bfloat16 model is itself good to only a few percent."""
    config = models.ModelConfig(
        positions="t5", width=16, num_heads=2, mlp_dim=8, encoder_layers=0, decoder_layers=1, tie_embeddings=False
    )
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), models.build(config, vocab_size=3))
    tokens = Sequences.pad(np.random.default_rng(0).integers(3, size=(8, length)))
    gradient = jax.jit(jax.grad(lambda model: jnp.sum(model(None, tokens)[..., 0])))
    found = gradient(model)
    wanted = gradient(jax.tree.map(lambda x: x.astype(jnp.float32), model))
    for part in (lambda x: x.embedding, lambda x: x.decoder.position_table):
        difference = part(found)[...].astype(jnp.float32) - part(wanted)[...]
        assert np.linalg.norm(difference) < 0.05 * np.linalg.norm(part(wanted)[...])
