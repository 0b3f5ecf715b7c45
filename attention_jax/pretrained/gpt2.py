"""GPT-2 (Radford et al. 2019) as a config and a table of tensor names."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from attention_jax.models import ModelConfig
from attention_jax.nn import AttentionSpec
from attention_jax.pretrained.weights import Blueprint, Source, supported, whole_number

_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "silu": "silu"}
# `attn.bias` and `attn.masked_bias` are a stored causal mask and its fill value. A tied `lm_head` is a copy.
_UNUSED = r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"
_NORMS = {"self_attention_norm": "ln_1", "mlp_norm": "ln_2"}
_PROJECTIONS = {"self_attention.out": "attn.c_proj", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}


def describe(raw: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Blueprint:
    """Translates GPT-2's config.json, `raw`, into our config and a table of its tensors."""
    for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        supported(raw, option, False, {False: False})
    width = whole_number(raw, "n_embd", 768)
    length = whole_number(raw, "n_positions", 1024)
    config = ModelConfig(
        attention=AttentionSpec(scorer=supported(raw, "scale_attn_weights", True, {True: "scaled_dot", False: "dot"})),
        width=width,
        encoder_layers=0,
        decoder_layers=whole_number(raw, "n_layer", 12),
        num_heads=whole_number(raw, "n_head", 12),
        mlp_dim=whole_number(raw, "n_inner", 4 * width),
        activation=supported(raw, "activation_function", "gelu_new", _ACTIVATIONS),
        norm_epsilon=raw.get("layer_norm_epsilon", 1e-5),
        use_bias=True,
        positions="learned",
        max_positions=length,
        tie_embeddings=raw.get("tie_word_embeddings", True),
        scale_embeddings=False,
    )
    end_id = whole_number(raw, "eos_token_id", 50256)
    # Some files put this prefix before the name of every tensor but the output layer's.
    prefix = "transformer." if any(name.startswith("transformer.") for name in tensors) else ""
    return Blueprint(
        config,
        vocab_size=whole_number(raw, "vocab_size", 50257),
        max_length=length,
        start_id=end_id,
        end_id=end_id,
        table=_table(config, prefix),
        unused=_UNUSED,
    )


def _table(config: ModelConfig, prefix: str) -> dict[str, Source]:
    """GPT-2 stores its kernels as [inputs, outputs], as we do, so none is transposed."""
    table = {"embedding": Source(f"{prefix}wte.weight"), "decoder.position_table": Source(f"{prefix}wpe.weight")}
    if not config.tie_embeddings:
        table["unembedding"] = Source("lm_head.weight")

    def add_layer(ours: str, weight: str, theirs: str, convert: Any = np.asarray) -> None:
        table[f"decoder.{ours}.{weight}"] = Source(f"{prefix}{theirs}.weight", convert)
        table[f"decoder.{ours}.bias"] = Source(f"{prefix}{theirs}.bias", convert)

    add_layer("final_norm", "scale", "ln_f")
    for block in range(config.decoder_layers):
        for weight, names in (("scale", _NORMS), ("kernel", _PROJECTIONS)):
            for ours, theirs in names.items():
                add_layer(f"blocks.{block}.{ours}", weight, f"h.{block}.{theirs}")
        for index, ours in enumerate(("query", "key", "value")):
            take_part = functools.partial(_third_of, index)
            add_layer(f"blocks.{block}.self_attention.{ours}", "kernel", f"h.{block}.attn.c_attn", take_part)
    return table


def _third_of(index: int, fused: np.ndarray) -> np.ndarray:
    """`c_attn` holds the projections of the query, the key and the value side by side."""
    return np.array_split(fused, 3, axis=-1)[index]
