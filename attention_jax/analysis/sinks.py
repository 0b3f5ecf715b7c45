"""Attention sinks: tokens on which most queries park their weight (Xiao et al. 2024)."""

from collections.abc import Sequence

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
