"""Running a model on a sentence, and keeping every attention map with its tokens and words."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from attention_jax import probes
from attention_jax._io.progress import progress_bar
from attention_jax._io.text import tidy
from attention_jax.decoding import Translator
from attention_jax.errors import InputError, check_choice
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences
from attention_jax.probes.names import site_kind
from attention_jax.probes.sites import find_sites

MAX_WEIGHTS = 2**24
_MOST_IN_BATCH = 16


def word_indices(tokens: Sequence[str]) -> np.ndarray:
    """The number of the word that each token belongs to."""
    return np.cumsum([index > 0 and token[:1].isspace() for index, token in enumerate(tokens)])


def join_words(tokens: Sequence[str]) -> list[str]:
    groups = itertools.groupby(zip(word_indices(tokens), tokens, strict=True), key=lambda pair: pair[0])
    return ["".join(token for _, token in group).strip() for _, group in groups]


def merge_words(weights: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """Tokens to words on the last two axes. A word's keys are summed and its queries averaged: rows keep their sum."""
    to_rows, to_columns = (np.eye(words[-1] + 1)[words] for words in map(word_indices, (rows, columns)))
    return (to_rows / to_rows.sum(axis=0)).T @ weights @ to_columns


@dataclasses.dataclass(frozen=True)
class Trace:
    """One sentence's attention. A token that starts a word starts with a space.

    Attributes:
        text: The translation, or the given target.
        source: The encoder's tokens; none for a decoder-only model.
        inputs: The decoder's input tokens.
        outputs: What labels each decoder row: the token that it writes, or for a decoder-only model, that it reads.
        maps: [layers, heads, queries, keys] for each of "encoder", "decoder" and "cross" that the model has.
        sites: For each kind, its layers' site names.
        prefix_words: How many of the source's words are the prefix.
    """

    text: str
    source: list[str]
    inputs: list[str]
    outputs: list[str]
    maps: dict[str, np.ndarray]
    sites: dict[str, list[str]]
    source_ids: list[int]
    input_ids: list[int]
    prefix_words: int

    def labels(self, kind: str) -> tuple[list[str], list[str]]:
        """The tokens of a map's rows and of its columns."""
        check_choice("kind of attention", kind, self.maps)
        return self.source if kind == "encoder" else self.outputs, self.inputs if kind == "decoder" else self.source

    def weights(self, kind: str, layer: int | None = None, head: int | None = None) -> np.ndarray:
        """One map, [queries, keys]. None stands for the mean over layers or heads."""
        check_choice("kind of attention", kind, self.maps)
        weights = self.maps[kind]
        for name, index in (("layer", layer), ("head", head)):
            if index is not None and not -len(weights) <= index < len(weights):
                raise InputError(f"{name} is {index}, but {kind} attention has {name}s 0 to {len(weights) - 1}")
            weights = weights.mean(axis=0) if index is None else weights[index]
        return weights

    def by_word(
        self, kind: str, layer: int | None = None, head: int | None = None
    ) -> tuple[list[str], list[str], np.ndarray]:
        """The words of a map's rows and columns, and its weights: a word's keys are summed, its queries averaged."""
        rows, columns = self.labels(kind)
        return join_words(rows), join_words(columns), merge_words(self.weights(kind, layer, head), rows, columns)

    def model_inputs(self) -> tuple[Sequences | None, Sequences]:
        """The batch of one that gave these maps."""
        return Sequences.pad([self.source_ids]) if self.source_ids else None, Sequences.pad([self.input_ids])


