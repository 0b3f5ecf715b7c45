"""Deferring Ctrl-C and SIGTERM until a run has saved a checkpoint."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved a checkpoint.

    Args:
        message: Where the run stopped.
        signal_number: `signal.SIGINT` or `signal.SIGTERM`.
    """

    def __init__(self, message: str, signal_number: int):
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def deferred_signals(enabled: bool) -> Iterator[list[int]]:
    """Yields a list that records a first Ctrl-C or SIGTERM, so that the loop can save. A second one acts at once.

    Several processes would have to agree on a step to save. They pass `enabled=False`, and a signal then ends the
    run at its last checkpoint.
    """
    received: list[int] = []
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if enabled and in_main_thread}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def record(number: int, _: object) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, record)
    try:
        yield received
    finally:
        restore()
    if received:
        raise Interrupted("stopped after the last step; run again to finish", received[0])
