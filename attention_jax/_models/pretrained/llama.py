"""Llama (Touvron et al. 2023) and its relatives Mistral, Qwen2 and Qwen3, as a config and a table of tensor names."""

from typing import NamedTuple

from attention_jax._models.pretrained.options import ACTIVATIONS, Options
from attention_jax._models.pretrained.rotary import read_rotary
from attention_jax._models.pretrained.tensors import Tensors
from attention_jax._models.pretrained.weights import Blueprint, WeightTable, dense_layers, norm_layers, token_tables
from attention_jax.models import ModelConfig
from attention_jax.nn import AttentionSpec

_UNUSED = r"lm_head\.weight|.*rotary_emb\.inv_freq"
_NORMS = {"self_attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_QK_NORMS = {"query_norm": "q_norm", "key_norm": "k_norm"}
_QKV = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
_MLP = {"up": "gate_proj", "linear": "up_proj", "down": "down_proj"}
_QK_NORM_EPSILON = 1e-6


class _Defaults(NamedTuple):
    """What transformers assumes of a config that does not say."""

    vocab_size: int
    mlp_dim: int
    max_length: int
    key_heads: int | None
    head_dim: int | None = None


class _Biases(NamedTuple):
    """Which projections have stored biases."""

    qkv: bool
    out: bool
    mlp: bool


FAMILY = {
    "llama": _Defaults(32_000, 11_008, 2048, None),
    "mistral": _Defaults(32_000, 14_336, 131_072, 8),
    "qwen2": _Defaults(151_936, 22_016, 32_768, 32),
    "qwen3": _Defaults(151_936, 22_016, 32_768, 32, head_dim=128),
}


def describe(options: Options, tensors: Tensors) -> Blueprint:
    """Translates the config.json of a Llama or a relative into our config and a table of its tensors."""
    kind = options.get("model_type")
    defaults = FAMILY[kind]
    width = options.whole_number("hidden_size", 4096)
    heads = options.whole_number("num_attention_heads", 32)
    layers = options.whole_number("num_hidden_layers", 32)
    length = options.whole_number("max_position_embeddings", defaults.max_length)
    # A null differs from an absent option here: it means as many key heads as query heads.
    key_heads = options.get("num_key_value_heads", defaults.key_heads) or heads
    biases = _read_biases(options, kind)
    if kind == "qwen3":
        options.require("rms_norm_eps", _QK_NORM_EPSILON)
    config = ModelConfig(
        attention=AttentionSpec(qk_norm=kind == "qwen3", window=_read_window(options, kind, layers)),
        width=width,
        encoder_layers=0,
        decoder_layers=layers,
        num_heads=heads,
        head_dim=options.whole_number("head_dim", defaults.head_dim or width // heads),
        key_heads=options.whole_number("num_key_value_heads", key_heads),
        mlp_dim=options.whole_number("intermediate_size", defaults.mlp_dim),
        activation=options.choice("hidden_act", "silu", ACTIVATIONS),
        gated_mlp=True,
        norm="rms",
        norm_epsilon=options.number("rms_norm_eps", 1e-6),
        use_bias=biases.out or biases.mlp,
        qkv_bias=biases.qkv,
        scale_embeddings=False,
        **read_rotary(options, base=options.number("rope_theta", 10_000), fraction=None, max_length=length),
    )
    vocab_size = options.whole_number("vocab_size", defaults.vocab_size)
    table = _table(config, tensors, biases, tied=options.flag("tie_word_embeddings", False))
    return Blueprint(config, vocab_size, length, table, _UNUSED)


def _read_biases(options: Options, kind: str) -> _Biases:
    if kind != "llama":
        options.forbid("mlp_bias")
    if kind == "qwen2":
        return _Biases(qkv=True, out=False, mlp=False)
    if kind == "mistral":
        options.forbid("attention_bias")
    in_attention = options.flag("attention_bias", False)
    return _Biases(qkv=in_attention, out=in_attention, mlp=options.flag("mlp_bias", False))


def _read_window(options: Options, kind: str, layers: int) -> int | None:
    """Returns how far back a query sees, which must be the same in every layer. None is no limit."""
    if kind == "llama":
        options.forbid("sliding_window", "layer_types")
        return None
    is_sliding = kind == "mistral" or options.flag("use_sliding_window", False)
    has_size = options.get("sliding_window", 4096) is not None
    # `sliding_window` counts the query's own position, and our window does not.
    window = options.whole_number("sliding_window", 4096) - 1 if is_sliding and has_size else None
    full_layers = 0 if kind == "mistral" else options.whole_number("max_window_layers", 28, least=0)
    if layer_types := options.get("layer_types"):
        if kind != "mistral" and layer_types == ["full_attention"] * layers:
            return None
        if layer_types != ["full_attention" if window is None else "sliding_attention"] * layers:
            raise options.refusal("layer_types", "all layers must have the same window")
        return window
    if window is not None and 0 < full_layers < layers:
        raise options.refusal("max_window_layers", "all layers must have the same window")
    return None if full_layers else window


def _table(config: ModelConfig, tensors: Tensors, biases: _Biases, *, tied: bool) -> WeightTable:
    # The second is that of a model for answering questions.
    prefix = tensors.prefix("model.", "transformer.")
    table = token_tables(tensors, [f"{prefix}embed_tokens.weight"], "lm_head.weight", tied=tied)
    table |= norm_layers("decoder.", prefix, {"final_norm": "norm"}, bias=False)
    for block in range(config.decoder_layers):
        ours = f"decoder.blocks.{block}."
        theirs = f"{prefix}layers.{block}."
        attention = (f"{ours}self_attention.", f"{theirs}self_attn.")
        table |= norm_layers(ours, theirs, _NORMS, bias=False)
        table |= dense_layers(*attention, _QKV, bias=biases.qkv)
        table |= dense_layers(*attention, {"out": "o_proj"}, bias=biases.out)
        table |= dense_layers(f"{ours}mlp.", f"{theirs}mlp.", _MLP, bias=biases.mlp)
        if config.attention.qk_norm:
            table |= norm_layers(*attention, _QK_NORMS, bias=False)
    return table
