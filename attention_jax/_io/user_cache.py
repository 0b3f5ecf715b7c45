"""Where downloads and compiled programs are kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Returns a folder under $XDG_CACHE_HOME/attention_jax, by default ~/.cache/attention_jax. It may not exist."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attention_jax" / name
