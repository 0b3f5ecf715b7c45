"""Word alignments from cross-attention, and their error against gold links."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from attention_jax._lab.analysis.tracing import Trace, merge_words
from attention_jax.errors import InputError, check_choice

# (source word, target word), counted from 0.
Links = Collection[tuple[int, int]]


def word_alignment(
    trace: Trace, *, layer: int | None = -1, head: int | None = None, shift: bool = False
) -> set[tuple[int, int]]:
    """Links each target word to the source word that it attends to most.

    Words are the texts split at spaces. The prefix and the end tokens take no part.

    Args:
        trace: A sentence's attention, from a model with cross-attention.
        layer: The layer to read, or None for the mean over layers.
        head: The head to read, or None for the mean over heads.
        shift: Take a token's attention from the step that reads it, not the step that writes it (Chen et al. 2020).

    Returns:
        Pairs of (source word, target word), counted from 0.

    References:
        Chen et al. 2020, https://arxiv.org/abs/2004.14837
    """
    weights = trace.weights("cross", layer, head)
    if len(trace.outputs) < 2:
        return set()
    words = merge_words(weights[1:, :-1] if shift else weights[:-1, :-1], trace.outputs[:-1], trace.source[:-1])
    return {(int(source), target) for target, source in enumerate(words[:, trace.prefix_words :].argmax(axis=1))}


def alignment_error_rate(
    predicted: Sequence[Links], sure: Sequence[Links], possible: Sequence[Links] | None = None
) -> float:
    """Scores predicted links against gold links, pooled over all sentences.

        AER = 1 - (|A∩S| + |A∩P|) / (|A| + |S|)

    Args:
        predicted: A, each sentence's predicted links.
        sure: S, each sentence's gold links that must be found.
        possible: P, each sentence's gold links that are allowed. The sure links always count as possible.

    Returns:
        The error rate, from 0 to 1.

    References:
        Och and Ney 2000, https://aclanthology.org/P00-1056

    Example:
        >>> from attention_jax import analysis
        >>> sure, possible = analysis.parse_links("1-1 2-2 3p2")
        >>> round(analysis.alignment_error_rate([{(0, 0), (2, 1), (2, 2)}], [sure], [possible]), 2)
        0.4
    """
    possible = sure if possible is None else possible
    if not len(predicted) == len(sure) == len(possible):
        raise ValueError(
            f"predicted, sure and possible have {len(predicted)}, {len(sure)} and {len(possible)} sentences"
        )
    hits = 0
    total = 0
    for found, certain, allowed in (map(set, links) for links in zip(predicted, sure, possible, strict=True)):
        hits += len(found & certain) + len(found & (allowed | certain))
        total += len(found) + len(certain)
    if not total:
        raise ValueError("there are no links to compare")
    return 1 - hits / total


def choose_alignment(
    traces: Sequence[Trace], sure: Sequence[Links], possible: Sequence[Links] | None = None
) -> dict[str, Any]:
    """Finds the options of `word_alignment` with the least error on these sentences.

    The choice is fitted to these sentences, so measure its error on other ones.

    Args:
        traces: The sentences' attention.
        sure: Each sentence's gold links that must be found.
        possible: Each sentence's gold links that are allowed.

    Returns:
        The "layer", "head" and "shift" to pass to `word_alignment`.
    """
    if not traces:
        raise ValueError("traces is empty")
    check_choice("kind of attention", "cross", traces[0].maps)
    layers, heads = traces[0].maps["cross"].shape[:2]
    choices = itertools.product(range(layers), [None, *range(heads)], (False, True))
    options: list[dict[str, Any]] = [{"layer": layer, "head": head, "shift": shift} for layer, head, shift in choices]
    return min(options, key=lambda x: alignment_error_rate([word_alignment(t, **x) for t in traces], sure, possible))


def parse_links(line: str, *, first_index: int = 1) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
    """Reads one sentence's gold links.

    Args:
        line: Links such as "1-1 2p3". `i-j` surely links source word i to target word j, and `ipj` possibly does.
        first_index: The number that the line gives to a sentence's first word.

    Returns:
        The sure links, and the possible links with the sure ones among them. Words are counted from 0.
    """
    sure = set()
    possible = set()
    for link in line.split():
        match = re.fullmatch(r"(\d{1,9})([-p])(\d{1,9})", link)
        if not match or min(int(match[1]), int(match[3])) < first_index:
            raise InputError(f"the link {link!r} is not i-j or ipj with words counted from {first_index}")
        pair = (int(match[1]) - first_index, int(match[3]) - first_index)
        possible.add(pair)
        if match[2] == "-":
            sure.add(pair)
    return sure, possible
