"""Summaries of attention maps, computed in NumPy from the weights alone.

`find_sinks` and `sink_mass` find and weigh the keys that draw attention from every query. `rollout` follows attention
through all the layers, back to the input tokens.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Real

from attention_jax._models.nn.sequences import AnyArray

# In a causal map, a key can be a sink only if this many queries come after it, or half of all the queries.
_FEWEST_LATER_QUERIES = 8


def find_sinks(weights: Real[AnyArray, "*B T S"], *, factor: float = 2.0) -> list[int]:
    """Finds the keys to which the median query gives at least `factor` times an even share of its weight.

    The median tells a sink from a word on which only a few queries put much weight.

    In a causal map a key is judged by the queries after it, so the last eight keys, or the later half of a short map,
    are never sinks. There, query i's even share is the larger of 1 / (i + 1) and the median weight at the same
    distance. A key is therefore no sink just for being recent.

    Args:
        weights: The maps, which are averaged over their leading axes, such as layers and heads.
        factor: How many times an even share a sink must get.

    Returns:
        The sinks' indices, heaviest first.

    References:
        Xiao et al. 2024, https://arxiv.org/abs/2309.17453

    Example:
        >>> import numpy as np
        >>> from attention_jax import analysis
        >>> weights = 0.4 * np.eye(6)
        >>> weights[:, 5] += 0.6
        >>> sinks = analysis.find_sinks(weights)
        >>> sinks, round(float(analysis.sink_mass(weights, sinks)), 2)
        ([5], 0.67)
    """
    weights = np.asarray(weights)
    mean = weights.reshape(-1, *weights.shape[-2:]).mean(axis=0)
    shares = _causal_shares(mean) if is_causal(mean) else np.median(mean * mean.shape[1], axis=0)
    return [int(key) for key in np.argsort(-shares, kind="stable") if shares[key] >= factor]


def sink_mass(
    weights: Real[AnyArray, "*B T S"], keys: Sequence[int], *, first_query: int | None = None
) -> Float[AnyArray, "*B"]:
    """Sums the weight on a set of keys, and averages it over the queries.

    Args:
        weights: The maps, with any leading axes, such as layers and heads.
        keys: The keys' indices, such as those from `find_sinks`. Negative ones count from the end.
        first_query: Earlier queries are left out. By default only query 0 of a causal map is, since it has no choice.

    Returns:
        The mean weight in each map, as a NumPy array, or as a NumPy scalar for a single map.

    References:
        Xiao et al. 2024, https://arxiv.org/abs/2309.17453
    """
    weights = np.asarray(weights)
    chosen = np.zeros(weights.shape[-1], bool)
    if any(not -len(chosen) <= key < len(chosen) for key in keys):
        raise ValueError(f"keys are {list(keys)}, but there are only {len(chosen)}")
    if first_query is None:
        first_query = int(is_causal(weights))
    if first_query and not 0 < first_query < weights.shape[-2]:
        raise ValueError(f"first_query is {first_query}, but the queries are 0 to {weights.shape[-2] - 1}")
    chosen[list(keys)] = True
    return weights[..., first_query:, chosen].sum(axis=-1).mean(axis=-1)


def rollout(
    maps: Mapping[str, Real[AnyArray, "_layers _heads _queries _keys"]], *, residual: float = 0.5
) -> dict[str, Float[np.ndarray, "_queries _keys"]]:
    """Computes how much of each last-layer position comes from each input token, if only attention mixed them.

    R starts as the identity, and each attention layer, with weights A averaged over its heads, updates it:

        R ← residual · R + (1 - residual) · A R

    In cross-attention, the R that A multiplies is the encoder's.

    Args:
        maps: The weights for each of "encoder", "decoder" and "cross" that the model has, as in `Trace.maps`.
        residual: The share of a layer's output that its residual connection carries, from 0 to 1.

    Returns:
        "encoder" [S,S], "cross" [T,S] and "decoder" [T,T], for the sides that `maps` covers. A row of "cross" and the
        same row of "decoder" together sum to one.

    References:
        Abnar and Zuidema 2020, https://arxiv.org/abs/2005.00928

    Example:
        >>> import numpy as np
        >>> from attention_jax import analysis
        >>> all_on_last_token = np.tile([0.0, 1.0], (2, 1, 2, 1))  # Two layers of one head.
        >>> analysis.rollout({"encoder": all_on_last_token})["encoder"].tolist()
        [[0.25, 0.75], [0.0, 1.0]]
    """
    if not 0 <= residual <= 1:
        raise ValueError(f"residual is {residual} but must be from 0 to 1")
    layers = {kind: _normalize_rows(np.asarray(weights, float).mean(axis=1)) for kind, weights in maps.items()}
    sources = next((layers[kind].shape[-1] for kind in ("cross", "encoder") if kind in layers), 0)
    depth, targets = next((layers[kind].shape[:2] for kind in ("cross", "decoder") if kind in layers), (0, 0))
    # The columns are the source's tokens and then the decoder's inputs.
    encoded, decoded = np.split(np.eye(sources + targets), [sources])
    for weights in layers.get("encoder", ()):
        encoded = residual * encoded + (1 - residual) * weights @ encoded
    for layer in range(depth):
        if "decoder" in layers:
            decoded = residual * decoded + (1 - residual) * layers["decoder"][layer] @ decoded
        if "cross" in layers:
            decoded = residual * decoded + (1 - residual) * layers["cross"][layer] @ encoded
    result = {"encoder": encoded[:, :sources], "cross": decoded[:, :sources], "decoder": decoded[:, sources:]}
    return {kind: matrix for kind, matrix in result.items() if matrix.size}


def is_causal(weights: np.ndarray) -> bool:
    """Whether maps [..., queries, keys] are square, of more than one token, and give later keys nothing."""
    return weights.shape[-2] == weights.shape[-1] > 1 and not np.triu(weights, 1).any()


def _causal_shares(weights: np.ndarray) -> np.ndarray:
    """Returns, for each key of one causal map, the median number of even shares that the later queries give it."""
    length = len(weights)
    # Distances past half the length get no median: they have so few pairs that a sink could be most of them.
    by_distance = np.zeros(length)
    by_distance[: length // 2] = [np.median(np.diagonal(weights, -distance)) for distance in range(length // 2)]
    shares = np.zeros(length)
    for key in range(length - min(_FEWEST_LATER_QUERIES, length // 2)):
        queries = np.arange(key + 1, length)
        even_share = np.maximum(1 / (queries + 1), by_distance[queries - key])
        shares[key] = np.median(weights[queries, key] / even_share)
    return shares


def _normalize_rows(weights: np.ndarray) -> np.ndarray:
    if (weights < 0).any():
        raise ValueError("maps has negative weights, for which rollout is undefined")
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), np.finfo(float).tiny)
