"""Runs an experiment and collects its rows. All training goes through `attention_jax.sweeps`, which keeps the runs."""

import hashlib
import inspect
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from absl import flags

from attention_jax import data, runtime, sweeps, training
from attention_jax.errors import InputError
from attention_jax.loading import load
from experiments.harness import corpora, page, result_files, tuning
from experiments.harness.launch import SMOKE, launch
from experiments.harness.table import Row

_WORKDIR = flags.DEFINE_string("workdir", "runs/claims", "Where runs and results go. Run again to resume.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Seeds for each trained model.", lower_bound=3, upper_bound=tuning.SEED)
_ONLY = flags.DEFINE_multi_string("only", [], "Measure only this part of the experiment. Repeatable.")
_RECIPES = Path(__file__).parents[2] / "configs"
_TINY = {
    **dict.fromkeys(("model.width", "model.head_dim", "model.mlp_dim", "model.embedding_dim"), 8),
    **dict.fromkeys(("model.decoder_layers", "model.num_heads", "training.batch_shapes"), 1),
    "data.task_pairs": 100,
    "data.vocab_size": 400,
    "data.max_length": 256,
    "training.steps": 1,
    "training.batch_tokens": 64,
}
_RATE = "training.learning_rate"
Settings = Mapping[str, Any]
# {factor: {level: the settings that make it}}
Factors = Mapping[str, Mapping[Any, Settings]]


class Lab:
    """Collects an experiment's parts, each a list of flat rows. With `only`, it skips the other parts."""

    def __init__(self, name: str, workdir: Path, *, seeds: int, smoke: bool, only: Sequence[str] = ()):
        self.name = name
        self.smoke = smoke
        self.seeds = range(1 if smoke else seeds)
        self._folder = workdir / "smoke" if smoke else workdir
        self._only = only
        self._offered: list[str] = []
        self._parts: result_files.Parts = {"about": []}

    def sweep(
        self,
        part: str,
        recipe: str,
        factors: Factors,
        measure: Callable[[sweeps.Run], Row],
        *,
        settings: Settings | None = None,
        rates: Sequence[float] = (),
        choose_rate: bool = True,
    ) -> None:
        """Trains configs/RECIPE.toml at every combination of levels, for every seed. Each run gives one row.

        Each combination gets the rate that `tuning.search` finds from `rates`; or all of them, without `choose_rate`.
        A smoke run checks every combination's config, but trains only the recipe itself, which many parts share.
        """
        if not self._is_wanted(part):
            return
        settings = dict(settings or {})
        # Each arm is a sweep of its own, since each may need other rates.
        arms = [(labels, self._config(recipe, settings | own)) for labels, own in _arms(factors)]
        if self.smoke:
            text = {key: x for key, x in settings.items() if key.startswith("data.")}
            arms = [(arms[0][0], self._config(recipe, text))]
        rows = []
        seconds = 0.0
        for number, (labels, config) in enumerate(arms, 1):
            print(f"{self.name}, {part}: {number} of {len(arms)}, {labels}", file=sys.stderr, flush=True)
            kept = list(rates or [config.training.learning_rate])
            if choose_rate and len(kept) > 1:
                losses, tuning_seconds = ({kept[0]: 0.0}, 0.0) if self.smoke else self._search(config, kept)
                kept = [tuning.best(losses)]
                labels |= {"rates_tried": list(losses)}
                seconds += tuning_seconds
            runs, columns = self._train(config, kept, self.seeds, measure)
            rows += [labels | _row(run, columns) for run in runs]
            seconds += sum(run["seconds"] for run in runs)
        self._add(part, rows, seconds)

    def once(self, part: str, measure: Callable[..., list[Row]], *inputs: Any) -> None:
        """Adds the rows of `measure(*inputs)` as a part. They are stored until the inputs or its source file change."""
        if not self._is_wanted(part):
            return
        print(f"{self.name}, {part}", file=sys.stderr, flush=True)
        digest = _digest(repr(inputs) + Path(inspect.getfile(measure)).read_text(encoding="utf-8"))
        path = self._folder / "parts" / f"{self.name}.{part}.{digest}.json"
        if not path.exists():
            start = time.monotonic()
            rows = result_files.rounded(measure(*inputs))
            result_files.write(path, json.dumps({"rows": rows, "seconds": time.monotonic() - start}))
        self._add(part, **json.loads(path.read_bytes()))

    def multi30k(self) -> dict[str, list[corpora.Pair]]:
        """Returns Multi30k's splits, or in a smoke run a few generated sentences in their place."""
        if not self.smoke:
            folder = corpora.multi30k_folder()
            return {split: corpora.read_pairs(folder, split) for split in corpora.SPLITS}
        # The tiny task's own sentences give the same shapes, and so the same compiled programs.
        task = data.DataConfig(task_pairs=_TINY["data.task_pairs"])
        train, held_out = ([(pair.source, pair.target) for pair in split] for split in data.generate_task(task))
        return dict(zip(corpora.SPLITS, (train, held_out, corpora.unseen_pairs(task)), strict=True))

    def training_on(self, splits: Mapping[str, Sequence[corpora.Pair]]) -> dict[str, Any]:
        """Writes these splits to the work directory, and returns the settings that train on them."""
        folder = self._folder / "corpora" / _digest(repr(splits))
        for split, pairs in splits.items():
            for language, side in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
                result_files.write(folder / f"{split}.{language}", "\n".join(side) + "\n")
        return corpora.english_to_french(folder)

    def pretrained(self, name: str) -> Any:
        """Loads a pretrained model. A smoke run trains a tiny one of its kind instead, so that it needs no download."""
        if self.smoke:
            layers = int("t5" in name)
            config = self._config("grammar_transformer", {"model.encoder_layers": layers})
            return training.train(config, self._folder / f"stand_in_{layers}")
        return load(name)

    def save(self) -> Path:
        """Adds the parts to WORKDIR/NAME.json, and returns its path."""
        if unknown := set(self._only) - set(self._offered):
            raise InputError(f"{self.name} has no part {min(unknown)!r}; it has {', '.join(self._offered)}")
        return result_files.add_parts(self._folder / f"{self.name}.json", self._parts)

    def _is_wanted(self, part: str) -> bool:
        self._offered.append(part)
        return not self._only or part in self._only

    def _config(self, recipe: str, settings: Settings) -> training.Config:
        path = _RECIPES / f"{recipe}.toml"
        config = training.load_config(path, settings)
        if not self.smoke:
            return config
        return training.load_config(
            path, {**settings, **_TINY, "model.encoder_layers": min(config.model.encoder_layers, 1)}
        )

    def _search(self, config: training.Config, start: Sequence[float]) -> tuple[dict[float, float], float]:
        """Returns the validation loss at each rate that was tried, and the seconds that they took."""
        seconds = []

        def loss_at(rate: float) -> float:
            (run,), _ = self._train(config, [rate], [tuning.SEED], None)
            seconds.append(run["seconds"])
            return math.inf if run["status"] == "diverged" else run["validation_loss"]

        return tuning.search(loss_at, start), sum(seconds)

    def _train(
        self, config: training.Config, rates: Sequence[float], seeds: Sequence[int], measure: Any
    ) -> tuple[list[Row], list[str]]:
        """Returns the sweep's rows, and the columns that `measure` gave."""
        results = sweeps.sweep(
            config, self._folder / self.name, {_RATE: rates}, seeds=seeds, measure=measure, scores=False
        )
        for run in results["runs"]:
            if run["status"] == "failed":
                raise InputError(run["error"])
        return results["runs"], results["measured"]

    def _add(self, part: str, rows: list[Row], seconds: float) -> None:
        self._parts[part] = rows
        about = {
            "parts": [part],
            "minutes": seconds / 60,
            "device": jax.devices()[0].device_kind,
            "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
            "jax": jax.__version__,
        }
        self._parts["about"].append(about)


