"""The one way in which experiments sweep, resume and store their results."""

import dataclasses
import hashlib
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import flags

from attention_jax import data, runtime, training
from attention_jax.decoding import Translator
from attention_jax.loading import load
from experiments.harness import corpora, page
from experiments.harness.launch import SMOKE, launch
from experiments.harness.table import Row

_WORKDIR = flags.DEFINE_string("workdir", "runs/claims", "Where runs and results go. Run again to resume.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds for each trained model.", lower_bound=3)
_RECIPES = Path(__file__).parents[2] / "configs"
_TINY = {
    **dict.fromkeys(("model.width", "model.head_dim", "model.mlp_dim", "model.embedding_dim"), 8),
    **dict.fromkeys(("model.encoder_layers", "model.decoder_layers", "model.num_heads", "training.batch_shapes"), 1),
    "data.task_pairs": 100,
    "data.vocab_size": 400,
    "training.steps": 1,
    "training.batch_tokens": 64,
}
Settings = Mapping[str, Any]
# {factor: {level: the settings that make it}}
Factors = Mapping[str, Mapping[Any, Settings]]


class Run(NamedTuple):
    """A finished run. One that diverged has the parameters from just before it did."""

    config: training.Config
    translator: Translator
    metrics: list[dict[str, Any]]


class Lab:
    """Collects an experiment's parts, each a list of flat rows.

    What has been measured is read back. After changing a measure's code, delete the files named NAME.PART.* under
    the work directory; the trained runs stay.
    """

    def __init__(self, name: str, workdir: Path, *, seeds: int, smoke: bool):
        self.name, self.smoke = name, smoke
        self.workdir = workdir / "smoke" if smoke else workdir
        self.seeds = range(1 if smoke else seeds)
        self._parts: dict[str, list[Row]] = {}
        self._seconds: dict[Path, float] = {}

    def sweep(
        self,
        part: str,
        recipe: str,
        factors: Factors,
        measure: Callable[[Run], Row],
        *,
        settings: Settings | None = None,
        rates: Sequence[float] = (),
        choose_rate: bool = True,
    ) -> None:
        """Trains configs/RECIPE.toml at every combination of levels, for every seed. Each run gives one row.

        Of `rates`, each combination keeps that with the least validation loss on the first seed; or all of them,
        without `choose_rate`. A smoke run checks every combination's config, but trains only the last.
        """
        cells = []
        for levels in itertools.product(*(factor.items() for factor in factors.values())):
            merged = dict(settings or {}) | {key: x for _, changes in levels for key, x in changes.items()}
            config = training.load_config(_RECIPES / f"{recipe}.toml", merged | (_TINY if self.smoke else {}))
            cells.append((dict(zip(factors, (level for level, _ in levels), strict=True)), config))
        rows = self._parts[part] = []
        for number, (labels, config) in enumerate(cells[-1:] if self.smoke else cells, 1):
            print(f"{self.name}, {part}: {number} of {len(cells)}, {labels}", file=sys.stderr, flush=True)
            kept = list(rates or [config.training.learning_rate])
            if choose_rate and len(kept) > 1:
                losses = [self._trained(_vary(config, rate, 0))["validation_loss"] for rate in kept]
                kept = [kept[int(np.argmin([math.inf if loss is None else loss for loss in losses]))]]
            for rate, seed in itertools.product(kept, self.seeds):
                rows.append(
                    labels | {"rate": rate, "seed": seed} | self._measured(_vary(config, rate, seed), part, measure)
                )
            # Hundreds of compiled programs would exhaust the process's memory maps.
            jax.clear_caches()

    def once(self, part: str, measure: Callable[..., list[Row]], *inputs: Any) -> None:
        """A part that does not use the trainer: `measure(*inputs)`. Other inputs are measured anew."""
        print(f"{self.name}, {part}", file=sys.stderr, flush=True)
        path = self.workdir / "parts" / f"{self.name}.{part}.{_digest(repr(inputs))}.json"
        self._parts[part] = self._remembered(path, lambda: measure(*inputs))

    def multi30k(self) -> Path:
        """Multi30k's folder; in a smoke run, a few generated sentences in its form."""
        if not self.smoke:
            return corpora.multi30k_folder()
        pairs = [(pair.source, pair.target) for pair in data.generate_task(data.DataConfig(task_pairs=60))[0]]
        splits = dict(zip(corpora.SPLITS, (pairs[12:], pairs[6:12], pairs[:6]), strict=True))
        return self.corpus(splits)

    def corpus(self, splits: Mapping[str, Sequence[corpora.Pair]]) -> Path:
        """A folder that holds these splits, named by them, so that other text gives other runs."""
        folder = self.workdir / "corpora" / _digest(repr(splits))
        for split, pairs in splits.items():
            for language, side in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
                _write(folder / f"{split}.{language}", "\n".join(side) + "\n")
        return folder

    def pretrained(self, name: str) -> Translator:
        """That model; in a smoke run, which needs no download, a tiny one of ours."""
        if not self.smoke:
            return load(name)
        return self._open(training.load_config(_RECIPES / "grammar_transformer.toml", _TINY)).translator

    def save(self) -> Path:
        """One row to a line, so that a change to the results reads well as a diff."""
        about = {
            "minutes": round(sum(self._seconds.values()) / 60, 1),
            "device": jax.devices()[0].device_kind,
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "jax": jax.__version__,
        }
        parts = (
            f'"{part}": [\n' + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]"
            for part, rows in {"about": [about], **self._parts}.items()
        )
        return _write(self.workdir / f"{self.name}.json", "{\n" + ",\n".join(parts) + "\n}\n")

    def _trained(self, config: training.Config) -> Row:
        def outcome() -> Row:
            last = self._open(config).metrics[-1]
            finished = last["step"] == config.training.steps and "validation_loss" in last
            return {"diverged": not finished, "validation_loss": last["validation_loss"] if finished else None}

        return self._remembered(self._folder(config) / "outcome.json", outcome)

    def _measured(self, config: training.Config, part: str, measure: Callable[[Run], Row]) -> Row:
        path = self._folder(config) / f"{self.name}.{part}.json"
        return self._trained(config) | self._remembered(path, lambda: measure(self._open(config)))

    def _open(self, config: training.Config) -> Run:
        try:
            translator = training.train(config, self._folder(config))
        except training.Diverged as error:
            translator = error.translator
        return Run(config, translator, training.read_metrics(self._folder(config)))

    def _folder(self, config: training.Config) -> Path:
        """Named by its config, so that experiments share equal runs and a changed recipe starts afresh."""
        moved = dataclasses.replace(config, data=dataclasses.replace(config.data, path=Path(config.data.path).name))
        text = json.dumps(dataclasses.asdict(moved), default=lambda function: function.__name__, sort_keys=True)
        return self.workdir / "runs" / _digest(text)

    def _remembered(self, path: Path, compute: Callable[[], Any]) -> Any:
        if not path.exists():
            start = time.monotonic()
            _write(path, json.dumps({"value": _rounded(compute()), "seconds": time.monotonic() - start}))
        stored = json.loads(path.read_bytes())
        self._seconds[path] = stored["seconds"]
        return stored["value"]


