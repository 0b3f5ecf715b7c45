"""Every architecture against transformers: tiny random models, and the real weights."""

import json
import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from attention_jax import analysis, probes
from attention_jax._cli.main import main
from attention_jax._models.pretrained.files import ModelFiles
from attention_jax.errors import InputError
from attention_jax.loading import load
from attention_jax.nn import Sequences
from tests.models.pretrained.availability import require_model

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SENTENCES = ["translate English to French: The agreement was signed in August 1992.", "A  café, ½ </s> 猫 ok "]
WORDS = ["</s>", "<pad>", "<unk>", *SENTENCES[0].split(), "A", "ok"]
T5 = {"d_model": 16, "d_kv": 6, "d_ff": 20, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6, "decoder_start_token_id": 1}
SIZES = {"hidden_size": 32, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 32}
GROUPED = SIZES | {"num_key_value_heads": 2}
ONE_LAYER = {"num_hidden_layers": 1}
# The wavelengths are 6.3, 16.7, 44 and 118: one below the ramp, one on it, and two above it.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
LLAMA3 |= {"original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}
SEQ2SEQ, CAUSAL, MASKED = "AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModelForMaskedLM"
# Each model's class in transformers, its type, and its options.
TINY = {
    "t5": (SEQ2SEQ, "t5", T5),
    "flan": (SEQ2SEQ, "t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2": (CAUSAL, "gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}),
    "llama": (CAUSAL, "llama", GROUPED | {"rope_parameters": LLAMA3, "rms_norm_eps": 1e-2, "head_dim": 8}),
    "mistral": (CAUSAL, "mistral", GROUPED | {"sliding_window": 4, "head_dim": 6}),
    "qwen3": (CAUSAL, "qwen3", GROUPED | {"head_dim": 6, "tie_word_embeddings": True}),
    "neox": (CAUSAL, "gpt_neox", SIZES | {"rotary_pct": 0.5, "rotary_emb_base": 70, "layer_norm_eps": 1e-2}),
    "bert": (MASKED, "bert", SIZES | {"layer_norm_eps": 1e-2}),
    "roberta": (MASKED, "roberta", SIZES | {"type_vocab_size": 1}),
}
# These change only the full pass, so their decoding is not compared.
VARIANTS = {
    "t5 with dense_act_fn": (SEQ2SEQ, "t5", T5 | {"num_layers": 1, "dense_act_fn": "silu"}),
    "llama with biases": (CAUSAL, "llama", SIZES | ONE_LAYER | {"attention_bias": True, "rope_parameters": LINEAR}),
    "llama with mlp_bias": (CAUSAL, "llama", SIZES | ONE_LAYER | {"mlp_bias": True, "hidden_act": "gelu"}),
    "qwen2": (CAUSAL, "qwen2", GROUPED | ONE_LAYER | {"sliding_window": 3}),
    "qwen2 with a window": (CAUSAL, "qwen2", GROUPED | ONE_LAYER | SLIDING),
    "neox in series": (
        CAUSAL,
        "gpt_neox",
        SIZES | ONE_LAYER | {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True},
    ),
    "bert untied": (MASKED, "bert", SIZES | ONE_LAYER | {"tie_word_embeddings": False, "hidden_act": "relu"}),
    "bert with no head": ("AutoModel", "bert", SIZES | ONE_LAYER),
    "roberta classifier": ("AutoModelForSequenceClassification", "xlm-roberta", SIZES | ONE_LAYER),
    "gpt2 classifier": ("AutoModelForSequenceClassification", "gpt2", TINY["gpt2"][2]),
    "neox tagger": ("AutoModelForTokenClassification", "gpt_neox", SIZES | ONE_LAYER),
    "llama for questions": ("AutoModelForQuestionAnswering", "llama", SIZES | ONE_LAYER),
    "qwen3 with no head": ("AutoModel", "qwen3", GROUPED | ONE_LAYER),
    "t5 classifier": ("AutoModelForSequenceClassification", "t5", T5 | {"tie_word_embeddings": False}),
}
# Each model with its tolerances for logits and for attention weights.
REAL = [
    ("google-t5/t5-small", 1e-3, 1e-4),
    ("google/flan-t5-small", 1e-3, 1e-4),
    ("openai-community/gpt2", 1e-3, 1e-4),
    ("HuggingFaceTB/SmolLM2-135M", 1e-3, 1e-4),
    # Its logits pass 1,000, and its scores are so large that rounding moves transformers' own results as far.
    ("EleutherAI/pythia-70m", 5e-2, 2e-2),
    ("google-bert/bert-base-uncased", 1e-3, 1e-4),
    ("FacebookAI/roberta-base", 1e-3, 1e-4),
]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model by its name, and saves the model there on first use."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    root = tmp_path_factory.mktemp("tiny")

    def folder(name):
        if not (root / name).exists():
            auto, kind, options = (TINY | VARIANTS)[name]
            torch.manual_seed(0)
            ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
            config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **ids, **options)
            model = getattr(transformers, auto).from_config(config)
            for parameter in model.parameters():  # Gains of 1 and biases of 0 would hide mistakes.
                parameter.data += 0.2 * torch.randn_like(parameter)
            model.save_pretrained(root / name)
            backend.save(str(root / name / "tokenizer.json"))
        return root / name

    return folder


def load_theirs(name, config):
    auto = CAUSAL if config.is_decoder_only else MASKED if config.is_encoder_only else SEQ2SEQ
    if not config.has_output_layer:
        saved_as = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
        return saved_as.from_pretrained(name, attn_implementation="eager").base_model.eval().requires_grad_(False)
    auto = getattr(transformers, auto)
    return auto.from_pretrained(name, attn_implementation="eager", dtype=torch.float32).eval().requires_grad_(False)


@jax.jit
def outputs_and_maps(model, source, inputs):
    """A model with no output layer gives its last hidden states."""
    return probes.attention_maps(lambda m: (m if m.config.has_output_layer else m.features)(source, inputs))(model)


def differences(loaded, theirs):
    """Returns the largest difference in a logit and in an attention weight, over the real tokens of a padded batch."""
    config = loaded.model.config
    ids = loaded.tokenizer.encode(SENTENCES)
    source = None if config.is_decoder_only else Sequences.pad(ids)
    inputs = None if config.is_encoder_only else Sequences.pad(ids if source is None else ids[::-1])
    sides = [side for side in (source, inputs) if side is not None]
    arguments = {}
    for prefix, side in zip(("", "decoder_"), sides, strict=False):
        arguments[f"{prefix}input_ids"] = torch.tensor(side.ids).long()
        arguments[f"{prefix}attention_mask"] = torch.tensor(side.is_real).long()
    expected = theirs(**arguments, output_attentions=True)
    outputs, maps = jax.device_get(outputs_and_maps(loaded.model, source, inputs))
    assert len(maps) == config.encoder_layers + config.decoder_layers * len(sides)
    in_weights = []
    for site, weights in maps.items():
        stack, _, layer, branch = site.split(".")
        kind = "attentions" if len(sides) == 1 else "cross_attentions" if "cross" in branch else f"{stack}_attentions"
        real = (source if stack == "encoder" else inputs).is_real
        in_weights.append(np.abs(weights - expected[kind][int(layer)].numpy()).swapaxes(1, 2)[real].max())
    return np.abs(outputs - expected[0].numpy())[sides[-1].is_real].max(), np.max(in_weights)


def assert_same_greedy_output(loaded, theirs, *, tolerance):
    """The scores come from our cache, and are compared with transformers' pass over the whole text."""
    alone = loaded.model.config.is_decoder_only
    results = loaded.n_best(SENTENCES, 1, beam=1, max_tokens=12)
    for ids, (found,) in zip(loaded.tokenizer.encode(SENTENCES), results, strict=True):
        prompt = torch.tensor([ids])
        whole = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
        assert found.ids == whole[0, len(ids) if alone else 1 :].tolist()
        logits = (theirs(whole) if alone else theirs(prompt, decoder_input_ids=whole)).logits[0]
        chosen = logits.log_softmax(-1)[-len(found.ids) - 1 : -1].max(-1).values
        assert found.score == pytest.approx(chosen.mean().item(), abs=tolerance)


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", TINY | VARIANTS)
def test_tiny_random_models(tiny, name):
    loaded = load(tiny(name))
    theirs = load_theirs(tiny(name), loaded.model.config)
    logits, weights = differences(loaded, theirs)
    assert logits < 5e-5
    assert weights < 1e-5
    if name in TINY and not loaded.model.config.is_encoder_only:
        assert_same_greedy_output(loaded, theirs, tolerance=5e-5)


@pytest.mark.long
@pytest.mark.parametrize(("name", "logit_tolerance", "weight_tolerance"), REAL)
def test_real_weights(name, logit_tolerance, weight_tolerance):
    reference = transformers.AutoTokenizer.from_pretrained(require_model(name))
    if "SmolLM2" in name:
        # AutoTokenizer rebuilds this tokenizer as GPT-2's, without the file's rule that sets each digit apart.
        reference = transformers.PreTrainedTokenizerFast(tokenizer_file=str(ModelFiles(name).find("tokenizer.json")))
    loaded = load(name)
    assert loaded.tokenizer.encode(SENTENCES) == reference(SENTENCES).input_ids
    theirs = load_theirs(name, loaded.model.config)
    logits, weights = differences(loaded, theirs)
    print(f"{name}: logits {logits:.0e}, attention weights {weights:.0e}")
    assert logits < logit_tolerance
    assert weights < weight_tolerance
    if not loaded.model.config.is_encoder_only:
        assert_same_greedy_output(loaded, theirs, tolerance=logit_tolerance)


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("llama", {"rope_theta": 50, "rope_scaling": {key: LLAMA3[key] for key in LLAMA3.keys() - {"rope_theta"}}}),
        ("llama with biases", {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("neox", {"rotary_pct": 0.5, "rotary_emb_base": 70, "rope_scaling": None}),
        ("qwen2 with a window", {}),
    ],
)
def test_a_config_of_transformers_4_means_the_same(tiny, tmp_path, name, older):
    folder = shutil.copytree(tiny(name), tmp_path / "older")
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("rope_parameters", "layer_types")}
    (folder / "config.json").write_text(json.dumps(config | older))
    assert load(folder).model.config == load(tiny(name)).model.config


def test_bfloat16_weights_keep_their_bits(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "half")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    theirs.save_pretrained(folder)
    half = load(folder, dtype="bfloat16")
    assert {x.dtype.name for x in jax.tree.leaves(half.model)} == {"bfloat16"}
    assert_array_equal(half.model.embedding[...].astype("float32"), theirs.model.embed_tokens.weight.detach().float())
    logits, weights = differences(half, load_theirs(folder, half.model.config))
    assert logits < 0.1
    assert weights < 0.05
    with pytest.raises(InputError, match="unknown dtype 'int8'"):
        load(folder, dtype="int8")


@pytest.mark.parametrize(("name", "kind"), [("bert", "encoder"), ("llama", "decoder")])
def test_inspect_writes_the_weights_of_transformers(tiny, tmp_path, name, kind):
    flags = [f"--model={tiny(name)}", "--text=A ok in August", "--dtype=bfloat16", f"--arrays={tmp_path}/maps.npz"]
    assert main(["inspect", *flags, f"--output={tmp_path}/maps.html"]) == 0
    theirs = load_theirs(tiny(name), load(tiny(name)).model.config)
    expected = theirs(torch.tensor([[WORDS.index(x) for x in ("A", "ok", "in", "August")]]), output_attentions=True)
    with np.load(tmp_path / "maps.npz") as arrays:
        assert_allclose(arrays[kind], torch.cat(expected.attentions), atol=0.05)


def test_importance_in_an_encoder_is_what_pytorch_gives(tiny):
    bert = load(tiny("bert"))
    theirs = load_theirs(tiny("bert"), bert.model.config)
    (trace,) = analysis.trace(bert, ["A ok in August"])
    found = analysis.importance(bert.model, trace)
    embedded = theirs.get_input_embeddings()(torch.tensor([trace.source_ids])).requires_grad_()
    whole = theirs(inputs_embeds=embedded).logits[0].log_softmax(-1)
    (gradient,) = torch.autograd.grad(whole[2].max(), embedded)
    assert_allclose(found["gradient"][2], gradient[0].norm(dim=-1), rtol=1e-3)
    without = theirs(inputs_embeds=embedded, attention_mask=torch.tensor([[1, 0, 1, 1]])).logits[0].softmax(-1)
    assert_allclose(found["leave_one_out"][:, 1], (whole.exp() - without).detach().abs().sum(-1) / 2, atol=1e-5)
    with pytest.raises(InputError, match="reads no target"):
        analysis.trace(bert, ["A"], ["ok"])