def trace(
    translator: Translator,
    sources: Sequence[str],
    targets: Sequence[str] | None = None,
    *,
    prefix: str = "",
    beam: int = 4,
) -> list[Trace]:
    """The attention with which the model writes its own translation of each source, or the given target.

    A decoder-only model reads each source, followed by its target if there is one. One sentence may have up to
    2²⁴ weights over all layers and heads, which is 341 tokens for GPT-2.
    """
    if isinstance(sources, str) or isinstance(targets, str):
        raise TypeError("sources and targets must be lists of strings")
    if targets is not None and len(targets) != len(sources):
        raise InputError(f"there are {len(sources)} sources but {len(targets)} targets")
    if not all(map(tidy, sources)):
        raise InputError("a source is blank, so there is no attention to show")
    model, tokenizer = translator.model, translator.tokenizer
    sites = _sites_by_kind(model)
    if model.config.is_decoder_only:
        texts = list(sources) if targets is None else [f"{a} {b}" for a, b in zip(sources, targets, strict=True)]
        output_ids = input_ids = [translator.encode(prefix + text, line=i + 1) for i, text in enumerate(texts)]
        source_ids: list[list[int]] = [[] for _ in sources]
    else:
        source_ids = [translator.encode(prefix + text, line=i + 1) for i, text in enumerate(sources)]
        for ids in source_ids:
            _count_weights(model, sites, len(ids), 1)
        if targets is None:
            best = [found[0] for found in translator.n_best(sources, 1, beam=beam, prefix=prefix)]
            texts, output_ids = [found.text for found in best], [found.ids for found in best]
        else:
            texts = list(targets)
            output_ids = [translator.encode(text, line=i + 1) for i, text in enumerate(texts)]
        input_ids = [[tokenizer.start_id, *ids[:-1]] for ids in output_ids]
    return [
        Trace(
            texts[i],
            source=tokenizer.pieces(source_ids[i]),
            inputs=tokenizer.pieces(input_ids[i]),
            outputs=tokenizer.pieces(output_ids[i]),
            maps=maps,
            sites=sites,
            source_ids=source_ids[i],
            input_ids=input_ids[i],
            prefix_words=len(prefix.split()),
        )
        for i, maps in enumerate(_maps(model, sites, source_ids, input_ids))
    ]


def _sites_by_kind(model: SequenceModel) -> dict[str, list[str]]:
    ordered = list(find_sites(model))
    if not ordered:
        raise InputError("this model has no attention: its context is a fixed vector")
    kinds = {kind: [site for site in ordered if site_kind(site) == kind] for kind in ("encoder", "decoder", "cross")}
    return {kind: names for kind, names in kinds.items() if names}


def _shapes(source: int, target: int) -> dict[str, tuple[int, int]]:
    return {"encoder": (source, source), "decoder": (target, target), "cross": (target, source)}


def _count_weights(model: SequenceModel, sites: dict[str, list[str]], source: int, target: int) -> int:
    shapes = _shapes(source, target)
    count = model.config.num_heads * sum(len(names) * int(np.prod(shapes[kind])) for kind, names in sites.items())
    if count > MAX_WEIGHTS:
        raise InputError(f"this text has {count:,} attention weights, over the limit of {MAX_WEIGHTS:,}; shorten it")
    return count


def _maps(
    model: SequenceModel, sites: dict[str, list[str]], sources: list[list[int]], inputs: list[list[int]]
) -> list[dict[str, np.ndarray]]:
    pairs = list(zip(sources, inputs, strict=True))
    largest = max((_count_weights(model, sites, len(source), len(target)) for source, target in pairs), default=1)
    size, results = max(1, min(len(pairs), _MOST_IN_BATCH, MAX_WEIGHTS // largest)), []
    with progress_bar("Tracing", len(pairs), "sentence") as bar:
        for start in range(0, len(pairs), size):
            # Every batch has one shape, so that there is one compilation.
            source, target = (
                Sequences.pad((side[start : start + size] + [[]] * size)[:size], max(map(len, side)))
                for side in (sources, inputs)
            )
            weights = jax.device_get(_all_maps(model, None if model.config.is_decoder_only else source, target))
            for row, (source_ids, input_ids) in enumerate(pairs[start : start + size]):
                shapes = _shapes(len(source_ids), len(input_ids))
                crops = {kind: (row, slice(None), *map(slice, shape)) for kind, shape in shapes.items()}
                results.append({kind: np.stack([weights[site][crops[kind]] for site in sites[kind]]) for kind in sites})
                bar.update()
    return results


@jax.jit
def _all_maps(model: SequenceModel, source: Sequences | None, inputs: Sequences) -> dict[str, jax.Array]:
    return probes.attention_maps(lambda model: model.features(source, inputs))(model)[1]
