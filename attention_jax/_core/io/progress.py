"""Progress bars, on standard error."""

import sys

from tqdm import tqdm


def progress_bar(label: str, total: int, unit: str, *, done: int = 0, show: bool = True, leave: bool = True) -> tqdm:
    """Returns a bar that appears only once the work has taken two seconds, and that seldom redraws in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        delay=2,
        mininterval=interval,
        miniters=1,
        disable=not show,
        leave=leave,
    )
