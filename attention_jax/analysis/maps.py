"""Reading attention maps: their sinks (Xiao et al. 2024), and rollout through the layers (Abnar and Zuidema 2020)."""

from collections.abc import Mapping, Sequence

import numpy as np

# Fewer queries than this cannot show a sink, unless they are half of the map.
_FEWEST_LATER_QUERIES = 8


def sink_mass(weights: np.ndarray, keys: Sequence[int], *, first_query: int = 0) -> np.ndarray:
    """The weight on a set of keys, averaged over queries. [..., queries, keys] -> [...], such as [layers, heads].

    For a causal map pass `first_query=1`, since query 0 has no choice but key 0.
    """
    weights = np.asarray(weights)
    chosen = np.zeros(weights.shape[-1], bool)
    if any(not -len(chosen) <= key < len(chosen) for key in keys):
        raise ValueError(f"keys are {list(keys)}, but there are only {len(chosen)}")
    if first_query and not 0 < first_query < weights.shape[-2]:
        raise ValueError(f"first_query is {first_query}, but the queries are 0 to {weights.shape[-2] - 1}")
    chosen[list(keys)] = True
    return weights[..., first_query:, chosen].sum(axis=-1).mean(axis=-1)


def find_sinks(weights: np.ndarray, *, factor: float = 2.0) -> list[int]:
    """The keys that the median query gives at least `factor` times an even share, heaviest first.

    `weights` is [..., queries, keys], and is averaged over its leading axes. The median tells a sink from a word
    that a few queries need badly.

    In a causal map a key is judged by the queries after it, so the last eight keys, or the later half of a short map,
    are never sinks. There, query i's even share is 1 / (i + 1), or if that is more, what the median key gets from as
    far away: recent keys are not sinks for being recent.
    """
    weights = np.asarray(weights)
    mean = weights.reshape(-1, *weights.shape[-2:]).mean(axis=0)
    excess = _causal_excess(mean) if is_causal(mean) else np.median(mean * mean.shape[1], axis=0)
    return [int(key) for key in np.argsort(-excess, kind="stable") if excess[key] >= factor]


def is_causal(weights: np.ndarray) -> bool:
    """Whether maps [..., queries, keys] are square, of more than one token, and give later keys nothing."""
    return weights.shape[-2] == weights.shape[-1] > 1 and not np.triu(weights, 1).any()


def _causal_excess(weights: np.ndarray) -> np.ndarray:
    length = len(weights)
    # Few pairs lie far apart, and a sink would be most of them.
    by_distance = np.zeros(length)
    by_distance[: length // 2] = [np.median(np.diagonal(weights, -distance)) for distance in range(length // 2)]
    excess = np.zeros(length)
    for key in range(length - min(_FEWEST_LATER_QUERIES, length // 2)):
        queries = np.arange(key + 1, length)
        even_share = np.maximum(1 / (queries + 1), by_distance[queries - key])
        excess[key] = np.median(weights[queries, key] / even_share)
    return excess


def rollout(maps: Mapping[str, np.ndarray], *, residual: float = 0.5) -> dict[str, np.ndarray]:
    """How much of each last-layer position comes from each input token, if attention were all that mixed them.

    Each attention layer, averaged over heads, maps R to residual · R + (1 - residual) · A R; in cross-attention, the
    second R is the encoder's. `maps` is a `Trace.maps`, and so is the result but for its layer and head axes:
    "encoder" [S,S]; and "cross" [T,S] and "decoder" [T,T], whose rows together sum to one.
    """
    if not 0 <= residual <= 1:
        raise ValueError(f"residual is {residual} but must be from 0 to 1")
    layers = {kind: _stochastic(np.asarray(weights, float).mean(axis=1)) for kind, weights in maps.items()}
    sources = next((layers[kind].shape[-1] for kind in ("cross", "encoder") if kind in layers), 0)
    depth, targets = next((layers[kind].shape[:2] for kind in ("cross", "decoder") if kind in layers), (0, 0))
    # Columns are the source's tokens and then the decoder's inputs.
    encoded, decoded = np.split(np.eye(sources + targets), [sources])
    for weights in layers.get("encoder", ()):
        encoded = residual * encoded + (1 - residual) * weights @ encoded
    for layer in range(depth):
        for kind in ("decoder", "cross"):
            if kind in layers:
                decoded = residual * decoded + (1 - residual) * layers[kind][layer] @ (
                    encoded if kind == "cross" else decoded
                )
    result = {"encoder": encoded[:, :sources], "cross": decoded[:, :sources], "decoder": decoded[:, sources:]}
    return {kind: matrix for kind, matrix in result.items() if matrix.size}


def _stochastic(weights: np.ndarray) -> np.ndarray:
    if (weights < 0).any():
        raise ValueError("maps has negative weights, for which rollout is undefined")
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), np.finfo(float).tiny)
