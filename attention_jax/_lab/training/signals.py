"""Defers Ctrl-C, SIGTERM and a scheduler's warning until a run has saved a checkpoint."""

import contextlib
import itertools
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

# JAX stops at exactly one past the highest number that it has seen. A run's own steps would jump over that number when
# the signal comes before a resumed run's first step, or between two runs.
_steps_of_this_process = itertools.count(1)
_warning_signals: list[int] = []


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved a checkpoint.

    Args:
        message: Where the run stopped.
        signal_number: The signal, such as `signal.SIGINT` or `signal.SIGTERM`.
    """

    def __init__(self, message: str, signal_number: int):
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def saving_before(number: int) -> Iterator[None]:
    """Has a run in this block save when a scheduler's warning signal comes, and only then call its handler."""
    _warning_signals.append(number)
    try:
        yield
    finally:
        _warning_signals.remove(number)


@contextlib.contextmanager
def deferred_signals() -> Iterator[Callable[[], int | None]]:
    """Holds back a first Ctrl-C or SIGTERM, so that the loop can save.

    Yields a function that every process calls once in each step. It returns the signal's number at the step to stop
    at, which is the same on all processes, whichever of them got the signal.
    """
    if jax.distributed.is_initialized() and jax.config.values["jax_enable_preemption_service"]:
        # JAX's own handler has SIGTERM, and tells the other processes. Ctrl-C is passed on to it.
        with _recording([signal.SIGINT], then=lambda: signal.raise_signal(signal.SIGTERM)) as received:
            yield lambda: _signal_at_agreed_step(received)
    elif jax.process_count() > 1:
        # Without JAX's service the processes cannot agree, so a signal ends the run at its last checkpoint.
        yield lambda: None
    else:
        with _postponing(_warning_signals) as warned, _recording([signal.SIGINT, signal.SIGTERM]) as received:
            yield lambda: next(iter(received + warned), None)
        if received:
            raise Interrupted("stopped after the last step; run again to finish", received[0])


def _signal_at_agreed_step(received: list[int]) -> int | None:
    if not multihost_utils.reached_preemption_sync_point(next(_steps_of_this_process)):
        return None
    return received[0] if received else signal.SIGTERM


@contextlib.contextmanager
def _postponing(numbers: list[int]) -> Iterator[list[int]]:
    """Yields a list that records these signals, and passes the first on to its handler when the block ends."""
    received: list[int] = []
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def _recording(numbers: list[int], then: Callable[[], None] = lambda: None) -> Iterator[list[int]]:
    """Yields a list that records the first of these signals. A second one acts at once."""
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in numbers if in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def record(number: int, _: object) -> None:
        received.append(number)
        restore()
        then()

    for number in previous:
        signal.signal(number, record)
    try:
        yield received
    finally:
        restore()
