"""The loaders on tiny folders that the tests write, against NumPy. No test here needs PyTorch or the network."""

import json
import subprocess
import sys

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

from attention_jax import analysis, probes
from attention_jax.errors import InputError
from attention_jax.loading import load
from attention_jax.nn import Sequences
from tests.models.pretrained import reference
from tests.models.pretrained.folders import FLAN, FLAN_CONFIG, GPT2, GPT2_CONFIG, T5, T5_CONFIG, WORDS, write_model

# The longer sentence on each side reaches past T5's greatest distance, and the shorter one is padded.
SOURCES, INPUTS = ([np.random.default_rng(n).integers(len(WORDS), size=n) for n in ns] for ns in ((13, 4), (5, 12)))


@jax.jit
def logits(model, source, inputs):
    return model(source, inputs)


def assert_rows_match(found, expected):
    for row, wanted in zip(np.asarray(found), expected, strict=True):
        assert_allclose(row[: len(wanted)], wanted, atol=3e-5 * np.abs(wanted).max(), rtol=0)


T5_COPIES = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
T5_FOLDERS = {
    "t5": (T5_CONFIG, T5, False),
    "t5 with copies of its embeddings": (T5_CONFIG, T5 | dict.fromkeys(T5_COPIES, T5["shared.weight"]), False),
    "flan": (FLAN_CONFIG, FLAN, True),
    "flan, called tied": (FLAN_CONFIG | {"tie_word_embeddings": True, "scale_decoder_outputs": False}, FLAN, True),
}


@pytest.mark.parametrize("name", T5_FOLDERS)
def test_t5_logits_match_numpy(tmp_path, name):
    config, tensors, flan = T5_FOLDERS[name]
    model = load(write_model(tmp_path, config, tensors)).model
    expected = [reference.t5_logits(tensors, *pair, flan=flan) for pair in zip(SOURCES, INPUTS, strict=True)]
    assert_rows_match(logits(model, Sequences.pad(SOURCES), Sequences.pad(INPUTS)), expected)


@pytest.mark.parametrize(("prefix", "dtype"), [("", np.float32), ("transformer.", np.float32), ("", np.float16)])
def test_gpt2_logits_match_numpy(tmp_path, prefix, dtype):
    tensors = {name: x.astype(dtype) for name, x in GPT2.items()}
    model = load(write_model(tmp_path, GPT2_CONFIG, {prefix + name: x for name, x in tensors.items()})).model
    expected = [reference.gpt2_logits(tensors, ids) for ids in INPUTS]
    assert_rows_match(logits(model, None, Sequences.pad(INPUTS)), expected)


@pytest.mark.parametrize("name", ["flan", "gpt2"])
def test_greedy_decoding_matches_numpy(tmp_path, name):
    """This also covers the tokenizer, T5's default start and end tokens, and GPT-2's prompt in the cache."""
    translator = load(write_model(tmp_path, *{"flan": (FLAN_CONFIG, FLAN), "gpt2": (GPT2_CONFIG, GPT2)}[name]))
    prompt, written, total = [5, 3, 10, 7], [], 0
    while len(written) < 6 and 1 not in written:
        if name == "gpt2":
            last = reference.gpt2_logits(GPT2, prompt + written)[-1]
        else:
            last = reference.t5_logits(FLAN, prompt, [0, *written], flan=True)[-1]
        written.append(int(last.argmax()))
        total += last.max() - np.log(np.exp(last).sum())
    ((found,),) = translator.n_best(["c a h e"], 1, beam=1, max_tokens=6)
    assert (translator.tokenizer.end_id, found.ids) == (1, written)
    assert found.score == pytest.approx(total / len(written), abs=1e-4)


@pytest.mark.parametrize("names", [T5_COPIES[:1], T5_COPIES[1:2], T5_COPIES[2:], T5_COPIES])
def test_shared_embeddings_may_be_stored_under_any_of_their_names(tmp_path, names):
    tensors = {name: x for name, x in T5.items() if name != "shared.weight"} | dict.fromkeys(names, T5["shared.weight"])
    model = load(write_model(tmp_path, T5_CONFIG, tensors)).model
    assert_array_equal(model.embedding[...], T5["shared.weight"])
    assert model.unembedding is None


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_of_its_own_is_used(tmp_path, tied):
    head = GPT2["wte.weight"][::-1].copy()
    folder = write_model(tmp_path, GPT2_CONFIG | {"tie_word_embeddings": tied}, GPT2 | {"lm_head.weight": head})
    expected = [reference.gpt2_logits(GPT2, ids)[:, ::-1] for ids in INPUTS]
    assert_rows_match(logits(load(folder).model, None, Sequences.pad(INPUTS)), expected)


