"""Runs jobs in other processes on this machine. Both sides are here: `Workers` in the sweep, and `serve` in a worker.

The sweep writes the packed jobs to a worker's input, and then the index of one job at a time. The worker answers each
with its outcome. When its input ends, because the sweep has stopped or died, it saves its run and stops.

A ready-made pool does not fit. That of multiprocessing runs the user's script again, and fails every run when one
worker dies. Loky's replaces a worker whose memory grows, and with it all that the worker has compiled.
"""

import collections
import contextlib
import io
import logging
import marshal
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import cloudpickle

from attention_jax import runtime
from attention_jax._lab.sweeps.jobs import Job, Outcome, failure
from attention_jax._models.nn import registry
from attention_jax.errors import InputError


class Workers:
    """Gives each worker the next job when it has finished one. A worker that dies is replaced."""

    poll_seconds = 0.1

    def __init__(self, jobs: Sequence[Job], workers: int):
        packed = pack(jobs)
        count = min(workers, len(jobs))
        self._idle = [_Worker(packed, _environment(number, count)) for number in range(count)]
        self._busy: dict[int, tuple[_Worker, Future[Outcome]]] = {}
        self._waiting = list(range(len(jobs)))[::-1]
        self._threads = ThreadPoolExecutor(count)

    def collect(self) -> Iterator[tuple[int, Outcome]]:
        """Yields the index and the outcome of each job that has ended since the last call, and starts the next."""
        for index, (worker, answer) in list(self._busy.items()):
            if answer.done():
                del self._busy[index]
                self._idle.append(worker)
                yield index, answer.result()
        while self._idle and self._waiting:
            worker = self._idle.pop()
            index = self._waiting.pop()
            worker.start_if_needed()
            self._busy[index] = (worker, self._threads.submit(worker.run, index))

    def running(self) -> list[int]:
        """Returns the indices of the jobs that may be training now."""
        return list(self._busy)

    def close(self) -> None:
        """Has each run that is still going save and stop, and waits for that."""
        workers = [*self._idle, *(worker for worker, _ in self._busy.values())]
        for worker in workers:
            worker.close_input()
        self._threads.shutdown()
        for worker in workers:
            worker.wait()


class _Worker:
    """The sweep's handle on one worker process."""

    def __init__(self, packed: bytes, environment: dict[str, str]):
        self._packed = packed
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent = b""

    def start_if_needed(self) -> None:
        if self._process is None:
            # In a session of its own, Ctrl-C does not reach it. That would be a second signal, which saves nothing.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
                start_new_session=True,
            )
            self._unsent = pickle.dumps(self._packed)

    def run(self, index: int) -> Outcome:
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            process.stdin.write(self._unsent + pickle.dumps(index))
            process.stdin.flush()
            self._unsent = b""
            return pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.close_input()
            self.wait()
        if process.returncode == -9:
            return failure("its process was killed, as happens when memory runs out")
        return failure(f"its process ended with status {process.returncode}")

    def close_input(self) -> None:
        if (process := self._process) and process.stdin:
            with contextlib.suppress(OSError):
                process.stdin.close()

    def wait(self) -> None:
        if (process := self._process) and process.stdout:
            process.wait()
            process.stdout.close()
        self._process = None


def _environment(number: int, count: int) -> dict[str, str]:
    """Divides the listed GPUs among the workers. If they must share one, none takes its memory in advance."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    devices = list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    share = len(devices) // count
    if devices:
        own = devices[number * share : (number + 1) * share] or [devices[number % len(devices)]]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if count > 1 and not share:
        environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return environment


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops the name of a function's file, which a traceback needs. marshal keeps it."""

    dispatch_table = collections.ChainMap(  # noqa: RUF012
        {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}, cloudpickle.Pickler.dispatch_table
    )


def pack(jobs: Sequence[Job]) -> bytes:
    """Serializes the jobs with the user's code that they need, for a worker or a Slurm node."""
    specs = [job.config.model.attention for job in jobs]
    registered = {
        kind: {name: part for name, part in parts.items() if any(getattr(spec, kind) == name for spec in specs)}
        for kind, parts in registry.REGISTERED.items()
    }
    stream = io.BytesIO()
    # The path is a pickle of its own, because the user's modules can be found only once it is set.
    pickle.dump(sys.path, stream)
    try:
        _Pickler(stream).dump((registered, list(jobs)))
    except Exception as error:  # An object's own pickling may raise anything.
        raise InputError(f"your code cannot be sent to another process ({error}); set workers to 0") from None
    return stream.getvalue()


def unpack(packed: bytes) -> list[Job]:
    """Sets this process up as a worker, and returns the jobs."""
    stream = io.BytesIO(packed)
    sys.path += [folder for folder in pickle.load(stream) if folder not in sys.path]
    runtime.configure()
    registered, jobs = pickle.load(stream)
    for kind, parts in registered.items():
        registry.REGISTERED[kind] |= parts
    return jobs


def run_with_log(job: Job) -> Outcome:
    """Runs a job, and sends its progress, warnings and traceback to a log in its folder."""
    job.folder.mkdir(parents=True, exist_ok=True)
    logger = logging.getLogger("attention_jax")
    with (job.folder / "log.txt").open("a", buffering=1, encoding="utf-8") as log, contextlib.redirect_stderr(log):
        logger.handlers = [logging.StreamHandler(log)]
        logger.setLevel(logging.INFO)
        logger.propagate = False
        return job.run()


def serve() -> None:
    """The main function of a worker process."""
    # The two pipes are moved aside, so that a user's `print` or `input` cannot disturb them.
    requests = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, messages), daemon=True).start()
    # Unpacking the jobs once lets the runs share what they compile.
    jobs = unpack(messages.get())
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        while True:
            pickle.dump(run_with_log(jobs[messages.get()]), answers)
            answers.flush()


def _listen(requests: BinaryIO, messages: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(requests))
    os.kill(os.getpid(), signal.SIGTERM)
