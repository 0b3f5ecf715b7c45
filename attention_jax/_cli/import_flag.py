"""Running the files that --import names. Nothing else makes the command run a user's code."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from attention_jax._core.io.text import missing_file
from attention_jax.errors import InputError

_files: set[str] = set()


def run_files(names: Sequence[str]) -> None:
    """Runs each file once. As with `python FILE`, it can import the modules that lie beside it."""
    for name in names:
        path = Path(name).resolve()
        if not path.exists():
            raise missing_file(Path(name))
        if path.is_dir():
            raise InputError(f"--import needs a Python file, but {name} is a folder")
        _files.add(str(path))
        if str(path.parent) not in sys.path:
            # At the end of the path, a user's own random.py or tokenizers.py cannot hide a library.
            sys.path.append(str(path.parent))
        try:
            runpy.run_path(str(path), run_name="__imported__")
        except SyntaxError as error:
            raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from None


def describe_failure(error: Exception) -> str | None:
    """Returns the place and the message of an error that passed through an imported file, and None for any other."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _files]
    if not frames:
        return None
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {kind}{error}"
