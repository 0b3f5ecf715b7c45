"""A model's architecture, as frozen data."""

import dataclasses

from attention_jax.errors import InputError, check_choice, check_range
from attention_jax.nn import AttentionSpec

RECURRENT = ("rnn_none", "rnn_bahdanau", "rnn_luong")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """A model's architecture.

    The Transformer and the recurrent models ignore each other's settings, so that `architecture` can change alone.

    Attributes:
        architecture: "transformer", "rnn_none" (a fixed vector), "rnn_bahdanau" or "rnn_luong".
        attention: How every attention layer attends.
        width: The size of the residual stream, or of the recurrent state.
        encoder_layers: A Transformer with none is decoder-only, and continues its source.
        decoder_layers: At least one.
        num_heads: Query heads in each attention layer.
        dropout: On embeddings and on each layer's output.
        tie_embeddings: Use the embedding table, which source and target share, as the output layer too.
        head_dim: Transformer: the size of a head; by default width / num_heads.
        key_heads: Transformer: key and value heads, if fewer than query heads.
        mlp_dim: Transformer: the feed-forward size.
        activation: Transformer: "relu", "gelu" (its tanh form) or "silu".
        gated_mlp: Transformer: multiply the activation by a second projection (Shazeer 2020).
        norm: Transformer: "layer" or "rms".
        norm_position: Transformer: "pre" or "post".
        norm_epsilon: Transformer: added to the variance.
        use_bias: Transformer: give projections biases.
        positions: Transformer: "none", "sinusoidal", "learned", "rotary", "alibi" or "t5".
        max_positions: Transformer: rows in the "learned" table.
        relative_buckets: Transformer: buckets for "t5" positions.
        relative_max_distance: Transformer: the distance past which "t5" positions share a bucket.
        scale_embeddings: Transformer: multiply embeddings by √width.
        scale_output: Transformer: divide the last hidden state by √width.
        cell: Recurrent: "plain", "gru" or "lstm".
        embedding_dim: Recurrent: the embedding size; by default the width.
        bidirectional: Recurrent: read the source both ways, with half the width each.
        reverse_source: Recurrent: read the source backward (Sutskever et al. 2014).

    References:
        "transformer": Vaswani et al. 2017, https://arxiv.org/abs/1706.03762
        "rnn_none": Cho et al. 2014, https://arxiv.org/abs/1406.1078
        "rnn_bahdanau": Bahdanau et al. 2015, https://arxiv.org/abs/1409.0473
        "rnn_luong": Luong et al. 2015, https://arxiv.org/abs/1508.04025
        Sutskever et al. 2014, https://arxiv.org/abs/1409.3215
        Shazeer 2020, https://arxiv.org/abs/2002.05202
    """

    architecture: str = "transformer"
    _: dataclasses.KW_ONLY
    attention: AttentionSpec = dataclasses.field(default_factory=AttentionSpec)
    width: int = 128
    encoder_layers: int = 2
    decoder_layers: int = 2
    num_heads: int = 4
    dropout: float = 0.0
    tie_embeddings: bool = True

    head_dim: int | None = None
    key_heads: int | None = None
    mlp_dim: int = 256
    activation: str = "relu"
    gated_mlp: bool = False
    norm: str = "layer"
    norm_position: str = "pre"
    norm_epsilon: float = 1e-6
    use_bias: bool = False
    positions: str = "sinusoidal"
    max_positions: int = 1024
    relative_buckets: int = 32
    relative_max_distance: int = 128
    scale_embeddings: bool = True
    scale_output: bool = False

    cell: str = "gru"
    embedding_dim: int | None = None
    bidirectional: bool = True
    reverse_source: bool = False

    def __post_init__(self) -> None:
        check_choice("architecture", self.architecture, ("transformer", *RECURRENT))
        check_choice("activation", self.activation, ("relu", "gelu", "silu"))
        check_choice("norm", self.norm, ("layer", "rms"))
        check_choice("norm_position", self.norm_position, ("pre", "post"))
        check_choice("positions", self.positions, ("none", "sinusoidal", "learned", "rotary", "alibi", "t5"))
        check_choice("cell", self.cell, ("plain", "gru", "lstm"))
        check_range(self, "width head_dim mlp_dim embedding_dim max_positions", low=1, high=2**17)
        check_range(self, "decoder_layers num_heads key_heads", low=1, high=2**10)
        check_range(self, "encoder_layers", low=int(self.is_recurrent), high=2**10)
        check_range(self, "relative_buckets", low=4)
        check_range(self, "relative_max_distance", low=self.relative_buckets // 2, strict=True)
        check_range(self, "norm_epsilon", low=0, strict=True)
        check_range(self, "dropout", low=0, high=1)
        if self.width % self.num_heads and (self.is_recurrent or self.head_dim is None):
            raise InputError(f"width {self.width} must be a multiple of num_heads {self.num_heads}")
        if self.is_recurrent:
            self._check_recurrent()
        elif self.num_heads % (self.key_heads or 1):
            raise InputError(f"num_heads {self.num_heads} must be a multiple of key_heads {self.key_heads}")
        elif self.positions == "rotary" and self.head_size % 2:
            raise InputError(f"rotary positions need an even head_dim, got {self.head_size}")

    def _check_recurrent(self) -> None:
        spec = self.attention
        if self.bidirectional and self.width % 2:
            raise InputError(f"a bidirectional encoder needs an even width, got {self.width}")
        if spec.window is not None:
            raise InputError("attention.window is for self-attention; a recurrent model takes attention.local")
        if (spec.scale_in_init or spec.sigma_reparam or spec.qk_clip) and spec.scorer != "additive":
            raise InputError(
                "attention.scale_in_init, sigma_reparam and qk_clip act on W_Q and W_K, "
                "which a recurrent model has only with the additive scorer"
            )

    @property
    def is_recurrent(self) -> bool:
        """Whether the architecture is one of the three recurrent ones."""
        return self.architecture in RECURRENT

    @property
    def has_attention(self) -> bool:
        """Whether the model has an attention layer, as all but "rnn_none" do."""
        return self.architecture != "rnn_none"

    @property
    def is_decoder_only(self) -> bool:
        """Whether the model has no encoder."""
        return self.encoder_layers == 0

    @property
    def head_size(self) -> int:
        """The size of a head: a Transformer's `head_dim` if it is set, and otherwise width / num_heads."""
        return (None if self.is_recurrent else self.head_dim) or self.width // self.num_heads

    @property
    def embedding_size(self) -> int:
        """The size of an embedding: a recurrent model's `embedding_dim` if it is set, and otherwise the width."""
        return (self.embedding_dim if self.is_recurrent else None) or self.width
