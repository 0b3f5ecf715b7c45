"""Where in the user's program an operation is: its source line, and its scopes."""

import functools
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attention_jax._probe.reader.nodes import Node

# A line in one of these says less about a model than the line that called it.
_LIBRARIES = ("jax", "flax", "equinox", "haiku", "keras", "attention_jax", "jaxtyping", "beartype")
_PYTHON = Path(sysconfig.get_path("stdlib"))


def source_line(node: Node) -> str:
    """Returns "path:line" of the innermost line outside JAX and its libraries, or else of the innermost but JAX's."""
    frames = list(_frames(node))
    own = [frame for frame in frames if _library_of(frame.file_name) is None]
    beyond_jax = [frame for frame in frames if _library_of(frame.file_name) not in ("jax", "python")]
    return next((f"{frame.file_name}:{frame.line_num}" for frame in own + beyond_jax), "unknown")


def library_functions(node: Node) -> Iterator[tuple[str | None, str]]:
    """Yields the library and the name of each function that the node was called through, innermost first."""
    return ((_library_of(frame.file_name), frame.function_name) for frame in _frames(node))


def scopes(node: Node) -> list[str]:
    """Returns the `jax.named_scope`s around the node, outermost first. Linen and Haiku open one for each module."""
    return _name_stack(node, "Scope")


def is_in_backward_pass(node: Node) -> bool:
    return "transpose" in _name_stack(node, "Transform")


def _name_stack(node: Node, kind: str) -> list[str]:
    # The name stack and the traceback of an equation both start anew in each jaxpr.
    entries = [entry for each in (*node.callers, node) for entry in each.eqn.source_info.name_stack.stack]
    return [entry.name for entry in entries if type(entry).__name__ == kind]


def _frames(node: Node) -> Iterator[Any]:
    for each in (node, *reversed(node.callers)):
        if (traceback := each.eqn.source_info.traceback) is not None:
            yield from traceback.frames


@functools.cache
def _library_of(file_name: str) -> str | None:
    folders = Path(file_name).parents
    for name in _LIBRARIES:
        if any(Path(folder) in folders for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    is_installed = any(folder.name in ("site-packages", "dist-packages") for folder in folders)
    return "python" if _PYTHON in folders and not is_installed else None
