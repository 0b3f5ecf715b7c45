"""Definitions and caveats that several reports share."""

from collections.abc import Iterable, Mapping
from typing import Any

SATURATION = (
    "Logit spread is the standard deviation of the logits within a row. A row is saturated if its largest weight "
    "exceeds 0.99. Padded queries and rows with one visible key are left out."
)
TRANSMISSION = (
    "A row's transmission is n times the norm of its gradient at the logits, divided by that of its centered gradient "
    "at the weights, for n visible keys. It is 1 for a uniform softmax row of any length. A row is starved if its "
    "transmission is under 0.01."
)
CONCENTRATION = "Concentration is the share of the squared gradient in the top tenth of rows."


def different_vocabularies(runs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Warns if the trainer's runs among these do not all have the same tokens."""
    vocabularies = {run["tokenizer_sha256"] for run in runs if "tokenizer_sha256" in run}
    warning = "These runs have different vocabularies, so their losses, which are per token, cannot be compared."
    return [warning] if len(vocabularies) > 1 else []
