"""How an experiment sweeps over settings, resumes, and writes its results."""

import dataclasses
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from attention_jax import data, runtime, training
from attention_jax.decoding import Translator
from attention_jax.loading import load
from experiments.harness import corpora, page
from experiments.harness.launch import SMOKE, launch
from experiments.harness.store import Run, Store, write
from experiments.harness.table import Row

_WORKDIR = flags.DEFINE_string("workdir", "runs/claims", "Where runs and results go. Run again to resume.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds for each trained model.", lower_bound=3)
_RECIPES = Path(__file__).parents[2] / "configs"
_TINY = {
    **dict.fromkeys(("model.width", "model.head_dim", "model.mlp_dim", "model.embedding_dim"), 8),
    **dict.fromkeys(("model.encoder_layers", "model.decoder_layers", "model.num_heads", "training.batch_shapes"), 1),
    "data.task_pairs": 100,
    "data.vocab_size": 400,
    "data.max_length": 256,
    "training.steps": 1,
    "training.batch_tokens": 64,
}
Settings = Mapping[str, Any]
# {factor: {level: the settings that make it}}
Factors = Mapping[str, Mapping[Any, Settings]]


class Lab:
    """Collects an experiment's parts, each a list of flat rows."""

    def __init__(self, name: str, workdir: Path, *, seeds: int, smoke: bool):
        self.name = name
        self.smoke = smoke
        self.seeds = range(1 if smoke else seeds)
        self.store = Store(workdir / "smoke" if smoke else workdir)
        self._parts: dict[str, list[Row]] = {}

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
                losses = [self.store.outcome(_with_rate_and_seed(config, rate, 0))["validation_loss"] for rate in kept]
                kept = [kept[int(np.argmin([math.inf if loss is None else loss for loss in losses]))]]
            for rate, seed in itertools.product(kept, self.seeds):
                measured = self.store.measured(f"{self.name}.{part}", _with_rate_and_seed(config, rate, seed), measure)
                rows.append(labels | {"rate": rate, "seed": seed} | measured)
            if not self.smoke:
                # Hundreds of compiled programs would exhaust the process's memory maps.
                jax.clear_caches()

    def once(self, part: str, measure: Callable[..., list[Row]], *inputs: Any) -> None:
        """Adds the rows of `measure(*inputs)` as a part. They are stored, and measured again only for other inputs."""
        print(f"{self.name}, {part}", file=sys.stderr, flush=True)
        self._parts[part] = self.store.computed(f"{self.name}.{part}", measure, *inputs)

    def multi30k(self) -> dict[str, list[corpora.Pair]]:
        """Returns Multi30k's splits, or in a smoke run a few generated sentences in their place."""
        if not self.smoke:
            folder = corpora.multi30k_folder()
            return {split: corpora.read_pairs(folder, split) for split in corpora.SPLITS}
        # The tiny task's own sentences give the same shapes, and so the same compiled programs.
        task = data.DataConfig(task_pairs=_TINY["data.task_pairs"])
        train, held_out = ([(pair.source, pair.target) for pair in split] for split in data.generate_task(task))
        return dict(zip(corpora.SPLITS, (train, held_out, corpora.unseen_pairs(task)), strict=True))

    def training_on(self, splits: Mapping[str, Sequence[corpora.Pair]]) -> Settings:
        """Writes these splits to the work directory, and returns the settings that train on them."""
        return corpora.english_to_french(self.store.corpus(splits))

    def pretrained(self, name: str) -> Translator:
        """Loads a pretrained model. A smoke run trains a tiny one in its place, so that it needs no download."""
        if not self.smoke:
            return load(name)
        return self.store.run(training.load_config(_RECIPES / "grammar_transformer.toml", _TINY)).translator

    def save(self) -> Path:
        """Writes NAME.json and returns its path. It has one row to a line, so that a change reads well as a diff."""
        about = {
            "minutes": round(self.store.minutes, 1),
            "device": jax.devices()[0].device_kind,
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "jax": jax.__version__,
        }
        parts = (
            f'"{part}": [\n' + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]"
            for part, rows in {"about": [about], **self._parts}.items()
        )
        return write(self.store.folder / f"{self.name}.json", "{\n" + ",\n".join(parts) + "\n}\n")


def conduct(name: str, experiment: Callable[[Lab], None]) -> None:
    """Runs an experiment as a script: parses the flags, measures, and writes WORKDIR/NAME.json and WORKDIR/NAME.md."""

    def main() -> None:
        runtime.configure()
        lab = Lab(name, Path(_WORKDIR.value), seeds=_SEEDS.value, smoke=SMOKE.value)
        experiment(lab)
        results = lab.save()
        print(results)
        if not lab.smoke:
            page.write(page.read_chapters({name: results}), results.with_suffix(".md"))
            print(results.with_suffix(".md"))

    launch(main)


def levels(key: str, *values: Any) -> dict[Any, Settings]:
    """Returns a factor whose levels are the values of one config key."""
    return {value: {key: value} for value in values}


def attention(**settings: Any) -> dict[str, Any]:
    """Returns these settings under their full keys, which start with "model.attention."."""
    return {f"model.attention.{key}": value for key, value in settings.items()}


def _with_rate_and_seed(config: training.Config, rate: float, seed: int) -> training.Config:
    return dataclasses.replace(config, training=dataclasses.replace(config.training, learning_rate=rate, seed=seed))
