"""Each architecture learns to reverse a sequence, and then reverses sequences that it has never seen."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from attention_jax import models
from attention_jax.nn import AttentionSpec, Sequences

START, SYMBOLS, LENGTH = 0, 10, 3
STEPS, BATCH = 1200, 16
ALL_SEQUENCES = np.random.default_rng(0).permutation(list(itertools.product(range(1, SYMBOLS + 1), repeat=LENGTH)))
UNSEEN, TRAINING = np.split(ALL_SEQUENCES, [200])
ARCHITECTURES = {
    "transformer": {"positions": "learned"},
    "decoder-only": {"encoder_layers": 0, "positions": "learned"},
    "rnn_bahdanau": {"architecture": "rnn_bahdanau", "attention": AttentionSpec(scorer="additive")},
    "rnn_luong": {"architecture": "rnn_luong", "attention": AttentionSpec(scorer="general"), "cell": "lstm"},
    "rnn_none": {"architecture": "rnn_none"},
}


def unpadded(ids):
    return Sequences(ids, jnp.ones(ids.shape, bool), jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))


def loss(model, source):
    target = source[:, ::-1]
    inputs = unpadded(target).shift_right(START)
    if model.config.is_decoder_only:
        logits = model(None, unpadded(jnp.concatenate([source, inputs.ids], axis=1)))[:, LENGTH:]
    else:
        logits = model(unpadded(source), inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, target).mean()


@jax.jit
def train(model, batches):
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 0.01, STEPS // 10, STEPS))

    def step(carry, source):
        model, state = carry
        updates, state = optimizer.update(jax.grad(loss)(model, source), state)
        return (optax.apply_updates(model, updates), state), None

    return jax.lax.scan(step, (model, optimizer.init(model)), batches)[0][0]


@jax.jit
def decode_greedily(model, source):
    """The model sees only its own outputs, so one that learned to read the targets ahead of it would fail here."""

    def step(carry, index):
        state, tokens = carry
        logits, state = model.step(state, tokens, jnp.full(len(source), index))
        tokens = jnp.argmax(logits, axis=-1)
        return (state, tokens), tokens[:, 0]

    first = jnp.full((len(source), 1), START)
    return jax.lax.scan(step, (model.start(unpadded(source), 1, LENGTH), first), jnp.arange(LENGTH))[1].T


@pytest.mark.mostly_long
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_learns_to_reverse_unseen_sequences(architecture):
    """A guess gets a whole sequence right once in 1,000 times."""
    sizes = {"width": 24, "mlp_dim": 24, "num_heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    model = models.build(models.ModelConfig(**sizes | ARCHITECTURES[architecture]), vocab_size=SYMBOLS + 1)
    batches = np.random.default_rng(1).choice(TRAINING, (STEPS, BATCH))

    def share_reversed(model):
        return np.mean((np.asarray(decode_greedily(model, UNSEEN)) == UNSEEN[:, ::-1]).all(axis=1))

    assert share_reversed(model) < 0.05
    assert share_reversed(train(model, batches)) > 0.8
