"""A language model's training and validation text, from whatever the config names."""

import dataclasses
import hashlib
import logging
from pathlib import Path

from attention_jax._core.io.text import missing_file
from attention_jax._lab.data import downloads, folders, generated
from attention_jax._lab.data.config import DataConfig
from attention_jax._lab.data.corpus import choose_held_out, is_generated
from attention_jax._lab.data.reading import TABLE_SUFFIXES, read_documents, read_stream, suffix_of
from attention_jax.errors import InputError

_MOST_HELD_OUT_CHARACTERS = 500_000
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Texts:
    """Each split's documents or, if `is_stream`, its one long text."""

    train: list[str]
    validation: list[str]
    is_stream: bool
    description: str

    def fingerprint(self) -> str:
        """Returns a hash of the text, which does not depend on how or where it was saved."""
        digest = hashlib.sha256(b"stream" if self.is_stream else b"documents")
        for split in (self.train, self.validation):
            for text in split:
                digest.update(hashlib.sha256(text.encode()).digest())
            digest.update(b"\0")
        return digest.hexdigest()


def load_texts(config: DataConfig) -> Texts:
    """Reads or generates the text. An existing path is preferred to a corpus of the same name."""
    path = Path(config.path)
    if config.target:
        raise InputError("a language model has no --target; --source alone names its column or file suffix")
    if is_generated(config):
        splits = generated.generate_task(config)
        train, validation = ([f"{pair.source} = {pair.target}" for pair in pairs] for pairs in splits)
        return Texts(train, validation, False, f"the generated {config.path} task")
    if not path.exists() and config.path == "shakespeare":
        if config.source:
            raise InputError("shakespeare is one text, so it takes no --source")
        return _hold_out_end(downloads.fetch_shakespeare(), config, "Tiny Shakespeare")
    if not path.exists():
        path = _multi30k_folder(config)
    description = " ".join(filter(None, [path.resolve().name, config.source]))
    if path.is_dir():
        return _read_folder(path, config, description)
    if config.source:
        return _read_tables(path, None, config, description)
    return _hold_out_end(path, config, description)


def is_plain_text(name: str) -> bool:
    """Whether this data is text for a language model, if no column or file suffix is given with it."""
    path = Path(name)
    if name in generated.TASKS:
        return False
    if path.is_dir():
        return folders.exists(path / "train.txt")
    return suffix_of(path) not in TABLE_SUFFIXES if path.exists() else name == "shakespeare"


def _multi30k_folder(config: DataConfig) -> Path:
    if config.path != "multi30k":
        raise missing_file(Path(config.path), also=(*generated.TASKS, "multi30k", "shakespeare"))
    if not config.source:
        raise InputError("multi30k needs --source, the language to model: en, fr or de")
    return downloads.fetch_multi30k(config.source, config.source)


def _read_folder(folder: Path, config: DataConfig, description: str) -> Texts:
    suffix = f".{config.source or 'txt'}"
    if train := folders.find_file(folder, ["train"], [suffix]):
        if validation := folders.find_file(folder, folders.VALIDATION_NAMES, [suffix]):
            return Texts([read_stream(train, config)], [read_stream(validation, config)], True, description)
        return _hold_out_end(train, config, description)
    if config.source and (found := folders.find_tables(folder)):
        return _read_tables(*found, config, description)
    others = ", ".join(sorted(path.name for path in folder.glob("train.*"))[:8])
    raise InputError(
        f"{folder} has no train{suffix}, plain or .gz{f', only {others}' if others else ''}; "
        "--source names another suffix or a table's column, and --data may name a single text file or table"
    )


def _hold_out_end(path: Path, config: DataConfig, description: str) -> Texts:
    """Holds out the last tenth of a text. On Tiny Shakespeare, that is nanoGPT's split."""
    text = read_stream(path, config)
    if len(text) < 2:
        raise InputError(f"{path} needs at least two characters, to train on one and hold out one")
    cut = max(len(text) * 9 // 10, len(text) - _MOST_HELD_OUT_CHARACTERS)
    _logger.info("Holding out the last %s of the %s characters of %s", f"{len(text) - cut:,}", f"{len(text):,}", path)
    return Texts([text[:cut]], [text[cut:]], True, description)


def _read_tables(path: Path, validation_path: Path | None, config: DataConfig, description: str) -> Texts:
    documents = read_documents(path, config)
    if validation_path:
        return Texts(documents, read_documents(validation_path, config), False, description)
    held_out = choose_held_out(documents, str(path), "documents")
    train = [text for text in documents if text not in held_out]
    validation = [text for text in documents if text in held_out]
    return Texts(train, validation, False, description)
