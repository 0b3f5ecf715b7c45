"""Writing metrics.jsonl, and its copy for TensorBoard."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from attention_jax._io.storage import to_json
from attention_jax.errors import InputError


class MetricsLog:
    """The open log of a run.

    Opening cuts it back to the `size` in bytes that it had at the last checkpoint, since the steps from `next_step`
    on are about to be taken again.
    """

    def __init__(self, path: Path, *, size: int, next_step: int, tensorboard: bool):
        self._path = path
        self._board = None
        if tensorboard:
            self._board = import_summary_writer()(str(path.parent / "tensorboard"), purge_step=next_step)
        found = path.stat().st_size if path.exists() else 0
        if found < size:
            raise InputError(f"{path} has {found} bytes but had {size} at the last checkpoint; restore it to resume")
        self._file = path.open("ab", buffering=0)
        self._file.truncate(size)

    def write(self, line: dict[str, Any]) -> None:
        """Appends a line. TensorBoard gets its scalars, and each statistic's mean over a site's heads."""
        data = f"{to_json(line)}\n".encode()
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}; run again to resume", str(self._path)) from None
        if self._board is not None:
            scalars = {name: value for name, value in line.items() if name not in ("step", "attention")}
            for site, statistics in line.get("attention", {}).items():
                scalars |= {f"{name}/{site}": np.mean(x) for name, x in statistics.items() if np.ndim(x) == 1}
            for name, value in scalars.items():
                self._board.add_scalar(name, float(value), line["step"])

    def sync(self) -> int:
        """Makes the log durable, and returns its size."""
        os.fsync(self._file.fileno())
        return self._path.stat().st_size

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()


def import_summary_writer() -> Any:
    """Returns tensorboardX's writer class, or raises an error that says how to install it."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError("training.tensorboard needs the tensorboard extra: pip install tensorboardX") from None
    return SummaryWriter
