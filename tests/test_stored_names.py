"""The names that stored runs hold still exist, and mean the same. The fixture may gain lines, but none changes."""

import ast
from pathlib import Path

import pytest
from flax import nnx

from attention_jax import models
from attention_jax._lab.config.settings import preset_names, to_settings
from attention_jax._lab.runs import migrations
from attention_jax._models.families.sequence_model import named_leaves
from attention_jax._models.nn import registry
from attention_jax.training import Config, load_config

LINES = (Path(__file__).parent / "fixtures/stored_names.txt").read_text().splitlines()
EXTRAS = dict.fromkeys(("learn_temperature", "learn_normalizer", "qk_norm", "sigma_reparam", "output_gate"), True)
EXTRAS |= {"normalizer": "entmax", "local": "predictive"}
# Between them, these have every kind of parameter.
MODELS = {
    "transformer": ("general", {"gated_mlp": True, "use_bias": True, "positions": "learned", "tie_embeddings": False}),
    "rnn_bahdanau": ("additive", {}),
    "rnn_luong": ("dot", {"cell": "lstm"}),
}


def stored(kind):
    found = [line.removeprefix(f"{kind} ") for line in LINES if line.startswith(f"{kind} ")]
    assert found
    return found


def parameter_names(architecture, scorer, changes):
    overrides = {f"model.{key}": value for key, value in changes.items()} | {"model.architecture": architecture}
    overrides |= {f"model.attention.{key}": value for key, value in (EXTRAS | {"scorer": scorer}).items()}
    overrides["model.attention.sigma_reparam"] = scorer != "dot"
    config = load_config("transformer_tiny", overrides).model
    return sorted(named_leaves(nnx.eval_shape(lambda: models.build(config, vocab_size=4))))


def test_every_key_has_its_original_value():
    assert migrations.ORIGINAL_SETTINGS.keys() == to_settings(Config()).keys()
    released = {key: ast.literal_eval(value) for key, value in (line.split(" = ") for line in stored("config"))}
    assert released.items() <= migrations.ORIGINAL_SETTINGS.items()


def test_every_choice_is_still_there():
    for kind, names in {
        "preset": preset_names(),
        "scorer": registry.SCORERS,
        "normalizer": registry.NORMALIZERS,
    }.items():
        assert set(stored(kind)) <= set(names)


@pytest.mark.parametrize("architecture", MODELS)
def test_parameters_keep_the_names_that_checkpoints_have(architecture):
    assert parameter_names(architecture, *MODELS[architecture]) == stored(architecture)
