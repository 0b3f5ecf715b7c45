"""Tiny models in folders, written without PyTorch."""

import json

import safetensors.numpy
import tokenizers

from tests.models.pretrained import reference

# As in the published files, an option that has its default is left out.
T5_CONFIG = {
    "model_type": "t5",
    "vocab_size": reference.VOCABULARY,
    "d_model": reference.WIDTH,
    "d_kv": reference.T5_HEAD,
    "d_ff": reference.HIDDEN,
    "num_heads": reference.HEADS,
    "num_layers": reference.T5_LAYERS["encoder"],
    "num_decoder_layers": reference.T5_LAYERS["decoder"],
    "relative_attention_num_buckets": reference.BUCKETS,
    "relative_attention_max_distance": reference.MAX_DISTANCE,
}
FLAN_CONFIG = T5_CONFIG | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
GPT2_CONFIG = {
    "model_type": "gpt2",
    "vocab_size": reference.VOCABULARY,
    "n_embd": reference.WIDTH,
    "n_head": reference.HEADS,
    "n_layer": reference.GPT2_LAYERS,
    "n_positions": reference.GPT2_POSITIONS,
    "eos_token_id": 1,
}
T5, FLAN, GPT2 = reference.t5_tensors(flan=False), reference.t5_tensors(flan=True), reference.gpt2_tensors()
WORDS = ["<pad>", "</s>", "<unk>", *"abcdefghijklmnop"]


def write_model(folder, config, tensors, *, words=WORDS):
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
