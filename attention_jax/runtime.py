"""Process-wide settings that make JAX faster. The command applies them; importing the library never does."""

import contextlib
import ctypes
import functools
import glob
import platform
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from attention_jax._core.io.storage import cache_folder

__all__ = ["configure"]

# The numbers of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_CACHE_WARNING = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '([^']+)'")


def configure() -> None:
    """Keeps compiled programs in the user's cache folder, and has glibc keep freed memory.

    Call it before JAX computes anything. A compilation cache that is already set is left as it is.

    XLA asks for its scratch memory anew on every call. By default glibc maps and unmaps blocks that large, and the
    page faults can take a third of a training step on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        # Without a writable home folder there is no cache, and each process compiles its programs again.
        with contextlib.suppress(OSError, RuntimeError):
            folder = cache_folder("compiled")
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            warnings.showwarning = functools.partial(_drop_bad_entries, folder, warnings.showwarning)


def _drop_bad_entries(
    folder: Path, show: Callable[..., None], warning: Warning | str, *details: Any, **more: Any
) -> None:
    """Deletes the programs that JAX warns it could not read or write, and shows any other warning.

    JAX writes an entry in place and never replaces it, so one that a kill or a full disk cut short would stay for good.
    """
    if not (found := _CACHE_WARNING.match(str(warning))):
        show(warning, *details, **more)
        return
    for entry in folder.glob(f"{glob.escape(found[1])}-*"):
        with contextlib.suppress(OSError):
            entry.unlink()
