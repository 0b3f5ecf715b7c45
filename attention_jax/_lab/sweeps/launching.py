"""Runs a sweep's jobs in this process, in workers or on Slurm, and shows their progress."""

import contextlib
import logging
import re
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attention_jax._core.io.progress import progress_bar
from attention_jax._lab.runs.workdir import Workdir
from attention_jax._lab.sweeps.jobs import Job, Outcome, failure
from attention_jax._lab.sweeps.slurm import Slurm
from attention_jax._lab.sweeps.workers import Workers
from attention_jax._lab.training import leaks
from attention_jax.errors import InputError

_LOGGED_STEP = re.compile(rb'^\{"step": (\d+)', re.MULTILINE)
_LOG_TAIL_BYTES = 2**18
_logger = logging.getLogger(__name__)


def run_jobs(
    jobs: Sequence[Job], workdir: Path, *, workers: int, slurm: Mapping[str, Any] | None
) -> dict[Path, Outcome]:
    """Returns each outcome by its run's folder. Only the jobs that have none stored are run."""
    distinct = {job.folder: job for job in jobs}
    reused = {folder: stored for folder, job in distinct.items() if (stored := job.stored())}
    waiting = [job for folder, job in distinct.items() if folder not in reused]
    _logger.info("%d of the sweep's %d runs are done already", len(reused), len(distinct))
    outcomes = dict(reused)
    if not waiting or (slurm is None and workers == 0):
        ended = ((job, job.run()) for job in waiting)
    else:
        launcher = Workers(waiting, workers) if slurm is None else Slurm(waiting, workdir / "slurm", slurm)
        ended = _watch(launcher, waiting)
    with contextlib.closing(ended):
        for job, outcome in ended:
            outcomes[job.folder] = outcome
            _logger.info("%d of %d, %s: %s", len(outcomes), len(distinct), job.label, _in_words(outcome))
    # This comes last, so that this process holds no accelerator while the workers need it.
    return outcomes | _failures_of_leaks([distinct[folder] for folder in reused])


def _failures_of_leaks(reused: Sequence[Job]) -> dict[Path, Outcome]:
    """A stored result does not pass through the trainer's check, and may be from before there was one."""
    causes: dict[Any, str | None] = {}
    for job in reused:
        if job.config.model not in causes:
            try:
                leaks.check_users_parts(job.config)
                causes[job.config.model] = None
            except InputError as error:
                causes[job.config.model] = str(error)
    return {job.folder: failure(cause) for job in reused if (cause := causes[job.config.model])}


def _watch(launcher: Workers | Slurm, jobs: list[Job]) -> Generator[tuple[Job, Outcome], None, None]:
    """Yields each job and its outcome as it ends. One bar counts the steps of them all."""
    steps_done = [0] * len(jobs)
    left = len(jobs)
    total = sum(job.config.training.steps for job in jobs)
    with contextlib.closing(launcher), progress_bar("Sweep", total, "step") as bar:
        while left:
            for index, outcome in launcher.collect():
                left -= 1
                steps_done[index] = jobs[index].config.training.steps
                bar.clear()
                yield jobs[index], outcome
            running = launcher.running()
            for index in running:
                steps_done[index] = max(steps_done[index], _last_logged_step(jobs[index].folder))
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
