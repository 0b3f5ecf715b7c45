"""One job of a sweep or a study: it trains a run, measures it, and stores the results in the run's folder."""

import dataclasses
import functools
import hashlib
import json
import logging
import math
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
import numpy as np

from attention_jax._core.io.storage import to_json, write_atomically
from attention_jax._lab.config.schema import Config
from attention_jax._lab.runs import migrations, user_code
from attention_jax._lab.runs.curves import curves
from attention_jax._lab.runs.workdir import Workdir, read_metrics, versions
from attention_jax._lab.training.divergence import Diverged
from attention_jax._lab.training.learner import compilation_key
from attention_jax._lab.training.loop import train_on
from attention_jax._lab.training.tasks import Task, load_task
from attention_jax.errors import InputError

Outcome = dict[str, Any]
STATISTICS = ("logit_std", "max_logit", "entropy", "saturated", "median_transmission", "starved")
# What every row has, besides its labels. A failed run has None for most.
COLUMNS = ("seed", "status", "validation_loss", "initial_loss", "diverged_at", *STATISTICS, "seconds", "error")
# No factor and no measure may use these names.
RESERVED_NAMES = frozenset({*COLUMNS, "details", "folder"})
_MOST_CURVE_POINTS = 100
# Hundreds of compiled programs would exhaust a process's memory maps, so only those of a few configs are kept.
_MOST_COMPILED_CONFIGS = 6
_compiled_configs: set[Config] = set()
_logger = logging.getLogger(__name__)


class Run(NamedTuple):
    """A run that has ended, as a sweep's `measure` gets it.

    Attributes:
        config: Its settings.
        translator: The model as of the last step, with its tokenizer. After a divergence, as it was just before.
        metrics: The lines of its metrics.jsonl.
        diverged_at: The step at which it stopped being finite, or None.
    """

    config: Config
    translator: Any  # A `Translator` or a `LanguageModel`.
    metrics: list[dict[str, Any]]
    diverged_at: int | None


Measure = Callable[[Run], Mapping[str, Any]]


def final_loss(run: Run) -> float | None:
    return None if run.diverged_at else run.metrics[-1]["validation_loss"]


def task_scores(task: Task, run: Run) -> dict[str, Any]:
    """Returns BLEU and chrF, or a language model's scores. They are None for a model that can no longer write."""
    try:
        scores = task.scores(run.translator, final_loss(run))
    except FloatingPointError as error:
        _logger.warning("%s", error)
        scores = {}
    return dict.fromkeys(task.score_names) | scores


def failure(cause: str) -> Outcome:
    return {"status": "failed", "error": cause}


