"""GPT-NeoX (Black et al. 2022), the architecture of Pythia, as a config and a table of tensor names."""

import functools

import numpy as np

from attention_jax._models.pretrained.options import ACTIVATIONS, Options
from attention_jax._models.pretrained.rotary import read_rotary
from attention_jax._models.pretrained.tensors import Tensors
from attention_jax._models.pretrained.weights import (
    Blueprint,
    Source,
    WeightTable,
    dense_layers,
    norm_layers,
    token_tables,
)
from attention_jax.models import ModelConfig

# `attention.bias` and `attention.masked_bias` are a stored causal mask and its fill value.
_UNUSED = r"(embed_out|lm_head)\.weight|.*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)"
_NORMS = {"self_attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_MLP = {"mlp.up": "mlp.dense_h_to_4h", "mlp.down": "mlp.dense_4h_to_h"}


def describe(options: Options, tensors: Tensors) -> Blueprint:
    """Translates GPT-NeoX's config.json into our config and a table of its tensors."""
    length = options.whole_number("max_position_embeddings", 2048)
    # Files of transformers 4 may repeat these two options under their newer names.
    base = options.number("rotary_emb_base", options.number("rope_theta", 10_000))
    fraction = options.number("rotary_pct", options.number("partial_rotary_factor", 0.25))
    config = ModelConfig(
        width=options.whole_number("hidden_size", 6144),
        encoder_layers=0,
        decoder_layers=options.whole_number("num_hidden_layers", 44),
        num_heads=options.whole_number("num_attention_heads", 64),
        mlp_dim=options.whole_number("intermediate_size", 24_576),
        activation=options.choice("hidden_act", "gelu", ACTIVATIONS),
        norm_epsilon=options.number("layer_norm_eps", 1e-5),
        parallel_residual=options.flag("use_parallel_residual", True),
        use_bias=True,
        scale_embeddings=False,
        **read_rotary(options, base=base, fraction=fraction, max_length=length),
    )
    vocab_size = options.whole_number("vocab_size", 50_432)
    tied = options.flag("tie_word_embeddings", False)
    table = _table(config, tensors, attention_bias=options.flag("attention_bias", True), tied=tied)
    return Blueprint(config, vocab_size, length, table, _UNUSED)


def _table(config: ModelConfig, tensors: Tensors, *, attention_bias: bool, tied: bool) -> WeightTable:
    prefix = tensors.prefix("gpt_neox.")
    head = tensors.first_of("embed_out.weight", "lm_head.weight")
    table = token_tables(tensors, [f"{prefix}embed_in.weight"], head, tied=tied)
    table |= norm_layers("decoder.", prefix, {"final_norm": "final_layer_norm"}, bias=True)
    for block in range(config.decoder_layers):
        ours = f"decoder.blocks.{block}."
        theirs = f"{prefix}layers.{block}."
        table |= norm_layers(ours, theirs, _NORMS, bias=True)
        table |= dense_layers(ours, theirs, _MLP, bias=True)
        table |= dense_layers(ours, theirs, {"self_attention.out": "attention.dense"}, bias=attention_bias)
        fused = f"{theirs}attention.query_key_value"
        for index, projection in enumerate(("query", "key", "value")):
            take_part = functools.partial(_part_of_each_head, index, config.num_heads)
            layer = f"{ours}self_attention.{projection}"
            table[f"{layer}.kernel"] = Source(f"{fused}.weight", convert=take_part)
            table[f"{layer}.bias"] = Source(f"{fused}.bias", convert=take_part) if attention_bias else Source()
    return table


def _part_of_each_head(index: int, heads: int, fused: np.ndarray) -> np.ndarray:
    """The first axis of `query_key_value` holds one head's query, key and value, and then the next head's."""
    inputs = fused.shape[1:]
    return fused.reshape(heads, 3, -1, *inputs)[:, index].reshape(-1, *inputs).T
