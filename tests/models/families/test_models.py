import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from attention_jax import models, probes
from attention_jax._models.families.cells import Cell
from attention_jax.errors import InputError
from attention_jax.nn import AttentionSpec, Sequences

SOURCES, INPUTS = [[3, 4, 5, 6, 7, 1], [8, 9, 1]], np.array([[0, 5, 6, 7], [0, 9, 8, 2]])
VARIANTS = {
    "pre-norm": {"head_dim": 6},
    "post-norm, learned": {"norm_position": "post", "positions": "learned", "tie_embeddings": False},
    "rotary, grouped, window": {"positions": "rotary", "key_heads": 1, "attention": AttentionSpec(window=1)},
    "alibi, sparsemax": {"positions": "alibi", "attention": AttentionSpec(normalizer="sparsemax")},
    "t5, general": {"positions": "t5", "attention": AttentionSpec(scorer="general")},
    "fixed vector": {"architecture": "rnn_none", "cell": "plain", "bidirectional": False, "reverse_source": True},
    "bahdanau": {"architecture": "rnn_bahdanau", "attention": AttentionSpec(scorer="additive"), "encoder_layers": 2},
    "luong": {
        "architecture": "rnn_luong",
        "cell": "lstm",
        "decoder_layers": 2,
        "attention": AttentionSpec(local="predictive", local_half_width=2),
    },
}


def build(**changes):
    sizes = {"width": 8, "mlp_dim": 8, "num_heads": 2, "encoder_layers": 1, "decoder_layers": 1}
    return models.build(models.ModelConfig(**sizes | changes), vocab_size=10)


@jax.jit
def logits(model, source, inputs):
    return model(source, inputs)


@pytest.mark.mostly_long
@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_steps_on_a_padded_batch_equal_the_full_pass_alone(variant):
    model = build(**VARIANTS[variant])

    @jax.jit
    def stepwise(model, source):
        def step(state, index):
            return model.step(state, jnp.asarray(INPUTS)[:, index, None], jnp.full(2, index))[::-1]

        return jax.lax.scan(step, model.start(source, 1, 4), jnp.arange(4))[1]

    alone = logits(model, Sequences.pad(SOURCES[1:]), Sequences.pad(INPUTS[1:]))
    assert_allclose(stepwise(model, Sequences.pad(SOURCES))[:, 1, 0], alone[0], atol=2e-5)


@pytest.mark.parametrize("variant", ["pre-norm", "t5, general"])
def test_packed_sentences_do_not_see_each_other(variant):
    def packed(sentences):
        parts = [(ids, np.arange(len(ids)), np.full(len(ids), number)) for number, ids in enumerate(sentences, 1)]
        ids, positions, segments = (np.concatenate(part)[None] for part in zip(*parts, strict=True))
        return Sequences(ids, segments > 0, positions, segments)

    model = build(**VARIANTS[variant])
    apart = logits(model, Sequences.pad(SOURCES), Sequences.pad(INPUTS))
    assert_allclose(logits(model, packed(SOURCES), packed(INPUTS)).reshape(apart.shape), apart, atol=2e-5)


@pytest.mark.parametrize(("positions", "is_blind"), [("none", True), ("sinusoidal", False)])
def test_without_positions_the_model_is_blind_to_word_order(positions, is_blind):
    source, inputs = Sequences.pad([SOURCES[0], SOURCES[0][::-1]]), Sequences.pad(INPUTS[[0, 0]])
    assert np.allclose(*logits(build(positions=positions), source, inputs), atol=1e-5) == is_blind


@pytest.mark.parametrize("positions", ["rotary", "alibi"])
@pytest.mark.parametrize("use", ["packed pairs", "a prompt"])
def test_no_array_is_near_the_size_of_the_logits(use, positions):
    length = 8192
    model = build(positions=positions, attention=AttentionSpec(window=3000), encoder_layers=int(use != "a prompt"))
    tokens = Sequences.pad([[3] * 8000], length)
    if use == "a prompt":
        lowered = jax.jit(lambda model, prompt: model.start(prompt, 1, 8)).lower(model, tokens)
    else:
        packed = tokens._replace(segments=tokens.positions // 1000)
        lowered = jax.jit(jax.grad(lambda model, x: model(x, x).sum())).lower(model, packed)
    shapes = re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())
    assert max(np.prod([int(n) for n in shape.split("x")[:-1]]) for shape in shapes) <= length**2 / 8


