"""T5 and Flan-T5 (Raffel et al. 2020; Chung et al. 2022) as a config and a table of tensor names."""

from attention_jax._models.pretrained.options import ACTIVATIONS, Options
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
from attention_jax.nn import AttentionSpec

# Each `feed_forward_proj` as a `dense_act_fn`, and whether the layer is gated.
_MLPS = (
    {name: (name, False) for name in ACTIVATIONS}
    | {f"gated-{name}": (name, True) for name in ACTIVATIONS}
    | {"gated-gelu": ("gelu_new", True)}
)
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_UNUSED = r".*(en|de)coder\.embed_tokens\.weight|lm_head\.weight|.*EncDecAttention\.relative_attention_bias\.weight"


def describe(options: Options, tensors: Tensors) -> Blueprint:
    """Translates T5's config.json into our config and a table of its tensors."""
    options.accept_aliases(
        hidden_size="d_model", num_attention_heads="num_heads", num_hidden_layers="num_layers", head_dim="d_kv"
    )
    activation, gated = options.choice("feed_forward_proj", "relu", _MLPS)
    tied = options.flag("tie_word_embeddings", True)
    layers = options.whole_number("num_layers", 6)
    config = ModelConfig(
        # T5 does not divide by √H: that factor is part of its initial W_Q.
        attention=AttentionSpec(scorer="dot"),
        width=options.whole_number("d_model", 512),
        encoder_layers=layers,
        decoder_layers=options.whole_number("num_decoder_layers", layers),
        num_heads=options.whole_number("num_heads", 8),
        head_dim=options.whole_number("d_kv", 64),
        mlp_dim=options.whole_number("d_ff", 2048),
        activation=options.choice("dense_act_fn", activation, ACTIVATIONS),
        gated_mlp=options.flag("is_gated_act", gated),
        norm="rms",
        norm_epsilon=options.number("layer_norm_epsilon", 1e-6),
        positions="t5",
        relative_buckets=options.whole_number("relative_attention_num_buckets", 32),
        relative_max_distance=options.whole_number("relative_attention_max_distance", 128),
        scale_embeddings=False,
        # Newer files call every model tied, and say separately whether the output is scaled.
        scale_output=options.flag("scale_decoder_outputs", tied),
    )
    vocab_size = options.whole_number("vocab_size", 32_128)
    length = options.whole_number("n_positions", 512)
    return Blueprint(config, vocab_size, length, _table(config, tensors, tied=tied), _UNUSED)


def _table(config: ModelConfig, tensors: Tensors, *, tied: bool) -> WeightTable:
    prefix = tensors.prefix("transformer.")
    table = token_tables(tensors, [prefix + name for name in _EMBEDDINGS], "lm_head.weight", tied=tied)
    attention = {"query": "q", "key": "k", "value": "v", "out": "o"}
    mlp = {"up": "wi_0", "linear": "wi_1", "down": "wo"} if config.gated_mlp else {"up": "wi", "down": "wo"}
    for stack, layers in (("encoder", config.encoder_layers), ("decoder", config.decoder_layers)):
        table[f"{stack}.final_norm.scale"] = Source(f"{prefix}{stack}.final_layer_norm.weight")
        # The first block's table serves all blocks.
        table[f"{stack}.position_table"] = Source(
            f"{prefix}{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        )
        branches = [("self_attention", "SelfAttention", attention), ("mlp", "DenseReluDense", mlp)]
        if stack == "decoder":
            branches.insert(1, ("cross_attention", "EncDecAttention", attention))
        for block in range(layers):
            for index, (branch, stored_branch, projections) in enumerate(branches):
                ours = f"{stack}.blocks.{block}."
                theirs = f"{prefix}{stack}.block.{block}.layer.{index}."
                table |= norm_layers(ours, theirs, {f"{branch}_norm": "layer_norm"}, bias=False)
                table |= dense_layers(f"{ours}{branch}.", f"{theirs}{stored_branch}.", projections, bias=False)
    return table
