"""Definitions and warnings that several reports share."""

from collections.abc import Mapping
from typing import Any

TRANSMISSION = (
    "A row's transmission is n times the norm of its gradient at the logits, divided by that of its centered gradient "
    "at the weights, for n visible keys. It is 1 for a uniform softmax row of any length. A row is starved if its "
    "transmission is under 0.01."
)
_OLDER_STARVED = (
    "Starved rows are shown by an older measure for {runs}. It counts a row whose gradient at the logits is under a "
    "thousandth of that at the weights, whatever its length, so it also counts healthy rows of thousands of keys. "
    "Those steps have no transmission."
)


def warnings(runs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Says where each named run stopped being finite, and which runs hold the older measure of starved rows."""
    notes = []
    older = []
    for name, run in runs.items():
        probes = run["probes"] or {}
        if first := probes.get("first_nonfinite"):
            notes.append(
                f"In {name}, logits that are not finite were first seen at step {first['step']}, in {first['site']}. "
                "The statistics leave such rows out."
            )
        if divergence := run.get("divergence"):
            origin = f": {divergence['origin']}" if divergence["origin"] else ""
            notes.append(f"The run {name} stopped being finite at step {divergence['step']}{origin}.")
        # Results from before the newer measure have no "older_starved_steps", and all their steps use the older one.
        if steps := probes.get("older_starved_steps", probes.get("steps")):
            older.append(name if steps == probes["steps"] else f"{name} up to step {steps[-1]}")
    return notes + ([_OLDER_STARVED.format(runs="; ".join(older))] if older else [])
