"""Runs jobs as Slurm job arrays, through submitit."""

import dataclasses
import logging
import math
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from attention_jax._lab.runs.workdir import Workdir
from attention_jax._lab.sweeps.jobs import Job, Outcome, failure
from attention_jax._lab.sweeps.workers import pack, run_with_log, unpack
from attention_jax._lab.training.signals import Interrupted, saving_before
from attention_jax.errors import InputError

# submitit's own limit is five minutes. The warning signal comes `signal_delay_s` before the limit.
_DEFAULTS = {"job_name": "attention_jax", "time": 240, "signal_delay_s": 90}
# Slurm's formats are minutes[:seconds], hours:minutes:seconds and days-hours[:minutes[:seconds]].
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_MOST_JOBS_WITHOUT_PROGRESS = 4
_SECONDS_TO_AWAIT_WARNING = 120
# Slurm's MaxArraySize is 1,001 unless a cluster changes it.
_LARGEST_ARRAY = 1000
_logger = logging.getLogger(__name__)


class Slurm:
    """Submits the jobs, and has the methods of `Workers`.

    The work directory, the corpus and this Python must be at the same paths on the nodes.
    """

    poll_seconds = 2.0

    def __init__(self, jobs: Sequence[Job], folder: Path, options: Mapping[str, Any]):
        executor = _executor(folder, options)
        self._submitted: dict[int, Any] = {}
        for start in range(0, len(jobs), _LARGEST_ARRAY):
            calls = [_Requeueable(pack([job]), job.folder) for job in jobs[start : start + _LARGEST_ARRAY]]
            try:
                with executor.batch():
                    array = [executor.submit(call) for call in calls]
            except RuntimeError as error:
                self.close()
                cause = " ".join(str(error).strip().splitlines()[-2:])
                raise InputError(f"Slurm refused the jobs: {cause}") from None
            self._submitted |= enumerate(array, start)
            _logger.info("Submitted %d runs to Slurm, as job %s", len(array), array[0].job_id.partition("_")[0])

    def collect(self) -> Iterator[tuple[int, Outcome]]:
        for index, job in list(self._submitted.items()):
            if job.done():
                del self._submitted[index]
                try:
                    outcome = job.result()
                except RuntimeError:
                    outcome = failure(f"its job {job.job_id} ended as {job.state}; see {job.paths.stderr}")
                yield index, outcome

    def running(self) -> list[int]:
        return list(self._submitted)

    def close(self) -> None:
        """Cancels the jobs that are left. Those that are training save first."""
        for job in self._submitted.values():
            job.cancel(check=False)


@dataclasses.dataclass(frozen=True)
class _Requeueable:
    """What runs on a node. At a preemption or near the time limit, Slurm warns it and submitit queues it again.

    Attributes:
        saved_step: The run's last checkpoint when the job was last queued again.
        stalls: How many jobs in a row have ended without a newer one.
    """

    packed: bytes
    folder: Path
    saved_step: int = 0
    stalls: int = 0

    def __call__(self) -> Outcome:
        from submitit import JobEnvironment

        (job,) = unpack(self.packed)
        try:
            with saving_before(signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]):
                return run_with_log(job)
        except Interrupted:
            # SIGTERM begins both a preemption and a cancellation. The warning follows the one, and SIGKILL the other.
            time.sleep(_SECONDS_TO_AWAIT_WARNING)
            raise

    def checkpoint(self) -> Any:
        """Returns what submitit is to queue, unless the jobs are too short to get anywhere."""
        from submitit.helpers import DelayedSubmission

        saved_step = max(Workdir(self.folder).checkpoints.steps(), default=0)
        stalls = 0 if saved_step > self.saved_step else self.stalls + 1
        if stalls == _MOST_JOBS_WITHOUT_PROGRESS:
            raise InputError(f"{stalls} Slurm jobs in a row were stopped before they got further; raise their time")
        return DelayedSubmission(dataclasses.replace(self, saved_step=saved_step, stalls=stalls))


def _executor(folder: Path, options: Mapping[str, Any]) -> Any:
    # Otherwise its import configures logging, which closes every handler that the program has.
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
    try:
        import submitit
    except ImportError:
        raise InputError("running on Slurm needs the slurm extra: pip install submitit") from None
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("running on Slurm needs its commands, but sbatch and srun are not on the PATH")
    # By default it gives up at the fourth time limit, however far each job got.
    executor = submitit.SlurmExecutor(folder, max_num_timeout=sys.maxsize)
    parameters = _parameters(options)
    try:
        executor.update_parameters(**parameters)
    except ValueError as error:
        raise InputError(f"wrong option for Slurm: {' '.join(str(error).split())}") from None
    return executor


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    parameters: dict[str, Any] = _DEFAULTS | dict(options)
    minutes = _minutes(parameters["time"])
    delay = parameters["signal_delay_s"]
    if not isinstance(delay, int):
        raise InputError(f"Slurm's signal_delay_s must be a whole number of seconds, got {delay!r}")
    if 0 < 60 * minutes <= delay:
        raise InputError(
            f"Slurm's time must be over {delay} seconds, which is how long before it a job is told to save"
        )
    # Some clusters queue a job again only if it asked for that.
    additional = {"requeue": True} | dict(parameters.get("additional_parameters") or {})
    return parameters | {"time": minutes, "additional_parameters": additional}


def _minutes(limit: Any) -> int:
    """Converts a time limit to whole minutes, as submitit needs it, rounding up as Slurm does. 0 is no limit."""
    text = str(limit).strip()
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (found := _TIME.fullmatch(text)):
        raise InputError(f"Slurm's time must be minutes, or a time such as 04:00:00 or 2-12, but got {limit!r}")
    days, clock = found.groups()
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60)
