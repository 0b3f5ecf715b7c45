"""Normalize: (logits [..., S], mask) -> weights [..., S], at least float32.

A masked key, or one whose logit is -inf, gets weight zero and no gradient. A row with no visible key is all zeros.
Bind a normalizer's parameters with `functools.partial`.
"""

from attention_jax.normalizers.ablations import hardmax, identity, straight_through, uniform
from attention_jax.normalizers.any_alpha import entmax
from attention_jax.normalizers.smooth import scalable_softmax, sigmoid, softmax, softmax_with_sink
from attention_jax.normalizers.sparse import entmax15, sparsemax
from attention_jax.normalizers.wrappers import local, with_dropout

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