@pytest.mark.parametrize(("tied", "head"), [(True, "score"), (True, "qa_outputs"), (False, "score"), (False, None)])
def test_a_decoder_without_its_output_layer_is_probed_and_traced_but_predicts_nothing(tmp_path, tied, head):
    (expected,) = analysis.trace(load(write_model(tmp_path, GPT2_CONFIG, GPT2)), ["c a h e"])
    tensors = {f"transformer.{name}": x for name, x in GPT2.items()}
    tensors |= {f"{head}.weight": np.ones((2, reference.WIDTH), np.float32)} if head else {}
    loaded = load(write_model(tmp_path, GPT2_CONFIG | {"tie_word_embeddings": tied}, tensors))
    (trace,) = analysis.trace(loaded, ["c a h e"])
    assert_array_equal(trace.maps["decoder"], expected.maps["decoder"])
    found = probes.probe_text(loaded, ["c a h e"])
    assert "no output layer" in found["loss"]["description"]
    largest = expected.maps["decoder"][0, :, 1:].max(axis=-1).mean(axis=-1)
    assert_allclose(found["sites"]["decoder.blocks.0.self_attention"]["max_weight"], largest, rtol=1e-5)
    for predict in (loaded.score, loaded.complete, lambda _: analysis.importance(loaded.model, trace)):
        with pytest.raises(InputError, match="no output layer"):
            predict(["c a"])


def test_a_value_head_leaves_the_output_layer_in_place(tmp_path):
    folder = write_model(tmp_path, GPT2_CONFIG, GPT2 | {"v_head.summary.weight": np.ones((1, reference.WIDTH))})
    expected = [reference.gpt2_logits(GPT2, ids) for ids in INPUTS]
    assert_rows_match(logits(load(folder).model, None, Sequences.pad(INPUTS)), expected)


def test_decoding_stops_at_any_end_token_of_the_generation_config(tmp_path):
    write_model(tmp_path, GPT2_CONFIG, GPT2)
    first = int(reference.gpt2_logits(GPT2, [5, 3, 10, 7])[-1].argmax())
    assert first not in (1, 4)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [4, first]}))
    ((found,),) = load(tmp_path).n_best(["c a h e"], 1, beam=1, max_tokens=6)
    assert found.ids == [first]


