"""Training and validation pairs, from whatever the config names."""

import dataclasses
import hashlib
import logging
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from attention_jax._core.io.text import missing_file, name_of, tidy
from attention_jax._lab.data import downloads, folders, generated
from attention_jax._lab.data.config import DataConfig
from attention_jax._lab.data.reading import read_columns, read_plain, read_rows
from attention_jax.errors import InputError

_MOST_HELD_OUT = 1000
_FOR_PLAIN_TEXT = "for plain text, choose a language model, such as --config=lm_small"
_logger = logging.getLogger(__name__)


class Identified(Protocol):
    """A corpus of any task, as a work directory records it."""

    @property
    def description(self) -> str:
        """A few words for a reader."""

    def fingerprint(self) -> str:
        """Returns a hash of the content."""


@dataclasses.dataclass(frozen=True)
class Split:
    """Tidy, nonblank sentence pairs. `origins` names each side's file, and `lines` gives each pair's line in it."""

    sources: list[str]
    targets: list[str]
    lines: list[int]
    origins: tuple[str, str]

    def select(self, indices: Sequence[int]) -> "Split":
        sources = [self.sources[i] for i in indices]
        targets = [self.targets[i] for i in indices]
        lines = [self.lines[i] for i in indices]
        return Split(sources, targets, lines, self.origins)


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: Split
    validation: Split
    description: str

    def fingerprint(self) -> str:
        """Returns a hash of the sentences, which does not depend on how or where they were saved."""
        digest = hashlib.sha256()
        for side in (self.train.sources, self.train.targets, self.validation.sources, self.validation.targets):
            digest.update("\n".join(side).encode() + b"\0")
        return digest.hexdigest()


def load_corpus(config: DataConfig) -> Corpus:
    """Reads or generates the corpus. An existing path is preferred to a corpus or task of the same name."""
    path = Path(config.path)
    source = config.source
    target = config.target
    if is_generated(config):
        name = f"the generated {config.path} task"
        train, validation = (
            _make_split(((line, (pair.source, pair.target)) for line, pair in enumerate(pairs, 1)), name, name)
            for pairs in generated.generate_task(config)
        )
        return Corpus(train, validation, "the generated English→French grammar" if config.path == "grammar" else name)
    if not path.exists() and config.path == "shakespeare":
        raise InputError(f"shakespeare has no sentence pairs; {_FOR_PLAIN_TEXT}")
    if not path.exists() and config.path != "multi30k":
        raise missing_file(path, also=(*generated.TASKS, "multi30k", "shakespeare"))
    if not source and path.is_file():
        # This refuses a table, and names its columns.
        read_plain(path, config)
    if not source or not target:
        raise InputError(
            f"the corpus {path} needs --source and --target: its two file suffixes, or its two columns; "
            f"{_FOR_PLAIN_TEXT}"
        )
    description = f"{path.resolve().name} {source}→{target}"
    if not path.exists():
        path = downloads.fetch_multi30k(source, target)
    return Corpus(*_read_splits(path, source, target, config), description)


def is_generated(config: DataConfig) -> bool:
    return config.path in generated.TASKS and not (config.source and Path(config.path).exists())


def check_same_count(first: Sequence[str], second: Sequence[str], first_name: str, second_name: str) -> None:
    if len(first) != len(second):
        raise InputError(
            f"{first_name} has {len(first)} lines but {second_name} has {len(second)}; they must match line by line"
        )


def read_pairs(sources: str | Path, targets: str | Path, config: DataConfig) -> tuple[list[str], list[str]]:
    """Returns the rows of two files that match, or of two columns of one. Extra blank lines at the end are dropped."""
    if sources == targets and config.source and config.target:
        rows = [row for _, row in read_columns(sources, [config.source, config.target], config)]
        return [source for source, _ in rows], [target for _, target in rows]
    first = read_rows(sources, config.source, config)
    second = read_rows(targets, config.target, config)
    common = min(len(first), len(second))
    if "".join(first[common:] + second[common:]).strip():
        check_same_count(first, second, name_of(sources), name_of(targets))
    return first[:common], second[:common]


def _read_splits(path: Path, source: str, target: str, config: DataConfig) -> tuple[Split, Split]:
    def read_table(table: Path) -> Split:
        return _make_split(read_columns(table, [source, target], config), str(table), str(table))

    if not path.is_dir():
        return _hold_out(read_table(path))
    if train := _paired_files(path, ["train"], source, target):
        if not (validation := _paired_files(path, folders.VALIDATION_NAMES, source, target)):
            raise InputError(f"{path / f'val.{source}'} does not exist, nor does valid, validation or dev.{source}")
        return _read_paired(train, config), _read_paired(validation, config)
    if not (found := folders.find_tables(path)):
        raise missing_file(path / f"train.{source}")
    train_table, validation_table = found
    whole = read_table(train_table)
    return (whole, read_table(validation_table)) if validation_table else _hold_out(whole)


def _paired_files(folder: Path, splits: Sequence[str], source: str, target: str) -> list[Path]:
    """Returns no file, or the source's and the target's. Their names may hold both languages, as in train.en-fr.en."""
    suffixes = [f".{source}", f".{source}-{target}.{source}", f".{target}-{source}.{source}"]
    if not (first := folders.find_file(folder, splits, suffixes)):
        return []
    stem = first.name if first.name.endswith(f".{source}") else first.name.removesuffix(".gz")
    return [first, folders.plain_or_gzipped(folder / f"{stem.removesuffix(source)}{target}")]


def _read_paired(paths: Sequence[Path], config: DataConfig) -> Split:
    # The source and the target are the files' suffixes here, and no columns.
    sources, targets = read_pairs(paths[0], paths[1], dataclasses.replace(config, source=None, target=None))
    return _make_split(enumerate(zip(sources, targets, strict=True), 1), *map(str, paths))


def _make_split(rows: Iterable[tuple[int, Sequence[str]]], source_origin: str, target_origin: str) -> Split:
    """Tidies each pair, and drops and counts those with a blank side."""
    split = Split([], [], [], (source_origin, target_origin))
    blank = 0
    for line, (raw_source, raw_target) in rows:
        source = tidy(raw_source)
        target = tidy(raw_target)
        if source and target:
            split.sources.append(source)
            split.targets.append(target)
            split.lines.append(line)
        else:
            blank += 1
    if not split.sources:
        raise InputError(f"{source_origin} has no pair with text on both sides")
    if blank:
        _logger.warning("Dropped %d pair%s with a blank side from %s", blank, "s" * (blank > 1), source_origin)
    return split


def choose_held_out(texts: Iterable[str], origin: str, noun: str) -> set[str]:
    """Returns a tenth of the distinct texts, at most 1,000, chosen by hash so that none is in both splits."""
    distinct = sorted(set(texts), key=lambda text: (zlib.crc32(text.encode()), text))
    if len(distinct) < 2:
        raise InputError(f"{origin} needs at least two different {noun}, to train on one and hold out one")
    return set(distinct[: min(_MOST_HELD_OUT, max(1, len(distinct) // 10))])


def _hold_out(whole: Split) -> tuple[Split, Split]:
    held_out = choose_held_out(whole.sources, whole.origins[0], "sources")
    train = whole.select([i for i, source in enumerate(whole.sources) if source not in held_out])
    validation = whole.select([i for i, source in enumerate(whole.sources) if source in held_out])
    return train, validation
