"""A probe's statistics on the host: checked for one step, and stacked over the steps of a run."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from attention_jax._probe.names import in_layer_order
from attention_jax.errors import InputError

# {site: {statistic: array}}. The arrays of one step are [heads, ...], and those of a history [steps, heads, ...].
BySite = dict[str, dict[str, np.ndarray]]
# The size of the second axis, for the statistics whose names end in these words.
_COLUMNS = {"quantiles": 5, "histogram": 72}
_EXPECTED = "{site: {statistic: array}}, the last result of probes.observe or probes.value_and_grad"


class History(NamedTuple):
    """Statistics over a run.

    Attributes:
        steps: In increasing order. Each is None if the statistics came without steps.
        sites: In layer order. A statistic is NaN at a step that lacks it.
    """

    steps: Sequence[int | None]
    sites: BySite

    @classmethod
    def of(cls, statistics: Any) -> "History":
        """Takes one step's statistics, a sequence of those, or a mapping from steps to those."""
        if isinstance(statistics, Mapping) and statistics and all(isinstance(x, numbers.Integral) for x in statistics):
            steps = sorted(statistics)
            return cls([int(step) for step in steps], stack([to_host(statistics[step]) for step in steps]))
        is_sequence = isinstance(statistics, Sequence) and all(isinstance(x, Mapping) for x in statistics)
        by_step = statistics if is_sequence else [statistics]
        return cls([None] * len(by_step), stack([to_host(x) for x in by_step]))


def to_host(statistics: Any) -> BySite:
    """Returns one step's statistics as NumPy floats, in layer order, or raises an error that says what is wrong."""
    if not isinstance(statistics, Mapping):
        raise InputError(f"statistics is a {type(statistics).__name__}, but must be {_EXPECTED}")
    for site, by_name in statistics.items():
        if not isinstance(site, str) or not isinstance(by_name, Mapping):
            raise InputError(f"statistics has a {type(by_name).__name__} under {site!r}, but must be {_EXPECTED}")
    return {
        site: {name: _statistic(site, name, x) for name, x in statistics[site].items()}
        for site in in_layer_order(statistics)
    }


def to_floats(label: str, value: Any) -> np.ndarray:
    """Returns a JAX or NumPy array, a number or a list as NumPy floats. None, which JSON has for NaN, becomes NaN."""
    if isinstance(value, jax.core.Tracer):
        raise InputError(f"{label} is traced, so it has no value yet; return it from jit, and use it outside")
    if isinstance(value, jax.Array):
        value = _fetch(label, value)
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cSU":
            raise TypeError
        # A float32 stays one, since its decimal form is half as long.
        return array.astype(np.float32 if array.dtype.itemsize <= 4 and array.dtype.kind in "fV" else float)
    except (TypeError, ValueError):
        raise InputError(f"{label} must hold real numbers, but is {value!r:.60}") from None


def stack(by_step: Sequence[BySite]) -> BySite:
    """Stacks each statistic over the steps, with NaN for a site, a statistic or a head that a step lacks."""
    sites: BySite = {}
    for site in in_layer_order({site for statistics in by_step for site in statistics}):
        series = [statistics.get(site, {}) for statistics in by_step]
        names = dict.fromkeys(name for by_name in series for name in by_name)
        sites[site] = {name: _stack_with_gaps([by_name.get(name) for by_name in series]) for name in names}
        for name in ("logit_gradient", "transmission"):
            if f"{name}_quantiles" in names:
                sites[site][f"median_{name}"] = sites[site][f"{name}_quantiles"][..., 2]
    return sites


def _statistic(site: str, name: Any, value: Any) -> np.ndarray:
    label = f"{name} of {site}"
    if not isinstance(name, str) or isinstance(value, Mapping):
        raise InputError(f"{label} is not a statistic; statistics must be {_EXPECTED}")
    array = to_floats(label, value)
    columns = [size for ending, size in _COLUMNS.items() if name.endswith(f"_{ending}")]
    if not array.size or array.ndim == 0 or list(array.shape[1:]) != columns:
        message = f"{label} has shape {array.shape}, but needs [{', '.join(map(str, ['heads', *columns]))}]"
        if array.ndim > 1 + len(columns):
            message += (
                ". Under vmap, pmap or scan, each example, device or step has statistics of its own: "
                "choose one, as in jax.tree.map(lambda x: x[0], statistics)"
            )
        raise InputError(message)
    return array


def _fetch(label: str, array: jax.Array) -> np.ndarray:
    """Copies an array to the host without a collective, which would hang if only one process got here."""
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    whole = np.zeros(array.shape, array.dtype)
    is_known = np.zeros(array.shape, bool)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
        is_known[shard.index] = True
    if not is_known.all():
        raise InputError(
            f"{label} lies partly in other processes; gather it in all of them first, with "
            "jax.experimental.multihost_utils.process_allgather(statistics, tiled=True)"
        )
    return whole


def _stack_with_gaps(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    largest = max(x.shape for x in arrays if x is not None)
    stacked = np.full((len(arrays), *largest), np.nan)
    for index, x in enumerate(arrays):
        if x is not None:
            stacked[index, : len(x)] = x
    return stacked
