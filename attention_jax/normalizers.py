"""Normalizers, the second step of attention: (logits [..., S], mask) -> weights [..., S].

A mask is boolean, with True = attend. It has the logits' rank (size-1 axes allowed), or is [1,T,S]. A masked key, or
one whose logit is -inf, gets weight zero and no gradient. A row with no visible key is all zeros.

Weights are float32 or wider. Bind a normalizer's parameters with `functools.partial`.
"""

from attention_jax._core.normalizers.ablations import hardmax, identity, straight_through, uniform
from attention_jax._core.normalizers.any_alpha import entmax
from attention_jax._core.normalizers.smooth import scalable_softmax, sigmoid, softmax, softmax_with_sink
from attention_jax._core.normalizers.sparse import entmax15, sparsemax
from attention_jax._core.normalizers.wrappers import local, with_dropout

__all__ = [
    "entmax",
    "entmax15",
    "hardmax",
    "identity",
    "local",
    "scalable_softmax",
    "sigmoid",
    "softmax",
    "softmax_with_sink",
    "sparsemax",
    "straight_through",
    "uniform",
    "with_dropout",
]
