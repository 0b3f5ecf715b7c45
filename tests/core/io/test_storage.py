import errno
import os

import numpy as np
import pytest

from attention_jax._core.io import storage


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    storage.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(storage, "sync", full)
    with pytest.raises(OSError, match=r"No space left.*file'"):
        storage.write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_json_is_strict_and_keeps_float32_short():
    assert storage.to_json({"a": np.float32([0.1, np.nan]), "b": (np.inf,)}) == '{"a": [0.1, null], "b": [null]}'
