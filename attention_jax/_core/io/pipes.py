"""Reading a pipe or a terminal as its lines arrive."""

import io
import select
import time
from collections.abc import Iterator
from typing import Any

from attention_jax._core.io.text import MAX_FILE_BYTES, decode_stream, split_lines

_BURST_BYTES = 2**22
# What has arrived waits this long for more, so that a fast writer's lines are decoded in large batches.
_WAIT_SECONDS = 0.05


def arriving_lines(stream: Any, name: str, encoding: str | None) -> Iterator[list[str]]:
    """Yields the lines that `text.decode_stream` would give for a buffered binary stream, without awaiting its end."""
    count = 0
    for block in _whole_lines(stream):
        # A blank line stands for each earlier one, so that an error names the line's number in the whole stream.
        text = decode_stream(io.BytesIO(b"\n" * count + block), name, encoding)
        lines = split_lines(text[count:])
        count += len(lines)
        yield lines


def _whole_lines(stream: Any) -> Iterator[bytes]:
    pending = bytearray()
    can_cut = True
    for burst in _bursts(stream):
        pending += burst
        # Gzip and UTF-16 have NUL bytes from their start, and cannot be cut at the byte of a line break.
        can_cut = can_cut and b"\x00" not in burst
        if can_cut and b"\n" in burst:
            end = pending.rindex(b"\n") + 1
            yield bytes(pending[:end])
            del pending[:end]
        if len(pending) > MAX_FILE_BYTES:
            break  # `decode_stream` refuses this much.
    if pending:
        yield bytes(pending)


def _bursts(stream: Any) -> Iterator[bytes]:
    """Yields the stream's bytes, each time that enough have come or that the first of them has waited long enough."""
    burst = bytearray()
    while more := stream.read1(_BURST_BYTES):
        if not burst:
            deadline = time.monotonic() + _WAIT_SECONDS
        burst += more
        if len(burst) >= _BURST_BYTES or not _has_more_by(deadline, stream):
            yield bytes(burst)
            burst.clear()
    yield bytes(burst)


def _has_more_by(deadline: float, stream: Any) -> bool:
    seconds = deadline - time.monotonic()
    try:
        return seconds > 0 and bool(select.select([stream], [], [], seconds)[0])
    except (OSError, ValueError):
        # Windows cannot wait on a pipe, and a stream in memory has no descriptor.
        return False
