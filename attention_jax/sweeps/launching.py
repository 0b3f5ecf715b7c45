"""Getting every trial's outcome, wherever it runs, and showing how far they are."""

import contextlib
import logging
import re
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from attention_jax._io.progress import progress_bar
from attention_jax.errors import InputError
from attention_jax.runs.workdir import Workdir
from attention_jax.sweeps.trials import Outcome, Trial, failure
from attention_jax.training import leaks

_LOGGED_STEP = re.compile(rb'^\{"step": (\d+)', re.MULTILINE)
_LOG_TAIL_BYTES = 2**18
_logger = logging.getLogger(__name__)


class _Launcher(Protocol):
    """Trials that run elsewhere, each known by its place in the list."""

    poll_seconds: float

    def collect(self) -> Iterator[tuple[int, Outcome]]:
        """Yields those that have ended since the last call."""

    def running(self) -> list[int]:
        """Returns those that may be training now."""

    def close(self) -> None:
        """Stops those that are left."""


def outcomes_of(
    trials: Sequence[Trial], workdir: Path, *, workers: int, slurm: Mapping[str, Any] | None
) -> dict[Path, Outcome]:
    """Returns each outcome by its run's folder. Only the trials that have none stored are run."""
    distinct = {trial.folder: trial for trial in trials}
    reused = {folder: stored for folder, trial in distinct.items() if (stored := trial.stored())}
    waiting = [trial for folder, trial in distinct.items() if folder not in reused]
    _logger.info("%d of the sweep's %d runs are done already", len(reused), len(distinct))
    outcomes = dict(reused)
    if not waiting or (slurm is None and workers == 0):
        ended = ((trial, trial.conduct()) for trial in waiting)
    else:
        ended = _watch(_launcher(waiting, workdir, workers, slurm), waiting)
    with contextlib.closing(ended):
        for trial, outcome in ended:
            outcomes[trial.folder] = outcome
            _logger.info("%d of %d, %s: %s", len(outcomes), len(distinct), trial.label, _in_words(outcome))
    # This comes last, so that this process holds no accelerator while the workers need it.
    return outcomes | _failures_of_leaks([distinct[folder] for folder in reused])


def _failures_of_leaks(reused: Sequence[Trial]) -> dict[Path, Outcome]:
    """A stored result does not pass through the trainer's check, and may be from before there was one."""
    causes: dict[Any, str | None] = {}
    for trial in reused:
        if trial.config.model not in causes:
            try:
                leaks.check_users_parts(trial.config)
                causes[trial.config.model] = None
            except InputError as error:
                causes[trial.config.model] = str(error)
    return {trial.folder: failure(cause) for trial in reused if (cause := causes[trial.config.model])}


def _launcher(trials: list[Trial], workdir: Path, workers: int, slurm: Mapping[str, Any] | None) -> _Launcher:
    from attention_jax.sweeps.processes import Processes
    from attention_jax.sweeps.slurm import Slurm

    return Processes(trials, workers) if slurm is None else Slurm(trials, workdir / "slurm", slurm)


def _watch(launcher: _Launcher, trials: list[Trial]) -> Generator[tuple[Trial, Outcome], None, None]:
    """Yields each trial and its outcome as it ends. One bar counts the steps of them all."""
    steps_done = [0] * len(trials)
    left = len(trials)
    total = sum(trial.config.training.steps for trial in trials)
    with contextlib.closing(launcher), progress_bar("Sweep", total, "step") as bar:
        while left:
            for index, outcome in launcher.collect():
                left -= 1
                steps_done[index] = trials[index].config.training.steps
                bar.clear()
                yield trials[index], outcome
            running = launcher.running()
            for index in running:
                steps_done[index] = max(steps_done[index], _last_logged_step(trials[index].folder))
            bar.update(sum(steps_done) - bar.n)
            # The more logs there are to look at, the less often a shared file system is asked for them.
            time.sleep(launcher.poll_seconds * (1 + len(running) // 50) * bool(left))


def _last_logged_step(folder: Path) -> int:
    try:
        with Workdir(folder).metrics.open("rb") as log:
            log.seek(max(log.seek(0, 2) - _LOG_TAIL_BYTES, 0))
            return max(map(int, _LOGGED_STEP.findall(log.read())), default=0)
    except OSError:
        return 0


def _in_words(outcome: Outcome) -> str:
    if outcome["status"] == "failed":
        return f"failed: {outcome['error']}"
    if outcome["status"] == "diverged":
        return f"diverged at step {outcome['diverged_at']}"
    return f"validation loss {outcome['validation_loss']:.4g}"