def test_an_encoder_alone_reads_both_ways_and_writes_nothing():
    model = build(decoder_layers=0, output_layer="none")
    source = Sequences.pad([[3, 4, 5], [3, 4, 6], [3, 4]])
    features = jax.jit(lambda model: model.features(source, None))(model)
    assert features.shape == (3, 3, 8)
    assert not np.allclose(features[0, 0], features[1, 0], atol=1e-3)
    with pytest.raises(InputError, match="no output layer"):
        model.logits(features)
    with pytest.raises(InputError, match="cannot write text"):
        model.start(source, 1, 4)
    with pytest.raises(ValueError, match="inputs must be None"):
        model(source, source)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"encoder_layers": 0, "decoder_layers": 0}, "both 0"),
        ({"architecture": "rnn_luong", "decoder_layers": 0}, "decoder_layers must be at least 1"),
        ({"output_layer": "masked_lm"}, "for an encoder alone"),
        ({"parallel_residual": True, "norm_position": "post"}, "parallel_residual needs"),
        ({"positions": "rotary", "rotary_fraction": 0.75}, "is 3 features, but they turn in pairs"),
        ({"positions": "rotary", "rotary_fraction": 1.5}, "at most 1"),
        ({"positions": "rotary", "rotary_ramp_start": 8.0}, "rotary_ramp_start must be below rotary_ramp_end"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        build(**changes)


def test_the_gain_of_qk_norm_scales_the_first_logits_by_its_square():
    attend = jax.jit(probes.attention_maps(lambda model: model(None, Sequences.pad(INPUTS))))
    gained = build(encoder_layers=0, attention=AttentionSpec(qk_norm=True, qk_norm_gain=2.0))
    cooled = build(encoder_layers=0, attention=AttentionSpec(qk_norm=True, temperature=0.25))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), attend(gained), attend(cooled))


def test_a_token_outside_the_vocabulary_is_refused():
    with pytest.raises(ValueError, match="token id 10 is out of range"):
        build()(Sequences.pad([[10]]), Sequences.pad([[0]]))


@pytest.mark.parametrize("kind", ["plain", "gru", "lstm"])
def test_cells_match_pytorch(kind):
    torch = pytest.importorskip("torch")
    cell, inputs = Cell(kind, 3, 4, rngs=nnx.Rngs(0)), np.random.default_rng(0).normal(size=(2, 5, 3)).astype("f")
    theirs = {"plain": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}[kind](3, 4, batch_first=True)
    bias = np.repeat([0, 1, 0, 0], 4) if kind == "lstm" else np.zeros(cell.gate_dim)
    weights = (cell.input.kernel[...].T, cell.recurrent.kernel[...].T, bias, 0 * bias)
    theirs.load_state_dict(
        {name: torch.tensor(np.array(x)) for name, x in zip(theirs.state_dict(), weights, strict=True)}
    )
    outputs, _ = cell.scan(jnp.asarray(inputs), np.ones((2, 5), bool), reverse=False)
    assert_allclose(outputs, theirs(torch.tensor(inputs))[0].detach(), atol=1e-5)


def test_the_gradient_that_reaches_each_source_position():
    """Where a token occurs once and the embeddings are untied, that is the gradient of its row of the table."""
    model, source = build(architecture="rnn_none", tie_embeddings=False), Sequences.pad([[3, 4, 5]], 4)

    def loss(model, source):
        return jnp.sin(model(source, Sequences.pad([[0, 9]]))).sum()

    _, norms = jax.jit(probes.position_gradients(loss))(model, source)
    rows = jax.jit(jax.grad(loss))(model, source).embedding[3:6]
    assert_allclose(norms[0], [*np.linalg.norm(rows, axis=-1), 0], rtol=1e-4)
