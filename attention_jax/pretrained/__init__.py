"""T5, GPT-2 and their same-architecture relatives, read from safetensors into our Transformer."""

import dataclasses
from collections.abc import Callable

from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from attention_jax.nn import AttentionSpec
from attention_jax.pretrained import gpt2, t5
from attention_jax.pretrained.files import ModelFiles
from attention_jax.pretrained.tokenizers import read_tokenizer
from attention_jax.pretrained.weights import fill_model

_ARCHITECTURES = {"t5": t5.describe, "gpt2": gpt2.describe}


def load(name: str, respecify: Callable[[AttentionSpec], AttentionSpec]) -> Translator:
    """Opens the model in a folder or on the hub. `respecify` applies the user's changes to its attention settings."""
    files = ModelFiles(name)
    raw = files.read_json("config.json")
    if raw.get("model_type") not in _ARCHITECTURES:
        raise InputError(f"{name} has model_type {raw.get('model_type')!r}; only 't5' and 'gpt2' are supported")
    tensors = files.read_tensors()
    blueprint = _ARCHITECTURES[raw["model_type"]](raw, tensors)
    config = dataclasses.replace(blueprint.config, attention=respecify(blueprint.config.attention))
    model = fill_model(name, blueprint._replace(config=config), tensors)
    tokenizer = read_tokenizer(files, blueprint.start_id, blueprint.end_id, blueprint.vocab_size)
    return Translator(model, tokenizer, blueprint.max_length, truncate=False)
