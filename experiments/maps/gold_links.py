"""How well cross-attention aligns words, against gold links."""

from collections.abc import Sequence
from pathlib import Path

from attention_jax import analysis, data
from attention_jax.decoding import Translator
from attention_jax.errors import InputError
from experiments.harness.table import Row
from experiments.maps.words import word_class

Links = set[tuple[int, int]]
# A source, its target, the sure links and the possible ones.
Gold = tuple[str, str, Links, Links]


def generated_gold(config: data.DataConfig) -> list[Gold]:
    _, held_out = data.generate_task(config)
    return [(pair.source, pair.target, set(pair.links), set(pair.links)) for pair in held_out]


def read_gold(folder: Path) -> list[Gold]:
    if len(paths := list(folder.glob("*.src-tgt"))) != 1:
        raise InputError(f"{folder} needs one .src-tgt file, but has {len(paths)}")
    pairs, links = (data.read_lines(path) for path in (paths[0], paths[0].with_suffix(".gold")))
    if len(pairs) != len(links) or not all(pair.count("|||") == 1 for pair in pairs):
        raise InputError(f"each line of {paths[0]} needs one ||| and a line of links in the .gold file")
    sides = ([" ".join(side.split()) for side in pair.split("|||")] for pair in pairs)
    return [(source, target, *analysis.parse_links(line)) for (source, target), line in zip(sides, links, strict=True)]


def diagonal(source: str, target: str) -> Links:
    """Returns the links that word order alone gives, with no model."""
    source_words = len(source.split())
    target_words = len(target.split())
    return {(int((j + 0.5) * source_words / target_words), j) for j in range(target_words)}


def alignment(translator: Translator, gold: Sequence[Gold], prefix: str = "") -> Row:
    """Chooses the layer, the head and the step on every other sentence, and measures the errors on the rest.

    "content" and "function" are the shares of such words, among those with a sure link, whose heaviest source word in
    the last layer's mean is a gold link.
    """
    sources, targets, sure, possible = zip(*gold, strict=True)
    traces = analysis.trace(translator, sources, targets, prefix=prefix)
    chosen = analysis.choose_alignment(traces[::2], sure[::2], possible[::2])
    predictions = {
        "chosen": [analysis.word_alignment(trace, **chosen) for trace in traces[1::2]],
        "last_layer_mean": [analysis.word_alignment(trace) for trace in traces[1::2]],
        "diagonal": list(map(diagonal, sources[1::2], targets[1::2])),
    }
    errors = {name: analysis.alignment_error_rate(x, sure[1::2], possible[1::2]) for name, x in predictions.items()}
    hits = {kind: _hit_rate(predictions["last_layer_mean"], gold[1::2], kind) for kind in ("content", "function")}
    return {"sentences": len(traces[1::2]), "choice": chosen} | errors | hits


def _hit_rate(predictions: Sequence[Links], gold: Sequence[Gold], kind: str) -> float | None:
    hits = [
        (i, j) in possible
        for links, (_, target, sure, possible) in zip(predictions, gold, strict=True)
        for i, j in links
        if j in {linked for _, linked in sure} and word_class(target.split()[j]) == kind
    ]
    return sum(hits) / len(hits) if hits else None
