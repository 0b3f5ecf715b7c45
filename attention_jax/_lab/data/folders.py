"""Finding the files of each split in a corpus's folder."""

from collections.abc import Sequence
from pathlib import Path

from attention_jax._core.io.text import missing_file, read_lines
from attention_jax._lab.data.reading import TABLE_SUFFIXES, suffix_of
from attention_jax.errors import InputError

VALIDATION_NAMES = ("val", "valid", "validation", "dev")


def find_file(folder: Path, splits: Sequence[str], suffixes: Sequence[str]) -> Path | None:
    """Returns SPLIT + SUFFIX, plain or gzipped. The first of each is the usual name; of others, only one may exist."""
    names = [folder / f"{split}{suffix}" for split in splits for suffix in suffixes]
    found = [path for path in names if exists(path)]
    if len(found) > 1 and found[0] != names[0]:
        raise InputError(f"both {found[0]} and {found[1].name} exist; remove one, or copy it to {names[0].name}")
    return plain_or_gzipped(found[0]) if found else None


def find_tables(folder: Path) -> tuple[Path, Path | None] | None:
    """Returns the tables for training and, if there is one, for validation."""
    train = find_file(folder, ["train"], TABLE_SUFFIXES)
    if train is None:
        return None
    return train, find_file(folder, VALIDATION_NAMES, [suffix_of(train)])


def exists(plain: Path) -> bool:
    return plain.exists() or Path(f"{plain}.gz").exists()


def plain_or_gzipped(plain: Path) -> Path:
    found = [path for path in (plain, Path(f"{plain}.gz")) if path.exists()]
    if not found:
        raise missing_file(plain)
    if len(found) == 2 and read_lines(found[0], encoding="latin-1") != read_lines(found[1], encoding="latin-1"):
        raise InputError(f"{found[0]} and {found[1]} both exist and differ; remove one")
    return found[0]
