"""A user's scorer or normalizer that lets a token see what it must not is refused by name, and an honest one is not."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from attention_jax import models, nn, normalizers, scorers, studies, sweeps, training
from attention_jax._lab.training import leaks
from attention_jax._models.nn import registry
from attention_jax.errors import InputError
from tests.commands import forbid_training

SCORER = "model.attention.scorer"
NORMALIZER = "model.attention.normalizer"
SMALL = {"model.width": 16, "model.num_heads": 2, "model.mlp_dim": 16, "model.decoder_layers": 1, "data.max_length": 24}
SMALL |= {"training.steps": 2, "training.batch_tokens": 64, "data.tokens": "bytes"}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for kind in registry.REGISTERED:
        monkeypatch.setitem(registry.REGISTERED, kind, {})


@pytest.fixture
def config_with(tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n" * 20)
    base = SMALL | {"data.path": str(tmp_path / "text.txt")}
    return lambda changes: training.load_config("lm_tiny", base | changes)


def shifted(x, by):
    """Each token gets what is `by` places after it, or zeros."""
    return jnp.roll(jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0))), -by, axis=1)[:, 1:-1]


def smoothed(query, key):
    return scorers.scaled_dot(*((shifted(x, -1) + x + shifted(x, 1)) / 3 for x in (query, key)))


def gated(start, gate):
    class Gated(nnx.Module):
        def __init__(self, *, num_heads, head_dim, rngs):
            self.gate = nnx.Param(jnp.full((), start))

        def __call__(self, query, key):
            return scorers.scaled_dot(query, key + gate(self.gate[...]) * shifted(key, 1))

    return Gated


def over_all_keys(logits, mask):
    return jax.nn.softmax(logits) * mask


def over_the_queries_too(logits, mask):
    weights = normalizers.softmax(logits, mask)
    return weights / (1 + weights.sum(-2, keepdims=True))


LEAKS = {
    "behind a zero": (SCORER, gated(0.0, lambda x: x), "a later token"),
    "behind a gate that opens upward": (SCORER, gated(0.0, jax.nn.relu), "a later token"),
    "behind a gate that opens downward": (SCORER, gated(0.0, lambda x: jax.nn.relu(-x)), "a later token"),
    "behind a shut sigmoid": (SCORER, gated(-20.0, jax.nn.sigmoid), "a later token"),
    "no gradient": (SCORER, lambda q, k: scorers.dot(q + jax.lax.stop_gradient(shifted(q, 1)), k), "a later token"),
    "faint": (SCORER, lambda q, k: scorers.scaled_dot(q, k + 0.01 * shifted(k, 1)), "a later token"),
    "earlier keys only": (SCORER, lambda q, k: scorers.dot(q, k + shifted(k, -1)), "another document"),
    "over the batch": (SCORER, lambda q, k: scorers.dot(q - q.mean(0, keepdims=True), k), "another example"),
    "one norm for all": (SCORER, lambda q, k: scorers.scaled_dot(q, k / k.std()), "another example"),
    "masked too late": (NORMALIZER, over_all_keys, "a later token"),
    "columns": (NORMALIZER, over_the_queries_too, "a later token"),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", LEAKS)
def test_each_kind_of_leak_is_found(name, config_with):
    key, part, cause = LEAKS[name]
    with pytest.raises(InputError, match=f"the {key.rpartition('.')[2]} '{part.__name__}' lets {cause}"):
        leaks.check_users_parts(config_with({key: part}))


@pytest.mark.long
def test_a_recurrent_model_is_checked_too():
    config = training.load_config("rnn_luong", {SCORER: LEAKS["over the batch"][1], "model.width": 16})
    with pytest.raises(InputError, match="lets another example"):
        leaks.check_users_parts(config)


def test_an_encoder_that_reads_its_padding_is_found():
    model = models.build(models.ModelConfig(width=8, mlp_dim=8, encoder_layers=1, decoder_layers=1), vocab_size=9)
    model.encoder.blocks[0].self_attention.scoring.scorer = lambda q, k: scorers.dot(q, k + shifted(k, 1))
    model.encoder.blocks[0].self_attention.scoring.spec = nn.AttentionSpec("cosine")
    assert leaks.find_leak(model, 16) == "padding"


def by_the_largest_of_all(logits, mask):
    """The hidden logits change only its rounding."""
    exponentials = jnp.exp(logits - logits.max(-1, keepdims=True)) * mask
    return exponentials / jnp.maximum(exponentials.sum(-1, keepdims=True), 1e-30)


def top_three(logits, mask):
    third = jax.lax.top_k(jnp.where(mask, logits, -jnp.inf), 3)[0][..., -1:]
    return normalizers.softmax(logits, mask & (logits >= third))


class Bilinear(nnx.Module):
    def __init__(self, *, num_heads, head_dim, rngs):
        self.kernel = nnx.Param(jnp.zeros((num_heads, head_dim, head_dim)))
        self.variance = nnx.Param(jnp.ones(()))

    def __call__(self, query, key):
        return scorers.general(query, key, kernel=self.kernel[...]) / jnp.sqrt(self.variance[...])


HONEST = {
    "a row's largest logit": {NORMALIZER: by_the_largest_of_all},
    "the top keys": {NORMALIZER: top_three},
    "parameters that must be positive": {SCORER: Bilinear, NORMALIZER: "sparsemax"},
    "a shift that softmax ignores": {SCORER: lambda q, k: scorers.scaled_dot(q, k - k.mean(1, keepdims=True))},
    "heads that mix": {SCORER: lambda q, k: jnp.cumsum(scorers.scaled_dot(q, k), axis=1), "model.positions": "t5"},
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_part_passes(name, config_with):
    model = models.build(config_with(HONEST[name]).model, vocab_size=64)
    assert leaks.find_leak(model, 24) is None


@pytest.mark.long
def test_only_the_part_that_leaks_is_named(config_with):
    with pytest.raises(InputError, match=r"^the scorer 'smoothed' lets"):
        leaks.check_users_parts(config_with({SCORER: smoothed, NORMALIZER: top_three}))


def test_training_and_a_study_refuse_it_before_a_step(config_with, tmp_path, monkeypatch):
    forbid_training(monkeypatch)
    nn.register_scorer("neighbors")(smoothed)
    with pytest.raises(InputError, match="the scorer 'neighbors' lets a later token"):
        training.train(config_with({SCORER: "neighbors"}), tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()
    with pytest.raises(InputError, match="the normalizer 'over_all_keys' lets a later token"):
        studies.scaling_study(config_with({NORMALIZER: over_all_keys}), tmp_path / "study")


@pytest.mark.long
def test_a_sweep_counts_neither_a_new_run_that_leaks_nor_a_stored_one(config_with, tmp_path, monkeypatch):
    nn.register_scorer("neighbors")(smoothed)

    def sweep(seeds):
        vary = {SCORER: ["scaled_dot", "neighbors"]}
        return sweeps.sweep(config_with({}), tmp_path / "sweep", vary, seeds=seeds, scores=False)["runs"]

    with monkeypatch.context() as patch:
        patch.setattr(leaks, "find_leak", lambda *_: None)
        assert [row["status"] for row in sweep(1)] == ["finished", "finished"]
    rows = sweep(2)
    assert [row["status"] for row in rows] == ["finished", "finished", "failed", "failed"]
    assert all("'neighbors' lets" in row["error"] and row["validation_loss"] is None for row in rows[2:])


def test_built_in_parts_are_not_tried(config_with, monkeypatch):
    built = []
    monkeypatch.setattr(models, "build", lambda *given, **_: built.append(given))
    leaks.check_users_parts(config_with({SCORER: "cosine", NORMALIZER: "sparsemax"}))
    assert not built
