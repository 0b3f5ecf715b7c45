"""BERT (Devlin et al. 2019) and RoBERTa (Liu et al. 2019) as a config and a table of tensor names."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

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

# Buffers, the heads of other tasks than predicting tokens, and copies of the output layer's parameters.
_UNUSED = (
    r".*embeddings\.(position|token_type)_ids"
    r"|((bert\.|roberta\.)?pooler|cls\.seq_relationship)\..*"
    r"|(cls\.predictions|lm_head)\.(bias|decoder\.weight)"
)
_NORMS = {"self_attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"}
_PROJECTIONS = {
    "self_attention.query": "attention.self.query",
    "self_attention.key": "attention.self.key",
    "self_attention.value": "attention.self.value",
    "self_attention.out": "attention.output.dense",
    "mlp.up": "intermediate.dense",
    "mlp.down": "output.dense",
}


class _Names(NamedTuple):
    """The stored names of the encoder, of the head that predicts tokens, and of the two layers in that head."""

    encoder: str
    head: str
    dense: str
    norm: str


_BERT = _Names("bert.", "cls.predictions.", "transform.dense", "transform.LayerNorm")
_ROBERTA = _Names("roberta.", "lm_head.", "dense", "layer_norm")
# Each model type with its default vocabulary size.
FAMILY = {"bert": 30_522, "roberta": 50_265, "xlm-roberta": 30_522}


def describe(options: Options, tensors: Tensors) -> Blueprint:
    """Translates the config.json of BERT or RoBERTa into our config and a table of its tensors."""
    kind = options.get("model_type")
    options.require("position_embedding_type", "absolute")
    # Only the first type of token is used, however many there are.
    options.whole_number("type_vocab_size", 2)
    # RoBERTa counts positions from the one after its padding token's id.
    first_position = 0 if kind == "bert" else options.whole_number("pad_token_id", 1, least=0) + 1
    length = options.whole_number("max_position_embeddings", 512, least=first_position + 1) - first_position
    config = ModelConfig(
        width=options.whole_number("hidden_size", 768),
        encoder_layers=options.whole_number("num_hidden_layers", 12),
        decoder_layers=0,
        num_heads=options.whole_number("num_attention_heads", 12),
        mlp_dim=options.whole_number("intermediate_size", 3072),
        activation=options.choice("hidden_act", "gelu", ACTIVATIONS),
        norm_position="post",
        norm_epsilon=options.number("layer_norm_eps", 1e-12),
        embedding_norm=True,
        use_bias=True,
        positions="learned",
        max_positions=length,
        scale_embeddings=False,
        output_layer="none",
    )
    vocab_size = options.whole_number("vocab_size", FAMILY[kind])
    tied = options.flag("tie_word_embeddings", True)
    names = _BERT if kind == "bert" else _ROBERTA
    prefix = tensors.prefix(names.encoder)
    table = _encoder_table(config, prefix, first_position)
    embedding = f"{prefix}embeddings.word_embeddings.weight"
    if tensors.prefix(names.head):
        if kind != "bert":
            # RoBERTa's head always uses this activation, and ours uses the encoder's.
            options.require("hidden_act", "gelu")
        config = dataclasses.replace(config, output_layer="masked_lm")
        table |= token_tables(tensors, [embedding], f"{names.head}decoder.weight", tied=tied)
        table |= _head_table(tensors, names)
    else:
        table["embedding"] = Source(embedding)
    table = {parameter: _as_stored(source, tensors) for parameter, source in table.items()}
    return Blueprint(config, vocab_size, length, table, _UNUSED)


def _encoder_table(config: ModelConfig, prefix: str, first_position: int) -> WeightTable:
    table = norm_layers("encoder.", prefix, {"embedding_norm": "embeddings.LayerNorm"}, bias=True)
    table["encoder.position_table"] = Source(
        f"{prefix}embeddings.position_embeddings.weight",
        f"{prefix}embeddings.token_type_embeddings.weight",
        convert=functools.partial(_positions_with_type, first_position),
    )
    for block in range(config.encoder_layers):
        ours = f"encoder.blocks.{block}."
        theirs = f"{prefix}encoder.layer.{block}."
        table |= norm_layers(ours, theirs, _NORMS, bias=True)
        table |= dense_layers(ours, theirs, _PROJECTIONS, bias=True)
    return table


def _head_table(tensors: Tensors, names: _Names) -> WeightTable:
    table = dense_layers("head.", names.head, {"dense": names.dense}, bias=True)
    table |= norm_layers("head.", names.head, {"norm": names.norm}, bias=True)
    table["head.bias"] = Source(tensors.first_of(f"{names.head}decoder.bias", f"{names.head}bias"))
    return table


def _positions_with_type(first_position: int, positions: np.ndarray, types: np.ndarray) -> np.ndarray:
    """A single text has the first token type throughout, so that type's embedding is added to every position's."""
    return positions[first_position:].astype(np.float32) + types[0].astype(np.float32)


def _as_stored(source: Source, tensors: Tensors) -> Source:
    """The first BERT files call a norm's weight gamma, and its bias beta."""
    older = (name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in source.names)
    return Source(*map(tensors.first_of, source.names, older), convert=source.convert)
