import io

import pytest

from attention_jax._cli.main import main


@pytest.fixture(autouse=True)
def _unconfigured(monkeypatch):
    """The command would change the allocator and the compilation cache of the whole test process."""
    monkeypatch.setattr("attention_jax.runtime.configure", lambda: None)


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main([*line.split(), *more]), *capsys.readouterr()

    return run
