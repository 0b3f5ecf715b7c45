"""Our T5 and GPT-2 against transformers: tiny random models always, and the real weights where the hub answers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from attention_jax import probes
from attention_jax.loading import load
from attention_jax.nn import Sequences

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SENTENCES = ["translate English to French: The agreement was signed in August 1992.", "A  café, ½ </s> 猫 ok "]
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 20, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6, "decoder_start_token_id": 0}
TINY = {
    "t5": ("t5", T5),
    "flan": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "bos_token_id": 1}),
}
REAL = ["google-t5/t5-small", "google/flan-t5-small", "openai-community/gpt2"]


def auto_model(is_decoder_only):
    return transformers.AutoModelForCausalLM if is_decoder_only else transformers.AutoModelForSeq2SeqLM


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    words = ["<pad>", "</s>", "<unk>", *SENTENCES[0].split(), "A", "ok"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer, root = tokenizers.pre_tokenizers.WhitespaceSplit(), tmp_path_factory.mktemp("tiny")
    for name, (kind, options) in TINY.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, vocab_size=len(words), eos_token_id=1, **options)
        model = auto_model(kind == "gpt2").from_config(config)
        for parameter in model.parameters():  # Gains of 1 and biases of 0 would hide mistakes.
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained(root / name)
        backend.save(str(root / name / "tokenizer.json"))
    return root


def assert_parity(translator, name):
    alone = translator.model.config.is_decoder_only
    theirs = auto_model(alone).from_pretrained(name, attn_implementation="eager").eval().requires_grad_(False)
    ids = translator.tokenizer.encode(SENTENCES)
    source, inputs = None if alone else Sequences.pad(ids), Sequences.pad(ids if alone else ids[::-1])
    arguments = {}
    for prefix, side in {"": inputs}.items() if alone else {"": source, "decoder_": inputs}.items():
        arguments[f"{prefix}input_ids"] = torch.tensor(side.ids).long()
        arguments[f"{prefix}attention_mask"] = torch.tensor(side.is_real).long()
    expected = theirs(**arguments, output_attentions=True)
    logits, maps = jax.jit(probes.attention_maps(lambda model: model(source, inputs)))(translator.model)
    assert_allclose(logits[inputs.is_real], expected.logits.numpy()[inputs.is_real], atol=1e-3, rtol=0)
    for site, weights in maps.items():
        stack, _, layer, branch = site.split(".")
        kind = "attentions" if alone else "cross_attentions" if "cross" in branch else f"{stack}_attentions"
        real = (source if stack == "encoder" else inputs).is_real
        ours, wanted = (np.asarray(x).swapaxes(1, 2)[real] for x in (weights, expected[kind][int(layer)]))
        assert_allclose(ours, wanted, atol=1e-4, rtol=0, err_msg=site)
    for prompt, (found,) in zip(ids, translator.n_best(SENTENCES, 1, beam=1, max_tokens=12), strict=True):
        prompt = torch.tensor([prompt])
        written = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        assert found.ids == written[0, prompt.shape[1] if alone else 1 :].tolist()


@pytest.mark.parametrize("name", TINY)
def test_tiny_random_models(tiny, name):
    assert_parity(load(tiny / name), tiny / name)


@pytest.mark.parametrize("name", REAL)
def test_real_weights(name):
    try:
        reference = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the hub does not answer")
    translator = load(name)
    assert translator.tokenizer.encode(SENTENCES) == reference(SENTENCES).input_ids
    assert_parity(translator, name)
