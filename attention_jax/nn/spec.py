"""How to attend, as frozen data. Sizes belong to the model."""

import dataclasses
from collections.abc import Callable

from attention_jax import normalizers
from attention_jax.errors import InputError, check_choice, check_range
from attention_jax.fused.dispatch import IMPLEMENTATIONS

DOT_SCORERS = ("scaled_dot", "dot", "mup_dot")
SCORERS = (*DOT_SCORERS, "general", "additive", "cosine")
NORMALIZERS: dict[str, Callable] = {
    "none" if name == "identity" else name: getattr(normalizers, name)
    for name in normalizers.__all__
    if name not in ("local", "with_dropout")
}


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The settings of an `Attention` layer.

    Attributes:
        scorer: "scaled_dot" (q·k/√H), "dot", "mup_dot" (q·k/H), "general", "additive", "cosine", or a function.
        normalizer: The name of a function in `normalizers` ("none" for `identity`), or a function.
        temperature: Divides the scores.
        learn_temperature: Learn one temperature per head, starting from `temperature`.
        soft_cap: c in c·tanh(z/c) (Gemma Team 2024).
        scale_in_init: Start W_Q √H times smaller. With `scorer="dot"` this is T5 (Raffel et al. 2020).
        qk_norm: RMS-normalize queries and keys per head, with a learned gain (Dehghani et al. 2023).
        sigma_reparam: Use γW/σ(W) for each projection, σ being the spectral norm (Zhai et al. 2023).
        qk_clip: τ. After each training step, shrink the W_Q and W_K of heads with a logit over τ (Kimi Team 2025).
        output_gate: Multiply each head's output by sigmoid(xW) (Qiu et al. 2025).
        alpha: α of "entmax".
        sink_logit: b of "softmax_with_sink".
        strength: s of "scalable_softmax".
        learn_normalizer: Learn the normalizer's α, b or s per head, starting from the value above.
        window: In self-attention, see only the keys within this many positions.
        local: In cross-attention, Luong's window, "monotonic" or "predictive" (Luong et al. 2015).
        local_half_width: D of that window.
        dropout: The share of weights dropped while training.
        implementation: A back end of `dot_product_attention` to insist on.
    """

    scorer: str | Callable = "scaled_dot"
    normalizer: str | Callable = "softmax"
    _: dataclasses.KW_ONLY
    temperature: float = 1.0
    learn_temperature: bool = False
    soft_cap: float | None = None
    scale_in_init: bool = False
    qk_norm: bool = False
    sigma_reparam: bool = False
    qk_clip: float | None = None
    output_gate: bool = False
    alpha: float = 1.5
    sink_logit: float = 0.0
    strength: float = 1.0
    learn_normalizer: bool = False
    window: int | None = None
    local: str | None = None
    local_half_width: int = 10
    dropout: float = 0.0
    implementation: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.scorer):
            check_choice("scorer", self.scorer, SCORERS)
        if not callable(self.normalizer):
            check_choice("normalizer", self.normalizer, NORMALIZERS)
        if self.local is not None:
            check_choice("local", self.local, ("monotonic", "predictive"))
        if self.implementation is not None:
            check_choice("implementation", self.implementation, IMPLEMENTATIONS)
        check_range(self, "temperature soft_cap qk_clip local_half_width", low=0, strict=True)
        check_range(self, "window", low=0)
        check_range(self, "dropout", low=0, high=1)
        check_range(self, "alpha", low=1, strict=self.learn_normalizer and self.normalizer == "entmax")
        if self.learn_normalizer and self.normalizer_option is None:
            raise InputError("learn_normalizer needs the normalizer entmax, softmax_with_sink or scalable_softmax")
        if self.scale_in_init and (self.qk_norm or self.sigma_reparam):
            raise InputError("scale_in_init has no effect with qk_norm or sigma_reparam, which undo W_Q's scale")
        if self.qk_clip and (self.qk_norm or self.sigma_reparam or self.scorer in ("cosine", "additive")):
            raise InputError(
                "qk_clip needs logits proportional to W_Q and W_K: drop qk_norm and sigma_reparam, and use a "
                "dot-product or general scorer"
            )

    @property
    def normalizer_option(self) -> str | None:
        """The field that holds the normalizer's parameter, if it has one."""
        options = {"entmax": "alpha", "softmax_with_sink": "sink_logit", "scalable_softmax": "strength"}
        return options.get(self.normalizer) if isinstance(self.normalizer, str) else None
