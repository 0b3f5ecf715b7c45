"""The calls that `check` makes. Each takes a path through a back end that a model takes too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from attention_jax import mods
from attention_jax._core.call import AttentionCall
from attention_jax._kernels import reference

# (batch, length, heads, head size)
Shape = tuple[int, int, int, int]
# The spread of the saturated case's logits, which is that of unscaled heads of size 2,048.
SATURATED_SPREAD = 45
_HEADS = 4


class Case(NamedTuple):
    """A call, and float64's results for the first key head of its last example."""

    arrays: list[jax.Array]  # The queries, keys and values, and the gradient at the output.
    options: dict[str, Any]  # Those that are arrays.
    constants: dict[str, Any]
    expected: list[np.ndarray]  # The output, and the gradients at the queries, keys, values and any bias.

    def call(self) -> AttentionCall:
        query, key, value, _ = self.arrays
        return AttentionCall.build(query, key, value, **self.options, **self.constants)


def _causal(shape: Shape, dtype: str, spread: float = 1) -> Case:
    query, *others = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    return _case([spread * query, *others], dtype, {}, {"is_causal": True}, np.tri(shape[1], dtype=bool))


def _masked(shape: Shape, dtype: str) -> Case:
    """Has two odd lengths, a mask, padding, and rows that see nothing."""
    num_queries = shape[1] // 4 | 1
    num_keys = shape[1] | 1
    mask = np.random.default_rng(0).random((1, num_queries, num_keys)) < 0.5
    mask[0, ::7] = False
    lengths = np.array([num_keys, num_keys - num_keys // 8], np.int32)
    options = {"mask": mask, "key_value_seq_lengths": lengths}
    is_visible = mask[0] & (np.arange(num_keys) < lengths[-1])
    return _case(_grouped(num_queries, num_keys, shape), dtype, options, {}, is_visible)


def _packed(shape: Shape, dtype: str, *, bias: str | None = None) -> Case:
    """A decoder's self-attention: causal, with padding and documents. Relative positions are an "array" or a "mod"."""
    length = shape[1] // 2
    index = np.arange(length)
    is_real = index < np.array([[length], [length - length // 8]])
    segments = index // np.array([[length // 2], [length // 3]])
    options = {"mask": is_real[:, None, None], "query_segments": segments}
    constants: dict[str, Any] = {"is_causal": True}
    added = np.zeros((_HEADS, 1, 1))
    if bias == "array":
        options["bias"] = np.random.default_rng(1).standard_normal((2, _HEADS, length, length), np.float32)
        added = options["bias"][-1]
    if bias == "mod":
        constants["score_mod"] = mods.alibi(_HEADS)
        added = -(4.0 ** -np.arange(1, _HEADS + 1))[:, None, None] * abs(index[:, None] - index)
    is_visible = np.tri(length, dtype=bool) & is_real[-1] & (segments[-1, :, None] == segments[-1])
    return _case(_grouped(length, length, shape), dtype, options, constants, is_visible, added)


def _decoding(shape: Shape, dtype: str) -> Case:
    """One query on a cache that is partly written."""
    num_keys = shape[1]
    is_written = np.arange(num_keys) < np.array([[3], [num_keys // 2]])
    return _case(_grouped(1, num_keys, shape), dtype, {"mask": is_written[:, None, None]}, {}, is_written[-1:])


CASES: dict[str, Callable[[Shape, str], Case]] = {
    "causal": _causal,
    "masked": _masked,
    "packed": _packed,
    "biased": functools.partial(_packed, bias="array"),
    "score_mod": functools.partial(_packed, bias="mod"),
    "decoding": _decoding,
    "saturated": functools.partial(_causal, spread=SATURATED_SPREAD),
}


def _grouped(num_queries: int, num_keys: int, shape: Shape) -> list[np.ndarray]:
    """Draws the arrays of two examples, in which two query heads share each key head."""
    rng = np.random.default_rng(0)
    query, upstream = rng.standard_normal((2, 2, num_queries, _HEADS, shape[-1]), np.float32)
    key, value = rng.standard_normal((2, 2, num_keys, _HEADS // 2, shape[-1]), np.float32)
    return [query, key, value, upstream]


def _case(
    arrays: list[np.ndarray],
    dtype: str,
    options: dict[str, np.ndarray],
    constants: dict[str, Any],
    is_visible: np.ndarray,
    bias: np.ndarray | None = None,
) -> Case:
    """Rounds the arrays to the type first, so that the reference gets the same numbers as the back ends."""
    rounded = [jnp.asarray(x, dtype) for x in arrays]
    group = arrays[0].shape[2] // arrays[1].shape[2]
    query, key, value, upstream = (np.asarray(x)[-1] for x in rounded)
    whole_bias = np.where(is_visible, 0 if bias is None else bias[:group], -np.inf)
    expected = reference.output_and_gradients(
        query[:, :group], key[:, :1], value[:, :1], upstream[:, :group], whole_bias
    )
    return Case(rounded, jax.tree.map(jnp.asarray, options), constants, expected[: None if "bias" in options else -1])