def split_into_shards(folder):
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(GPT2)}
    for shard in set(shard_of.values()):
        safetensors.numpy.save_file({name: x for name, x in GPT2.items() if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def test_a_cached_model_in_shards_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    commit = "0" * 40
    snapshot = tmp_path / "models--example--shards/snapshots" / commit
    snapshot.mkdir(parents=True)
    (tmp_path / "models--example--shards/refs").mkdir()
    (tmp_path / "models--example--shards/refs/main").write_text(commit)
    split_into_shards(write_model(snapshot, GPT2_CONFIG, GPT2))
    absent = tmp_path / "models--example--shards/.no_exist" / commit
    absent.mkdir(parents=True)
    for name in ("tokenizer_config", "special_tokens_map", "generation_config", "added_tokens"):
        (absent / f"{name}.json").touch()
    (absent / "model.safetensors").touch()
    assert_array_equal(load("example/shards").model.embedding[...], GPT2["wte.weight"])
    (snapshot / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"part-1\.safetensors is not cached"):
        load("example/shards")


@pytest.mark.parametrize("weight_map", [None, ["part-0.safetensors"], "part-0.safetensors", {"wte.weight": 3}, {}])
def test_an_index_that_is_no_mapping_to_files_is_named(tmp_path, weight_map):
    split_into_shards(write_model(tmp_path, GPT2_CONFIG, GPT2))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(InputError, match=r"index\.json needs a weight_map"):
        load(tmp_path)


def test_a_model_in_shards_equals_the_model_in_one_file(tmp_path):
    whole = load(write_model(tmp_path, GPT2_CONFIG, GPT2)).model
    split_into_shards(tmp_path)
    jax.tree.map(assert_array_equal, load(tmp_path).model, whole)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no part-1\.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        (GPT2_CONFIG | {"model_type": "bart"}, GPT2, "model_type 'bart'"),
        (GPT2_CONFIG | {"activation_function": "mish"}, GPT2, "activation_function = 'mish'"),
        (GPT2_CONFIG | {"scale_attn_by_inverse_layer_idx": True}, GPT2, "scale_attn_by_inverse_layer_idx = True"),
        (GPT2_CONFIG | {"add_cross_attention": True}, GPT2, "add_cross_attention = True"),
        (GPT2_CONFIG | {"n_embd": "16"}, GPT2, "n_embd = '16', but a whole number"),
        (GPT2_CONFIG | {"n_layer": 3}, GPT2, r"lacks 12 tensors.*h\.2\."),
        (GPT2_CONFIG | {"n_layer": 1}, GPT2, r"12 unexpected tensors, such as h\.1\."),
        (GPT2_CONFIG | {"n_positions": 64}, GPT2, r"wpe\.weight gives float32\[32, 16\]"),
        (GPT2_CONFIG, GPT2 | {"adapter": np.zeros(1)}, "unexpected tensors, such as adapter"),
        (GPT2_CONFIG, GPT2 | {"ln_f.bias": np.zeros(16, np.int8)}, r"ln_f\.bias gives int8\[16\]"),
        (T5_CONFIG | {"feed_forward_proj": "mish"}, T5, "feed_forward_proj = 'mish'"),
        (T5_CONFIG | {"is_encoder_decoder": False}, T5, "is_encoder_decoder = False"),
        (T5_CONFIG | {"dense_act_fn": "mish"}, T5, "dense_act_fn = 'mish'"),
        (T5_CONFIG, T5 | {T5_COPIES[1]: -T5["shared.weight"]}, r"shared\.weight and decoder\.embed_tokens.* differ"),
        (T5_CONFIG, FLAN, r"lacks 5 tensors.*DenseReluDense\.wi\.weight"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, config, tensors, cause):
    with pytest.raises(InputError, match=cause):
        load(write_model(tmp_path, config, tensors))


@pytest.mark.parametrize(
    ("filename", "content", "cause"),
    [
        ("config.json", "{", r"config\.json is not valid JSON"),
        ("config.json", "[]", r"config\.json must hold a JSON object"),
        ("generation_config.json", '{"eos_token_id": "1"}', r"generation_config\.json has eos_token_id = '1'"),
        ("added_tokens.json", '{"x": "1"}', r"added_tokens\.json has x = '1'"),
        ("model.safetensors", "cut short", r"model\.safetensors is damaged"),
        ("model.safetensors", None, "pickled weights are not read"),
        ("tokenizer.json", "{}", "the tokenizer of .* is damaged"),
        ("tokenizer.json", None, r"has no tokenizer\.json, spiece\.model or vocab\.json"),
    ],
)
def test_a_damaged_or_missing_file_is_named(tmp_path, filename, content, cause):
    path = write_model(tmp_path, GPT2_CONFIG, GPT2) / filename
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_text(content)
    with pytest.raises(InputError, match=cause):
        load(tmp_path)


def test_a_tokenizer_larger_than_the_embeddings_is_refused(tmp_path):
    with pytest.raises(InputError, match="tokenizer of 20 tokens, but embeds only 19"):
        load(write_model(tmp_path, GPT2_CONFIG, GPT2, words=[*WORDS, "extra"]))


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    write_model(tmp_path, GPT2_CONFIG, GPT2)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match=r"need safetensors: install .*\[pretrained\]"):
        load(tmp_path)


@pytest.mark.parametrize(("tokens", "cause"), [(40, "line 2 is longer than .* 32 tokens"), (32, "line 2 fills")])
def test_input_that_leaves_no_room_to_write_is_refused(tmp_path, tokens, cause):
    with pytest.raises(InputError, match=cause):
        load(write_model(tmp_path, GPT2_CONFIG, GPT2)).complete(["a", "a " * tokens])


def test_only_settings_that_add_no_parameter_apply(tmp_path):
    write_model(tmp_path, T5_CONFIG, T5)
    source = Sequences.pad([[3, 4, 5, 6]])
    observe = jax.jit(probes.observe(lambda model: model(source, source)))
    flat = observe(load(tmp_path, {"model.attention.normalizer": "uniform"}).model)[1]
    assert_allclose(flat["decoder.blocks.0.cross_attention"]["effective_keys"], 4, rtol=1e-5)
    with pytest.raises(InputError, match="add the parameter"):
        load(tmp_path, {"model.attention.qk_norm": True})


def test_no_pytorch_is_needed_and_no_network_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_model(tmp_path, T5_CONFIG, T5)
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); from attention_jax.loading import load;"
        f"print(load({str(tmp_path)!r}).model.vocab_size); load('example/not-cached')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "19"
    assert "is not cached" in result.stderr.splitlines()[-1]
