"""The names of sites, and their order."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

# In our models and most others, these parts run before the parts beside them.
_RUNS_FIRST = ("encoder", "self_attention", "self_attn")


def in_layer_order(sites: Iterable[str]) -> list[str]:
    """Sorts site names: block 9 before block 10, an encoder before its decoder, and self- before cross-attention.

    A probe returns its sites in this order, but JAX sorts the keys of a dictionary as text when it leaves `jit`.

    Args:
        sites: Site names, or a dictionary that has them as keys.

    Returns:
        The names, in order.

    Example:
        >>> from attention_jax import probes
        >>> probes.in_layer_order(["blocks.10.attention", "blocks.2.attention"])
        ['blocks.2.attention', 'blocks.10.attention']
    """
    return sorted(sites, key=_sort_key)


def with_sites_in_order(by_site: Mapping[str, Any]) -> dict[str, Any]:
    return {site: by_site[site] for site in in_layer_order(by_site)}


def with_layer_index(path: str, stack_shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Names each layer of a stack as a list would, given the shape of each parameter by its path.

    The index follows the outermost module whose parameters are all stacked, or else the whole path. It takes the
    place of a "*" in the path, if there is one.
    """
    parts = path.split(".")
    if "*" in parts:
        return [path.replace("*", ".".join(map(str, index)), 1) for index in np.ndindex(stack_shape)]

    def is_stacked(holder: str) -> bool:
        held = [shape for name, shape in shapes.items() if name.startswith(f"{holder}.")]
        return bool(held) and all(stack_shape[0] in shape[:2] for shape in held)

    stack = next(filter(is_stacked, (".".join(parts[:end]) for end in range(1, len(parts)))), path)
    return [f"{stack}.{'.'.join(map(str, index))}{path.removeprefix(stack)}" for index in np.ndindex(stack_shape)]


def site_kind(site: str) -> str:
    """Returns "encoder", "decoder" or "cross" for a site of one of our models."""
    return "cross" if site.endswith("cross_attention") else site.split(".")[0]


def _sort_key(site: str) -> list[Any]:
    # Splitting at the digits gives text at the even places and numbers at the odd ones.
    return [
        (part not in _RUNS_FIRST, [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", part))], part)
        for part in site.split(".")
    ]
