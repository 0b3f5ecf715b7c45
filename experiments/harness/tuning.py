"""Chooses a learning rate, from a grid that grows until the best rate has a worse one on each side."""

from collections.abc import Callable, Sequence

# No result is reported for this seed, so a lucky choice of rate cannot flatter one.
SEED = 1000
_MOST_RATES = 8


def search(loss_at: Callable[[float], float], start: Sequence[float]) -> dict[float, float]:
    """Returns the loss at each rate that was tried. The grid grows by the ratio of the first two rates."""
    losses = {rate: loss_at(rate) for rate in start}
    ratio = max(start[:2]) / min(start[:2])
    while not is_bracketed(losses) and len(losses) < _MOST_RATES:
        edge = best(losses)
        rate = float(f"{edge / ratio if edge == min(losses) else edge * ratio:.2g}")
        losses[rate] = loss_at(rate)
    return dict(sorted(losses.items()))


def best(losses: dict[float, float]) -> float:
    """If every run diverged, it is the lowest rate."""
    return min(sorted(losses), key=losses.__getitem__)


def is_bracketed(losses: dict[float, float]) -> bool:
    return min(losses) < best(losses) < max(losses)