def conduct(name: str, experiment: Callable[[Lab], None]) -> None:
    """An experiment's `main`: parses the flags, measures, and writes WORKDIR/NAME.json and WORKDIR/NAME.md."""

    def main() -> None:
        runtime.configure()
        lab = Lab(name, Path(_WORKDIR.value), seeds=_SEEDS.value, smoke=SMOKE.value)
        experiment(lab)
        print(results := lab.save())
        if not lab.smoke:
            page.write(page.read_chapters({name: results}), results.with_suffix(".md"))
            print(results.with_suffix(".md"))

    launch(main)


def levels(key: str, *values: Any) -> dict[Any, Settings]:
    """A factor whose levels are the values of one config key."""
    return {value: {key: value} for value in values}


def attention(**settings: Any) -> dict[str, Any]:
    return {f"model.attention.{key}": value for key, value in settings.items()}


def _vary(config: training.Config, rate: float, seed: int) -> training.Config:
    return dataclasses.replace(config, training=dataclasses.replace(config.training, learning_rate=rate, seed=seed))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _rounded(x: Any) -> Any:
    """Plain JSON with four significant digits, and null for what is not finite."""
    if isinstance(x, dict):
        return {key: _rounded(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_rounded(value) for value in x]
    if hasattr(x, "tolist"):
        return _rounded(x.tolist())
    if isinstance(x, float):
        return float(f"{x:.4g}") if math.isfinite(x) else None
    return x


def _write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    partial.write_text(text, encoding="utf-8")
    return partial.replace(path)