@dataclasses.dataclass(frozen=True)
class Job:
    """A run to train, and what to measure on it.

    Attributes:
        config: The run's settings.
        folder: Its work directory.
        label: Its name in progress bars and warnings.
        scores: Whether to compute the task's scores, such as BLEU.
        measure: The user's function that gives more columns.
        measure_digest: Names the file that holds the results of `measure`.
        programs: Those of the user's scorer and normalizer, in the process that chose the folder.
    """

    config: Config
    folder: Path
    label: str
    scores: bool = False
    measure: Measure | None = None
    measure_digest: str = ""
    programs: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def measured_file(self) -> Path:
        return self.folder / f"measured-{self.measure_digest}.json"

    def train(self, task: Task) -> Run:
        """Trains or resumes the run, or opens it if it is finished. One that diverges is returned too."""
        _limit_compiled_programs(self.config)
        try:
            translator = train_on(task, self.config, Workdir(self.folder), label=self.label)
        except Diverged as error:
            _logger.warning("%s: %s", self.label, error)
            return Run(self.config, error.translator, read_metrics(self.folder), error.step)
        return Run(self.config, translator, read_metrics(self.folder), None)

    def stored(self) -> Outcome | None:
        """Returns the outcome if all of it is known already."""
        parts = [_read(self.folder / name) for name in self._parts()]
        if any(part is None for part in parts):
            return None
        seconds = sum(part["seconds"] for part in parts if part)
        return {key: x for part in parts if part for key, x in part["values"].items()} | {"seconds": seconds}

    def run(self) -> Outcome:
        """Trains and measures what is not stored yet. An error becomes the outcome, and the next call tries again."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # A worker of an earlier sweep may still be at this run. If so, its result is awaited.
            with filelock.FileLock(self.folder / ".trial.lock"):
                if self.stored() is None:
                    self._measure_missing()
                return self.stored() or failure(f"the results in {self.folder} could not be read back")
        except (InputError, OSError) as error:
            return failure(str(error))
        except Exception as error:  # A user's code, or XLA, may raise anything.
            traceback.print_exc()
            return failure(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")

    def _parts(self) -> dict[str, Callable[[Task, Run], Mapping[str, Any]]]:
        """Returns each file that the outcome is kept in, and the function that gives its values."""
        parts: dict[str, Callable[[Task, Run], Mapping[str, Any]]] = {"outcome.json": self._training_outcome}
        if self.scores:
            parts["scores.json"] = _named_scores
        if self.measure is not None:
            parts[self.measured_file.name] = functools.partial(_measured, self.measure)
        return parts

    def _measure_missing(self) -> None:
        if user_code.programs(user_code.identify(self.config)) != self.programs:
            raise InputError(
                "your scorer or normalizer computes something else here than where the sweep began: a file that it "
                "reads has changed, it draws unseeded numbers, or a worker does not see what you set in its module"
            )
        start = time.monotonic()
        task = load_task(self.config)
        run = self.train(task)
        for name, measure in self._parts().items():
            if _read(self.folder / name) is None:
                values = measure(task, run)
                seconds = time.monotonic() - start
                part = {"format_version": migrations.OUTCOME_VERSION, "values": values, "seconds": seconds}
                write_atomically(self.folder / name, to_json(part))
                start = time.monotonic()

    def _training_outcome(self, task: Task, run: Run) -> Outcome:
        history = curves(self.folder)
        probes = history["probes"] or {"steps": [], "overall": {}}
        statistics = {name: probes["overall"][name] for name in STATISTICS if name in probes["overall"]}
        series = {name: (probes["steps"], values) for name, values in statistics.items()}
        series["loss"] = (history["curves"]["loss"]["steps"], history["curves"]["loss"]["values"])
        record = Workdir(self.folder).record()
        text_and_tokens = record["corpus"]["sha256"] + record["tokenizer_sha256"]
        return {
            "status": "diverged" if run.diverged_at else "finished",
            "validation_loss": final_loss(run),
            # A run that diverged at once has only the loss of a uniform guess.
            "initial_loss": run.metrics[0]["loss"] if run.metrics else math.log(run.translator.tokenizer.vocab_size),
            "diverged_at": run.diverged_at,
            **{name: values[-1] for name, values in statistics.items()},
            "details": {
                "curves": {name: _thinned(*curve) for name, curve in series.items()},
                "corpus": task.corpus.description,
                "tokens_digest": hashlib.sha256(text_and_tokens.encode()).hexdigest()[:12],
                "versions": versions(),
            },
        }


def _named_scores(task: Task, run: Run) -> Outcome:
    scores = task_scores(task, run)
    return {name: scores[name] for name in task.score_names}


def _measured(measure: Measure, task: Task, run: Run) -> Mapping[str, Any]:
    values = measure(run)
    if not isinstance(values, Mapping):
        raise InputError(f"measure must return a dictionary of columns, but returned {type(values).__name__}")
    if taken := values.keys() & RESERVED_NAMES:
        raise InputError(f"measure returns {min(taken)!r}, which every row has already; choose another name")
    return dict(values)


def _thinned(steps: list[int], values: Any) -> dict[str, Any]:
    kept = np.unique(np.linspace(0, len(steps) - 1, min(len(steps), _MOST_CURVE_POINTS)).round().astype(int))
    return {"steps": np.array(steps)[kept], "values": np.array(values, np.float32)[kept]}


def _read(path: Path) -> dict[str, Any] | None:
    """A file that is missing, damaged or outdated gives None, and is then made again from the run."""
    try:
        stored = json.loads(path.read_bytes())
        part = {"values": dict(stored["values"]), "seconds": float(stored["seconds"])}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return None if migrations.is_outdated_outcome(stored, Workdir(path.parent).metrics) else part


def _limit_compiled_programs(config: Config) -> None:
    compiled_as = compilation_key(config)
    if compiled_as not in _compiled_configs and len(_compiled_configs) >= _MOST_COMPILED_CONFIGS:
        jax.clear_caches()
        _compiled_configs.clear()
    _compiled_configs.add(compiled_as)
