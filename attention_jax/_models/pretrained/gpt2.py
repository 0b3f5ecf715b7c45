"""GPT-2 (Radford et al. 2019) as a config and a table of tensor names."""

import functools

import numpy as np

from attention_jax._models.pretrained.options import ACTIVATIONS, Options
from attention_jax._models.pretrained.tensors import Tensors
from attention_jax._models.pretrained.weights import Blueprint, Source, WeightTable, norm_layers, token_tables
from attention_jax.models import ModelConfig
from attention_jax.nn import AttentionSpec

# `attn.bias` and `attn.masked_bias` are a stored causal mask and its fill value. A tied `lm_head` is a copy.
_UNUSED = r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"
_NORMS = {"self_attention_norm": "ln_1", "mlp_norm": "ln_2"}
_PROJECTIONS = {"self_attention.out": "attn.c_proj", "mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}


def describe(options: Options, tensors: Tensors) -> Blueprint:
    """Translates GPT-2's config.json into our config and a table of its tensors."""
    options.accept_aliases(
        hidden_size="n_embd",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    )
    options.forbid("scale_attn_by_inverse_layer_idx")
    width = options.whole_number("n_embd", 768)
    length = options.whole_number("n_positions", 1024)
    config = ModelConfig(
        attention=AttentionSpec(scorer="scaled_dot" if options.flag("scale_attn_weights", True) else "dot"),
        width=width,
        encoder_layers=0,
        decoder_layers=options.whole_number("n_layer", 12),
        num_heads=options.whole_number("n_head", 12),
        mlp_dim=options.whole_number("n_inner", 4 * width),
        activation=options.choice("activation_function", "gelu_new", ACTIVATIONS),
        norm_epsilon=options.number("layer_norm_epsilon", 1e-5),
        use_bias=True,
        positions="learned",
        max_positions=length,
        scale_embeddings=False,
    )
    vocab_size = options.whole_number("vocab_size", 50_257)
    table = _table(config, tensors, tied=options.flag("tie_word_embeddings", True))
    return Blueprint(config, vocab_size, length, table, _UNUSED)


def _table(config: ModelConfig, tensors: Tensors, *, tied: bool) -> WeightTable:
    """GPT-2 stores its kernels as [inputs, outputs], as we do, so none is transposed."""
    prefix = tensors.prefix("transformer.")
    table = token_tables(tensors, [f"{prefix}wte.weight"], "lm_head.weight", tied=tied)
    table["decoder.position_table"] = Source(f"{prefix}wpe.weight")
    table |= norm_layers("decoder.", prefix, {"final_norm": "ln_f"}, bias=True)
    for block in range(config.decoder_layers):
        ours = f"decoder.blocks.{block}."
        theirs = f"{prefix}h.{block}."
        table |= norm_layers(ours, theirs, _NORMS, bias=True)
        for parameter, stored in (("kernel", "weight"), ("bias", "bias")):
            for layer, stored_layer in _PROJECTIONS.items():
                table[f"{ours}{layer}.{parameter}"] = Source(f"{theirs}{stored_layer}.{stored}")
            for index, layer in enumerate(("query", "key", "value")):
                third = Source(f"{theirs}attn.c_attn.{stored}", convert=functools.partial(_third_of, index))
                table[f"{ours}self_attention.{layer}.{parameter}"] = third
    return table


def _third_of(index: int, fused: np.ndarray) -> np.ndarray:
    """`c_attn` holds the projections of the query, the key and the value side by side."""
    return np.array_split(fused, 3, axis=-1)[index]