def run_experiment(name: str, experiment: Callable[[Lab], None], *, parts_stand_alone: bool = False) -> None:
    """Runs an experiment as a script: parses the flags, measures, and writes WORKDIR/NAME.json and WORKDIR/NAME.md.

    With --only there is no page, unless each part can be judged without the others.
    """

    def main() -> None:
        runtime.configure()
        lab = Lab(name, Path(_WORKDIR.value), seeds=_SEEDS.value, smoke=SMOKE.value, only=_ONLY.value)
        experiment(lab)
        results = lab.save()
        print(results)
        if not lab.smoke and (parts_stand_alone or not _ONLY.value):
            print(page.write_alone(page.read_chapter(name, results), results.parent))

    launch(main)


def levels(key: str, *values: Any) -> dict[Any, Settings]:
    """Returns a factor whose levels are the values of one config key."""
    return {value: {key: value} for value in values}


def attention(**settings: Any) -> dict[str, Any]:
    """Returns these settings under their full keys, which start with "model.attention."."""
    return {f"model.attention.{key}": value for key, value in settings.items()}


def _arms(factors: Factors) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields the labels and the settings of each combination of levels."""
    for chosen in itertools.product(*factors.values()):
        labels = dict(zip(factors, chosen, strict=True))
        yield labels, {key: x for name, level in labels.items() for key, x in factors[name][level].items()}


def _row(run: Row, measured: Sequence[str]) -> Row:
    outcome = {"rate": run[_RATE], "seed": run["seed"], "diverged": run["status"] == "diverged"}
    return outcome | {name: run[name] for name in ("validation_loss", *measured)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
