"""The names of sites, and their order."""

import re
from collections.abc import Iterable
from typing import Any

# In our models, these parts run before the parts beside them.
_RUNS_FIRST = ("encoder", "self_attention")


class SiteName(str):
    """A string that sorts in layer order. JAX sorts the keys of every dictionary that passes through `jit`."""

    def __lt__(self, other: str) -> bool:
        return _sort_key(self) < _sort_key(other)

    def __gt__(self, other: str) -> bool:
        return _sort_key(self) > _sort_key(other)

    def __le__(self, other: str) -> bool:
        return _sort_key(self) <= _sort_key(other)

    def __ge__(self, other: str) -> bool:
        return _sort_key(self) >= _sort_key(other)


def in_layer_order(sites: Iterable[str]) -> list[str]:
    """Sorts sites: block 9 before block 10, an encoder before its decoder, and self- before cross-attention."""
    return sorted(sites, key=_sort_key)


def site_kind(site: str) -> str:
    """Returns "encoder", "decoder" or "cross" for a site of one of our models."""
    return "cross" if site.endswith("cross_attention") else site.split(".")[0]


def _sort_key(site: str) -> list[Any]:
    # Splitting at the digits gives text at the even places and numbers at the odd ones.
    return [
        (part not in _RUNS_FIRST, [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", part))], part)
        for part in site.split(".")
    ]
