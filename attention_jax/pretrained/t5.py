"""T5 and Flan-T5 (Raffel et al. 2020; Chung et al. 2022) as a config and a table of tensor names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from attention_jax.models import ModelConfig
from attention_jax.nn import AttentionSpec
from attention_jax.pretrained.weights import Blueprint, Source, supported, whole_number

# Each `feed_forward_proj` as our activation, and whether the layer is gated.
_MLPS = {
    "relu": ("relu", False),
    "gated-gelu": ("gelu", True),
    "gated-relu": ("relu", True),
    "gated-silu": ("silu", True),
}
_UNUSED = r"(en|de)coder\.embed_tokens\.weight|lm_head\.weight|.*EncDecAttention\.relative_attention_bias\.weight"


def describe(raw: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Blueprint:
    """Translates T5's config.json, `raw`, into our config and a table of its tensors."""
    activation, gated = supported(raw, "feed_forward_proj", "relu", _MLPS)
    supported(raw, "is_encoder_decoder", True, {True: True})
    tied = raw.get("tie_word_embeddings", True)
    # Newer files call every model tied, and say separately whether the output is scaled.
    has_own_head = "lm_head.weight" in tensors and not np.array_equal(
        tensors["lm_head.weight"], tensors.get("shared.weight", ())
    )
    layers = whole_number(raw, "num_layers", 6)
    config = ModelConfig(
        # T5 does not divide by √H: that factor is part of its initial W_Q.
        attention=AttentionSpec(scorer="dot"),
        width=whole_number(raw, "d_model", 512),
        encoder_layers=layers,
        decoder_layers=whole_number(raw, "num_decoder_layers", layers),
        num_heads=whole_number(raw, "num_heads", 8),
        head_dim=whole_number(raw, "d_kv", 64),
        mlp_dim=whole_number(raw, "d_ff", 2048),
        activation=activation,
        gated_mlp=gated,
        norm="rms",
        norm_epsilon=raw.get("layer_norm_epsilon", 1e-6),
        positions="t5",
        relative_buckets=whole_number(raw, "relative_attention_num_buckets", 32),
        relative_max_distance=whole_number(raw, "relative_attention_max_distance", 128),
        tie_embeddings=tied and not has_own_head,
        scale_embeddings=False,
        scale_output=raw.get("scale_decoder_outputs", tied),
    )
    return Blueprint(
        config,
        vocab_size=whole_number(raw, "vocab_size", 32128),
        max_length=whole_number(raw, "n_positions", 512),
        start_id=whole_number(raw, "decoder_start_token_id", 0),
        end_id=whole_number(raw, "eos_token_id", 1),
        table=_table(config),
        unused=_UNUSED,
    )


def _table(config: ModelConfig) -> dict[str, Source]:
    """T5 stores its kernels as [outputs, inputs], so each is transposed."""
    table = {"embedding": Source("shared.weight")}
    if not config.tie_embeddings:
        table["unembedding"] = Source("lm_head.weight")
    attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
    mlp = {"up": "wi_0", "linear": "wi_1", "down": "wo"} if config.gated_mlp else {"up": "wi", "down": "wo"}
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        table[f"{stack}.final_norm.scale"] = Source(f"{stack}.final_layer_norm.weight")
        # The first block's table serves all blocks.
        table[f"{stack}.position_table"] = Source(
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        )
        branches = [("self_attention", "SelfAttention", attention), ("mlp", "DenseReluDense", mlp)]
        if stack == "decoder":
            branches.insert(1, ("cross_attention", "EncDecAttention", attention))
        for block in range(layers):
            for index, (branch, stored_branch, projections) in enumerate(branches):
                ours = f"{stack}.blocks.{block}.{branch}"
                theirs = f"{stack}.block.{block}.layer.{index}"
                table[f"{ours}_norm.scale"] = Source(f"{theirs}.layer_norm.weight")
                for projection, stored in projections.items():
                    table[f"{ours}.{projection}.kernel"] = Source(
                        f"{theirs}.{stored_branch}.{stored}.weight", np.transpose
                    )
    return table
