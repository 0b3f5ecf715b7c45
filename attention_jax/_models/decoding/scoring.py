"""A language model's loss on a text of any length, one window at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax._core.io.progress import progress_bar
from attention_jax._models.decoding.precision import full_precision
from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences

_TOKENS_PER_BATCH = 2048
_LOGITS_AT_ONCE = 2**24
# Windows are padded to a multiple of this, so that texts of similar length share a program.
_WIDTH_STEP = 64


class _Window(NamedTuple):
    """The model reads `first` and then all the targets but the last. Only the last `scored` predictions count."""

    first: int
    targets: np.ndarray
    scored: int


@full_precision()
def mean_loss(
    model: SequenceModel, encoded: Sequence[np.ndarray], context: int, stride: int, *, repeats_start: bool
) -> float:
    """Returns the mean negative log-probability of all the tokens but each text's first.

    With `repeats_start`, that first token takes the first place of every window.
    """
    windows = [window for ids in encoded for window in _windows(ids, context, stride, repeats_start)]
    tokens = sum(window.scored for window in windows)
    total = 0.0
    with progress_bar("Scoring", tokens, "token") as bar:
        for batch, width in _batches(windows, context):
            targets = Sequences.pad([window.targets for window in batch], width)
            first = np.array([[window.first] for window in batch], np.int32)
            inputs = targets._replace(ids=np.concatenate([first, targets.ids[:, :-1]], axis=1))
            losses = np.asarray(_token_losses(model, inputs, targets.ids), np.float64)
            for row, window in zip(losses, batch, strict=True):
                length = len(window.targets)
                total += float(row[length - window.scored : length].sum())
                bar.update(window.scored)
            if not math.isfinite(total):
                raise FloatingPointError("the model's loss on this text is not finite; `probe` shows where that begins")
    return total / tokens


def in_other_units(loss: float, tokens: int, texts: Sequence[str]) -> dict[str, float]:
    """Restates a loss in nats per token. Per character and per byte, it can be compared between vocabularies."""
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss))
    return {
        "perplexity": perplexity,
        "nats_per_character": loss * tokens / sum(map(len, texts)),
        "bits_per_byte": loss * tokens / math.log(2) / sum(len(text.encode()) for text in texts),
    }


def _windows(ids: np.ndarray, context: int, stride: int, repeats_start: bool) -> Iterator[_Window]:
    """Yields windows that begin `stride` apart. Each scores the tokens that no earlier one has."""
    done = 0
    start = 0
    while done < len(ids) - 1:
        stop = min(start + context, len(ids) - 1)
        yield _Window(ids[0 if repeats_start else start], ids[start + 1 : stop + 1], stop - done)
        done = stop
        start += stride


def _batches(windows: list[_Window], context: int) -> Iterator[tuple[list[_Window], int]]:
    """Yields the windows in batches, longest first, each with its width. A new shape is at most half as wide."""
    windows = sorted(windows, key=lambda window: -len(window.targets))
    empty = _Window(0, np.zeros(0, np.int32), 0)
    width = 0
    start = 0
    while start < len(windows):
        needed = min(context, math.ceil(len(windows[start].targets) / _WIDTH_STEP) * _WIDTH_STEP)
        if not width or needed <= width // 2:
            width = needed
            rows = min(max(1, _TOKENS_PER_BATCH // width), len(windows) - start)
        batch = windows[start : start + rows]
        yield batch + [empty] * (rows - len(batch)), width
        start += rows


@jax.jit
def _token_losses(model: SequenceModel, inputs: Sequences, targets: Array) -> Array:
    """Returns each target's negative log-probability, and never holds the logits of all of them."""
    features = model.features(None, inputs).reshape(targets.size, -1)
    slices = math.ceil(targets.size * model.vocab_size / _LOGITS_AT_ONCE)
    padding = -targets.size % slices
    sliced_features = jnp.pad(features, ((0, padding), (0, 0))).reshape(slices, -1, features.shape[-1])
    sliced_targets = jnp.pad(targets.ravel(), (0, padding)).reshape(slices, -1)

    def slice_losses(part: tuple[Array, Array]) -> Array:
        features, labels = part
        logits = model.logits(features)
        return jax.nn.logsumexp(logits, axis=-1) - jnp.take_along_axis(logits, labels[:, None], axis=-1)[:, 0]

    losses = jax.lax.map(slice_losses, (sliced_features, sliced_targets))
    return losses.ravel()[: targets.size].reshape(targets.shape)
