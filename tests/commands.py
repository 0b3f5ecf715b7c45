"""Running the command, stepping into a run, and reading what it stored without the library's loader."""

import html
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from attention_jax._cli.main import main
from attention_jax._lab.training.learner import Learner


def start(*arguments, devices=1, program=("-m", "attention_jax")):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, output + errors
    return output


def results_of(folder):
    return json.loads((folder / "results.json").read_bytes())


def report_of(workdir):
    """The text of a run's report, without its figures."""
    assert main(["report", str(workdir), f"--output={workdir / 'runs.html'}"]) == 0
    return html.unescape(re.sub(r"<[^>]*>", "", (workdir / "runs.html").read_text(encoding="utf-8")))


def set_flags(workdir):
    """The flags that repeat a run."""
    return [f"--set={key}={value}" for key, value in json.loads((workdir / "run.json").read_text())["config"].items()]


def stored(workdir, step, item):
    return ocp.PyTreeCheckpointer().restore(Path(workdir, "checkpoints", str(step), item))


def tree_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(first, second, step=6):
    assert (first / "metrics.jsonl").read_text() == (second / "metrics.jsonl").read_text()
    for item in ("model", "optimizer"):
        np.testing.assert_equal(stored(first, step, item), stored(second, step, item))


def before_step(monkeypatch, number, action):
    """Calls `action(learner)` just before that step of any run in this process."""
    take_step = Learner.step

    def step(learner, batch, step, **options):
        if step == number:
            action(learner)
        return take_step(learner, batch, step, **options)

    monkeypatch.setattr(Learner, "step", step)


def forbid_training(monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_, **__: pytest.fail("a stored run was trained again"))
