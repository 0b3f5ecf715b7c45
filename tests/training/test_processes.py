"""Real processes: killed ones, ones with several devices, and ones that train together."""

import shutil
import signal
import socket

import jax
import pytest
from numpy.testing import assert_allclose

from attention_jax import training
from tests.commands import assert_same_run, finish, set_flags, start, stored

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares processes on CPUs")

KILLED_WHILE_SAVING = """
import os, signal, sys
from attention_jax.cli.main import main
from attention_jax.runs import checkpoints

def sync(path):
    if (path.parent.parent / "3").exists():
        os.kill(os.getpid(), signal.SIGKILL)

checkpoints.sync = sync
main(sys.argv[1:])
"""


def assert_close_run(workdir, expected):
    losses = ([line["loss"] for line in training.read_metrics(run)] for run in (workdir, expected))
    assert_allclose(*losses, rtol=1e-5)
    assert_allclose(*(stored(run, 6, "model")["embedding"] for run in (workdir, expected)), atol=2e-4)


def test_a_run_killed_during_a_save_resumes_exactly(tiny_config, tiny_run, tmp_path):
    killed = start("train", f"--workdir={tmp_path}", *set_flags(tiny_run), program=("-c", KILLED_WHILE_SAVING))
    finish(killed, -signal.SIGKILL)
    assert training.read_metrics(tmp_path)[-1]["step"] == 6
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [".partial", "3"]
    training.train(tiny_config(), tmp_path)
    assert_same_run(tmp_path, tiny_run)


def test_four_devices_match_one_and_their_checkpoint_moves(tiny_config, tiny_run, tmp_path):
    finish(start("train", f"--workdir={tmp_path}", *set_flags(tiny_run), devices=4))
    assert "4 × cpu" in (tmp_path / "run.json").read_text()
    assert_close_run(tmp_path, tiny_run)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    training.train(tiny_config(), tmp_path)
    assert_close_run(tmp_path, tiny_run)


def test_two_processes_go_on_from_one_devices_checkpoint(tiny_run, run_copy):
    shutil.rmtree(run_copy / "checkpoints" / "6")
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = [f"--coordinator=127.0.0.1:{free.getsockname()[1]}", "--processes=2", *set_flags(tiny_run)]
    processes = [start("train", f"--workdir={run_copy}", *shared, f"--process_id={i}") for i in range(2)]
    try:
        first, second = map(finish, processes)
    finally:
        processes[1].kill()
    assert '"bleu"' in first
    assert "bleu" not in second
    assert_close_run(run_copy, tiny_run)
