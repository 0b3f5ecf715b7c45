"""A Slurm job that is stopped saves its run, and the next job resumes it. submitit's local executor runs the jobs."""

import os
import signal
import sys
import time

import pytest

from attention_jax import training
from attention_jax._lab.runs.workdir import Workdir
from attention_jax._lab.sweeps import slurm
from attention_jax._lab.sweeps.jobs import Job
from attention_jax._lab.training.signals import saving_before
from attention_jax.errors import InputError
from tests.commands import before_step

# Otherwise its import configures logging.
os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
submitit = pytest.importorskip("submitit")

SMALL = {"model.decoder_layers": 1, "model.width": 16, "data.max_length": 16, "data.tokens": "bytes"}
ENDLESS = {"training.batch_tokens": 32, "training.steps": 10**6, "training.checkpoint_every": 10**6}


@pytest.fixture
def executor_for(tmp_path, monkeypatch):
    """The real executor for these options. Nothing is submitted to it."""
    monkeypatch.setattr("shutil.which", lambda name: name)
    return lambda **options: slurm._executor(tmp_path / "slurm", options)


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        (240, 240),
        ("240", 240),
        ("90:01", 91),
        ("04:00:00", 240),
        ("2-12", 3600),
        ("1-0:30", 1470),
        ("1-01:01:01", 1502),
        ("UNLIMITED", 0),
        (0, 0),
    ],
)
def test_each_time_format_becomes_minutes(executor_for, limit, minutes):
    script = executor_for(time=limit)._make_submission_file_text("command", "job")
    assert f"#SBATCH --time={minutes}\n" in script
    assert "#SBATCH --requeue\n" in script


@pytest.mark.parametrize(("limit", "cause"), [("4h", "such as 04:00:00"), ("1:2:3:4", "such as"), (1, "over 90 sec")])
def test_a_time_that_cannot_work_is_refused(executor_for, limit, cause):
    with pytest.raises(InputError, match=cause):
        executor_for(time=limit)


def test_jobs_that_get_nowhere_are_not_queued_forever(tmp_path):
    task = slurm._Requeueable(None, tmp_path)
    for _ in range(3):
        task = task.checkpoint().function
    with pytest.raises(InputError, match="4 Slurm jobs in a row"):
        task.checkpoint()


@pytest.mark.parametrize(
    "signals", [[signal.SIGUSR2], [signal.SIGTERM, signal.SIGUSR2], [signal.SIGUSR2, signal.SIGTERM]]
)
def test_the_warning_reaches_its_handler_only_after_the_save(signals, tiny_config, tmp_path, monkeypatch):
    before_step(monkeypatch, 2, lambda _: [signal.raise_signal(number) for number in signals])
    previous = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(f"saved {Workdir(tmp_path).checkpoints.steps()}"))
    try:
        with saving_before(signal.SIGUSR2), pytest.raises(SystemExit, match=r"saved \[2\]"):
            training.train(tiny_config(), tmp_path)
    finally:
        signal.signal(signal.SIGUSR2, previous)


def wait_for(condition, job):
    while not condition():
        assert not job.done(), job.stderr()
        time.sleep(0.1)


@pytest.mark.long
def test_a_job_saves_at_its_limit_and_at_a_preemption_and_the_next_resumes(executor_for, tmp_path, monkeypatch):
    real = executor_for(time="04:00:00")
    local = submitit.LocalExecutor(tmp_path / "slurm", max_num_timeout=real.max_num_timeout)
    # The job's program notes its process id, where Slurm would know it.
    (tmp_path / "python").write_text(f'#!/bin/sh\necho $$ > {tmp_path / "pid"}\nexec {local.python} "$@"\n')
    local.python = f"sh {tmp_path / 'python'}"
    local.update_parameters(timeout_min=real.parameters["time"])
    monkeypatch.setattr(slurm, "_executor", lambda folder, options: local)
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question.\n" * 20)
    config = training.load_config("lm_tiny", SMALL | ENDLESS | {"data.path": str(tmp_path / "text.txt")})
    run = Workdir(tmp_path / "run")
    launcher = slurm.Slurm([Job(config, run.path, "run")], tmp_path / "slurm", {})
    (job,) = launcher._submitted.values()

    def last_logged():
        return max((line["step"] for line in training.read_metrics(run.path)), default=0) if run.has_begun() else 0

    def send(number):
        os.kill(int((tmp_path / "pid").read_text()), number)

    def last_saved():
        return max(run.checkpoints.steps(), default=0)

    try:
        wait_for(last_logged, job)
        send(signal.SIGUSR2)
        wait_for(last_saved, job)
        first = last_saved()
        wait_for(lambda: last_logged() > first, job)
        # A preemption begins with SIGTERM.
        send(signal.SIGTERM)
        wait_for(lambda: last_saved() > first, job)
        second = last_saved()
        send(signal.SIGUSR2)
        wait_for(lambda: last_logged() > second, job)
    finally:
        launcher.close()
        job._process.wait()
    log = (run.path / "log.txt").read_text()
    assert [f"after step {step}\n" in log for step in (first, second)] == [True, True]
    assert not (run.path / "replaced").exists()
