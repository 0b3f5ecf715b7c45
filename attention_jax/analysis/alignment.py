"""Word alignments from cross-attention, and their error against gold links."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from attention_jax.analysis.tracing import Trace, merge_words
from attention_jax.errors import InputError

# (source word, target word), counted from 0.
Links = Collection[tuple[int, int]]


def word_alignment(
    trace: Trace, *, layer: int | None = -1, head: int | None = None, shift: bool = False
) -> set[tuple[int, int]]:
    """Links each target word to the source word that it attends to most, the prefix and end tokens aside.

    Words are the texts split at spaces. With `shift`, a token's attention is taken from the step that reads it, not
    the step that writes it (Chen et al. 2020).
    """
    weights = trace.weights("cross", layer, head)
    if len(trace.outputs) < 2:
        return set()
    words = merge_words(weights[1:, :-1] if shift else weights[:-1, :-1], trace.outputs[:-1], trace.source[:-1])
    return {(int(source), target) for target, source in enumerate(words[:, trace.prefix_words :].argmax(axis=1))}


def alignment_error_rate(
    predicted: Sequence[Links], sure: Sequence[Links], possible: Sequence[Links] | None = None
) -> float:
    """1 - (|A∩S| + |A∩P|) / (|A| + |S|) over all sentences, from 0 to 1 (Och and Ney 2000). Sure links are possible."""
    possible = sure if possible is None else possible
    if not len(predicted) == len(sure) == len(possible):
        raise ValueError(
            f"predicted, sure and possible have {len(predicted)}, {len(sure)} and {len(possible)} sentences"
        )
    hits = total = 0
    for found, certain, allowed in (map(set, links) for links in zip(predicted, sure, possible, strict=True)):
        hits += len(found & certain) + len(found & (allowed | certain))
        total += len(found) + len(certain)
    if not total:
        raise ValueError("there are no links to compare")
    return 1 - hits / total


def choose_alignment(
    traces: Sequence[Trace], sure: Sequence[Links], possible: Sequence[Links] | None = None
) -> dict[str, Any]:
    """The options of `word_alignment` with the least error on these sentences. Report on other sentences."""
    if not traces:
        raise ValueError("traces is empty")
    traces[0].labels("cross")
    layers, heads = traces[0].maps["cross"].shape[:2]
    choices = itertools.product(range(layers), [None, *range(heads)], (False, True))
    options: list[dict[str, Any]] = [{"layer": layer, "head": head, "shift": shift} for layer, head, shift in choices]
    return min(options, key=lambda x: alignment_error_rate([word_alignment(t, **x) for t in traces], sure, possible))


def parse_links(line: str, *, first_index: int = 1) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
    """The sure and the possible links of a line such as "1-1 2p3", where `i-j` is sure and `ipj` possible."""
    sure, possible = set(), set()
    for link in line.split():
        match = re.fullmatch(r"(\d{1,9})([-p])(\d{1,9})", link)
        if not match or min(int(match[1]), int(match[3])) < first_index:
            raise InputError(f"the link {link!r} is not i-j or ipj with words counted from {first_index}")
        pair = int(match[1]) - first_index, int(match[3]) - first_index
        possible.add(pair)
        if match[2] == "-":
            sure.add(pair)
    return sure, possible
