"""Reads and writes the files of a recording, which is the directory that a `Recorder` fills.

recorder.json            marks the directory as a recording, and has the format's version
metrics.jsonl            a line for each call of `write`, in the order of the calls
replaced/N/              a recording of the steps that the Nth restart took again
tensorboard/attention/   the copy for TensorBoard, if one was asked for
"""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from attention_jax import __version__
from attention_jax._core.io.storage import sync, to_json, write_atomically
from attention_jax._lab.runs import migrations, ownership
from attention_jax._lab.runs.metrics_log import is_last_and_unfinished, next_replaced_folder
from attention_jax.errors import InputError

FORMAT = "attention_jax recording"
# A line ends with its statistics. Cutting them off spares a restart from parsing a log of gigabytes.
_STATISTICS = re.compile(rb'(, "attention":).*', re.DOTALL)
_logger = logging.getLogger(__name__)


class Series:
    """How far each name in a log has got, which tells a restart from a value that merely comes late."""

    def __init__(self) -> None:
        self._newest_step = 0
        self._last_steps: dict[str, int] = {}
        # The loop's own names. Those of an evaluation in the background always lag, and may come in any order.
        self._leading: set[str] = set()

    def add(self, step: int, names: Iterable[str]) -> None:
        self._newest_step = max(self._newest_step, step)
        for name in names:
            self._last_steps[name] = max(self._last_steps.get(name, step), step)
            if step == self._newest_step:
                self._leading.add(name)

    def has_reached(self, name: str, step: int) -> bool:
        """Whether the loop has written this name for this step or a later one."""
        return name in self._leading and self._last_steps[name] >= step


class Recording:
    """The files of one recording. Making one touches nothing on the disk."""

    def __init__(self, path: Path):
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self._record = path / "recorder.json"

    def exists(self) -> bool:
        return self._record.exists()

    def record(self) -> dict[str, Any]:
        """Returns recorder.json: the format, its version, and the versions of the libraries that began it."""
        try:
            record = json.loads(self._record.read_bytes())
            is_ours = record["format"] == FORMAT
            version = record["format_version"]
        except (ValueError, KeyError, TypeError):
            is_ours = False
        if not is_ours:
            raise InputError(f"{self._record} is damaged, or was not written by a Recorder")
        migrations.check_version(version, self.path)
        return record

    def check_writable(self) -> None:
        """Raises an error if recording here could change a file that no recorder wrote. It writes nothing."""
        ownership.check(self.path, "recording")
        if self.exists():
            self.record()

    def begin(self) -> tuple[int, Series]:
        """Starts the recording if it is new. Returns the size of its whole lines, and how far they got.

        The caller holds the lock.
        """
        if not self.exists():
            versions = {"attention_jax": __version__, "jax": jax.__version__}
            record = {"format": FORMAT, "format_version": migrations.FORMAT_VERSION, "versions": versions}
            write_atomically(self._record, to_json(record, indent=1))
        size = 0
        series = Series()
        with self.metrics.open("a+b") as file:
            file.seek(0)
            for text in file:
                if is_last_and_unfinished(text):
                    break
                series.add(*_step_and_names(text))
                size += len(text)
                if not text.endswith(b"\n"):
                    size += file.write(b"\n")
                    break
        return size, series

    def set_aside(self, first_step: int, *, before_byte: int) -> None:
        """Moves the lines from a step on into a new recording, but for those that start at `before_byte` or later."""
        copy = Recording(next_replaced_folder(self.path))
        write_atomically(copy._record, self._record.read_bytes())
        partial = self.metrics.with_name(f".{self.metrics.name}.partial")
        moved_steps = []
        with self.metrics.open("rb") as log, copy.metrics.open("xb") as moved, partial.open("wb") as kept:
            for text in log:
                step, _ = _step_and_names(text)
                if step >= first_step and log.tell() <= before_byte:
                    moved_steps.append(step)
                    moved.write(text)
                else:
                    kept.write(text)
        # The log changes only once both parts are on the disk.
        for path in (partial, copy.metrics, copy.path, copy.path.parent, self.path):
            sync(path)
        partial.replace(self.metrics)
        _logger.warning(
            "%s goes on from step %d, so its earlier record of steps %d to %d is now in %s",
            *(self.path, first_step, min(moved_steps), max(moved_steps), copy.path),
        )


def _step_and_names(text: bytes) -> tuple[int, list[str]]:
    """Gives step -1 for a damaged line. A report names such a line, but it should not stop a training run."""
    try:
        line = json.loads(_STATISTICS.sub(rb"\1 0}", text) if text.startswith(b'{"step"') else text)
        return int(line.pop("step")), list(line)
    except (ValueError, KeyError, TypeError, AttributeError):
        return -1, []
