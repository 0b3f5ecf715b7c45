"""An experiment's work directory, in which nothing is trained or measured twice."""

import dataclasses
import functools
import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from attention_jax import training
from attention_jax.decoding import Translator
from experiments.harness.corpora import Pair
from experiments.harness.table import Row


class Run(NamedTuple):
    """A finished run. One that diverged has the parameters from just before it did."""

    config: training.Config
    translator: Translator
    metrics: list[dict[str, Any]]


class Store:
    """Keeps runs and measurements under a digest of their inputs, so that a changed recipe or corpus starts afresh.

    The digest does not cover a measure's code. After changing that, delete the files named EXPERIMENT.PART.*, which
    keeps the trained runs.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self._seconds: dict[Path, float] = {}

    @property
    def minutes(self) -> float:
        """The total time that the requested results took when they were first computed."""
        return sum(self._seconds.values()) / 60

    def run(self, config: training.Config) -> Run:
        """Trains this config, or resumes or opens its stored run."""
        try:
            translator = training.train(config, self._folder_of(config))
        except training.Diverged as error:
            translator = error.translator
        return Run(config, translator, training.read_metrics(self._folder_of(config)))

    def outcome(self, config: training.Config) -> Row:
        """Returns whether this config's run diverged, and its last validation loss."""

        def train() -> Row:
            metrics = self.run(config).metrics
            finished = metrics and metrics[-1]["step"] == config.training.steps
            loss = metrics[-1].get("validation_loss") if finished else None
            return {"diverged": loss is None, "validation_loss": loss}

        return self._remembered(self._folder_of(config) / "outcome.json", train)

    def measured(self, name: str, config: training.Config, measure: Callable[[Run], Row]) -> Row:
        """Returns the run's outcome together with what `measure` gives for it."""
        path = self._folder_of(config) / f"{name}.json"
        return self.outcome(config) | self._remembered(path, lambda: measure(self.run(config)))

    def computed(self, name: str, compute: Callable[..., list[Row]], *inputs: Any) -> list[Row]:
        path = self.folder / "parts" / f"{name}.{_digest(repr(inputs))}.json"
        return self._remembered(path, lambda: compute(*inputs))

    def corpus(self, splits: Mapping[str, Sequence[Pair]]) -> Path:
        """Writes these splits to a folder, and returns it."""
        folder = self.folder / "corpora" / _digest(repr(splits))
        for split, pairs in splits.items():
            for language, side in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
                write(folder / f"{split}.{language}", "\n".join(side) + "\n")
        return folder

    def _folder_of(self, config: training.Config) -> Path:
        # A corpus's folder is named by a digest of its text, so only that name counts, and the work directory can move.
        moved = dataclasses.replace(config, data=dataclasses.replace(config.data, path=Path(config.data.path).name))
        return self.folder / "runs" / _digest(json.dumps(dataclasses.asdict(moved), default=_describe, sort_keys=True))

    def _remembered(self, path: Path, compute: Callable[[], Any]) -> Any:
        if not path.exists():
            start = time.monotonic()
            write(path, json.dumps({"value": _rounded(compute()), "seconds": time.monotonic() - start}))
        stored = json.loads(path.read_bytes())
        self._seconds[path] = stored["seconds"]
        return stored["value"]


def _describe(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    return function.__name__


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _rounded(x: Any) -> Any:
    """Converts to plain JSON values, with four significant digits, and null for what is not finite."""
    if isinstance(x, dict):
        return {key: _rounded(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_rounded(value) for value in x]
    if hasattr(x, "tolist"):
        return _rounded(x.tolist())
    if isinstance(x, float):
        return float(f"{x:.4g}") if math.isfinite(x) else None
    return x


def write(path: Path, text: str) -> Path:
    """Writes a file atomically, and returns its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    return partial.replace(path)
