"""A recording: the directory that a `Recorder` writes.

recorder.json            marks the directory as a recording, and has the format's version
metrics.jsonl            a line for each call of `write`, in the order of the steps
replaced/N/              a recording of the steps that the Nth restart took again
tensorboard/attention/   the copy for TensorBoard, if one was asked for
"""

import itertools
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import jax

from attention_jax import __version__
from attention_jax._io.storage import sync, to_json, write_atomically
from attention_jax.errors import InputError
from attention_jax.runs import migrations, ownership
from attention_jax.runs.metrics_log import MetricsLog, is_last_and_unfinished

FORMAT = "attention_jax recording"
# A line starts with its step, so a restart need not parse a log of gigabytes.
_STEP = re.compile(rb'\{"step": ?(\d+)[,}]')
_logger = logging.getLogger(__name__)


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

    def open_log(self, next_step: int, *, tensorboard: bool) -> MetricsLog:
        """Starts the recording, or moves the lines from `next_step` on out of its log. The caller holds the lock."""
        if not self.exists():
            versions = {"attention_jax": __version__, "jax": jax.__version__}
            record = {"format": FORMAT, "format_version": migrations.FORMAT_VERSION, "versions": versions}
            write_atomically(self._record, to_json(record, indent=1))
        size, later_steps = self._split_at(next_step)
        if later_steps:
            copy = self._copy_from(size)
            _logger.warning(
                "%s goes on from step %d, so its earlier record of steps %d to %d is now in %s",
                *(self.path, next_step, later_steps[0], later_steps[-1], copy),
            )
        # It has a folder of its own, since a restart hides the later events of every file in that folder.
        board = self.path / "tensorboard" / "attention" if tensorboard else None
        return MetricsLog(self.metrics, size=size, next_step=next_step, tensorboard=board)

    def _split_at(self, next_step: int) -> tuple[int, list[int]]:
        """Returns the size of the whole lines that come before a step, and the steps of the other lines."""
        size = 0
        later_steps: list[int] = []
        with self.metrics.open("a+b") as file:
            file.seek(0)
            for text in file:
                if is_last_and_unfinished(text):
                    break
                if (step := _step_of(text)) >= next_step:
                    later_steps.append(step)
                if not later_steps:
                    size += len(text)
                    if not text.endswith(b"\n"):
                        size += file.write(b"\n")
                        break
        return size, later_steps

    def _copy_from(self, start: int) -> Path:
        """Copies the log, from a byte on, into a new recording, and returns its path once it is on the disk."""
        folders = (self.path / "replaced" / str(number) for number in itertools.count(1))
        copy = Recording(next(folder for folder in folders if not folder.exists()))
        write_atomically(copy._record, self._record.read_bytes())
        with self.metrics.open("rb") as source, copy.metrics.open("xb") as target:
            source.seek(start)
            shutil.copyfileobj(source, target)
        for path in (copy.metrics, copy.path, copy.path.parent, self.path):
            sync(path)
        return copy.path


def _step_of(text: bytes) -> int:
    """Returns -1 for a damaged line. A report names such a line, but it should not stop a training run."""
    try:
        return int(match[1] if (match := _STEP.match(text)) else json.loads(text)["step"])
    except (ValueError, KeyError, TypeError):
        return -1
