"""No option of a config.json is ignored. These folders hold no weights, since a refusal must precede their download."""

import json
import re

import pytest

from attention_jax.errors import InputError
from attention_jax.loading import load
from tests.models.pretrained.folders import GPT2, GPT2_CONFIG, write_model

TWO_LAYERS = {"num_hidden_layers": 2, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling.rope_type = 'yarn'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.type = 'dynamic'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor = None"),
        ("llama", {"rope_scaling": 2}, "rope_scaling = 2"),
        ("qwen2", {"rope_parameters": {"mrope_section": [2, 2]}}, "rope_parameters.mrope_section = [2, 2]"),
        ("gpt_neox", {"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type = 'longrope'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = True"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"sliding_window": 8}, "sliding_window = 8"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config = {'bits': 4}"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "auto_map = "),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads = 0"),
        ("llama", {"num_key_value_heads": "2"}, "num_key_value_heads = '2'"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps = '1e-5'"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings = 'false'"),
        ("mistral", {"attention_bias": True}, "attention_bias = True"),
        ("qwen2", TWO_LAYERS | {"max_window_layers": 1}, "max_window_layers = 1"),
        ("qwen3", TWO_LAYERS | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types = "),
        ("qwen3", {"rms_norm_eps": 1e-5}, "rms_norm_eps = 1e-05"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type = 'relative_key'"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads = "),
        ("roberta", {"is_decoder": True}, "is_decoder = True"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, kind, options, named):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **options}))
    with pytest.raises(InputError, match=re.escape(f"config.json has {named}")):
        load(tmp_path)


@pytest.mark.parametrize("option", [{"attn_logit_softcapping": 50}, {"norm_type": "rms"}, {"use_new_trick": True}])
def test_a_key_that_could_change_the_computation_is_refused(tmp_path, option):
    with pytest.raises(InputError, match=f"has {min(option)} = .*no such option"):
        load(write_model(tmp_path, GPT2_CONFIG | option, GPT2))


def test_a_note_changes_nothing(tmp_path):
    plain = load(write_model(tmp_path, GPT2_CONFIG, GPT2)).model.config
    notes = {"trained_by": "me", "steps": 1000, "attn_pdrop": 0.1, "alibi": False, "predict_special_tokens": True}
    assert load(write_model(tmp_path, GPT2_CONFIG | notes, GPT2)).model.config == plain


def test_an_option_may_have_its_common_name(tmp_path):
    assert load(write_model(tmp_path, GPT2_CONFIG | {"num_attention_heads": 4}, GPT2)).model.config.num_heads == 4
