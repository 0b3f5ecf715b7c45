"""Batches in a few fixed shapes, since each shape is compiled once.

Sentences are bucketed by length. Within a bucket, a row holds one sentence pair, or with packing as many as fit.
An epoch's batches depend on the seed and the epoch alone, so a run resumes from two integers.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from attention_jax.data.encoded import EncodedPairs, Side
from attention_jax.nn import Sequences

# Another shape must save this share of the work to be worth its compilation.
_MIN_SAVING = 0.04
# A packed row is at least this wide, and has room for two typical sentences with some slack.
_MIN_PACKED_WIDTH, _SENTENCES_PER_ROW = 32, 2.2
# The row width at which attention costs a small Transformer as much as all else.
_ATTENTION_PARITY = 400


class Packing:
    """A plan of which lengths share a row. It is made once; each epoch then deals other pairs into its places.

    A row starts with the longest pair left, and takes the longest that still fits until none does. The same row is
    repeated while its lengths last, so the work grows with the number of different lengths, not of pairs.

    Args:
        lengths: [pairs, 2], of source and target.
        widths: A row's room on each side.
    """

    def __init__(self, lengths: np.ndarray, widths: np.ndarray):
        kinds, kind_of, left = np.unique(lengths, axis=0, return_inverse=True, return_counts=True)
        self._kind_of, sizes, (source, target) = kind_of.reshape(-1), kinds.sum(axis=1), kinds.T.copy()
        places, row_sizes = [], []
        for first in np.argsort(-(kinds / widths).max(axis=1), kind="stable"):
            while left[first]:
                row, room, kind = [], widths, first
                while True:
                    row.append(kind)
                    left[kind], room = left[kind] - 1, room - kinds[kind]
                    fitting = sizes * ((left > 0) & (source <= room[0]) & (target <= room[1]))
                    if not fitting[kind := np.argmax(fitting)]:
                        break
                used, counts = np.unique(row, return_counts=True)
                again = (left[used] // counts).min()
                left[used] -= again * counts
                places.append(np.tile(row, again + 1))
                row_sizes.append(np.full(again + 1, len(row)))
        self._places_by_kind = np.argsort(np.concatenate(places), kind="stable")
        self._row_ends = np.cumsum(np.concatenate(row_sizes))

    def deal(self, members: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
        """Rows of `members`, which name the pairs in the order of `lengths`."""
        shuffled, placed = rng.permutation(len(members)), np.empty_like(members)
        placed[self._places_by_kind] = members[shuffled[np.argsort(self._kind_of[shuffled], kind="stable")]]
        pairs, ends = placed.tolist(), self._row_ends.tolist()
        return [pairs[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class Batch(NamedTuple):
    source: Sequences
    target: Sequences


class Cursor(NamedTuple):
    """Which batch comes next."""

    epoch: int = 0
    batch: int = 0


class _Bucket(NamedTuple):
    members: np.ndarray
    packing: Packing | None
    rows: int
    source_width: int
    target_width: int


class Batcher:
    """Makes batches of about `batch_tokens` tokens on their wider side, padding included, in up to `shapes` shapes."""

    def __init__(self, pairs: EncodedPairs, *, batch_tokens: int, pack: bool, shapes: int):
        self._pairs, self._pack = pairs, pack
        sides = np.array([side.lengths for side in pairs])
        means = sides.mean(axis=1)
        # Widths in the ratio of the mean lengths let both sides of a packed row fill up together.
        shares = means / means.max() if pack else np.ones(2)
        lengths = np.ceil(sides / shares[:, None]).max(axis=0).astype(int)
        narrowest = max(_MIN_PACKED_WIDTH, int(_SENTENCES_PER_ROW * means.max())) if pack else None
        bucket_of, self._buckets = np.searchsorted(_bucket_limits(lengths, narrowest, shapes), lengths), []
        for members in (np.flatnonzero(bucket_of == i) for i in np.unique(bucket_of)):
            widths, packing = sides[:, members].max(axis=1), None
            if narrowest:
                widths = 4 * np.ceil(np.maximum(widths, shares * max(*widths, narrowest)) / 4).astype(int)
                packing = Packing(sides[:, members].T, widths)
            rows = max(1, round(batch_tokens / widths.max()))
            self._buckets.append(_Bucket(members, packing, rows, *widths.tolist()))

    def stream(self, seed: int, cursor: Cursor) -> Iterator[tuple[Batch, Cursor]]:
        """Shuffled batches without end, from `cursor` on, each with the cursor after it."""
        for epoch in itertools.count(cursor.epoch):
            plan = self._plan(np.random.default_rng([seed, epoch]))
            for index in range(cursor.batch if epoch == cursor.epoch else 0, len(plan)):
                yield self._assemble(*plan[index]), Cursor(epoch, index + 1)

    def one_pass(self) -> list[Batch]:
        return [self._assemble(*planned) for planned in self._plan(np.random.default_rng(0))]

    def _plan(self, rng: np.random.Generator) -> list[tuple[_Bucket, list[list[int]]]]:
        plan = []
        for bucket in self._buckets:
            rows = bucket.packing.deal(bucket.members, rng) if bucket.packing else bucket.members[:, None].tolist()
            rows = [rows[i] for i in rng.permutation(len(rows))]
            # Spreading the rows evenly leaves no nearly empty last batch, whose gradient would be mostly noise.
            count = -(-len(rows) // bucket.rows)
            plan += [(bucket, rows[start::count]) for start in range(count)]
        return [plan[i] for i in rng.permutation(len(plan))]

    def _assemble(self, bucket: _Bucket, rows: list[list[int]]) -> Batch:
        members = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        row_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
        return Batch(
            self._lay_out(self._pairs.source, members, row_of, (bucket.rows, bucket.source_width)),
            self._lay_out(self._pairs.target, members, row_of, (bucket.rows, bucket.target_width)),
        )

    def _lay_out(self, side: Side, members: np.ndarray, row_of: np.ndarray, shape: tuple[int, int]) -> Sequences:
        lengths = side.lengths[members]
        sentence = np.repeat(np.arange(len(members)), lengths)
        position = np.arange(len(sentence)) - (np.cumsum(lengths) - lengths)[sentence]
        is_real = np.arange(shape[1]) < np.bincount(row_of[sentence], minlength=shape[0])[:, None]
        ids, positions, segments = np.zeros((3, *shape), np.int32)
        ids[is_real], positions[is_real] = side.ids[side.starts[members][sentence] + position], position
        segments[is_real] = sentence + 1
        return Sequences(ids, is_real, positions, segments if self._pack else None)


def _bucket_limits(lengths: np.ndarray, narrowest: int | None, shapes: int) -> list[int]:
    """The longest length in each bucket, chosen by dynamic programming for the least work.

    `narrowest` is the least width of a packed row, or None without packing.
    """
    limits, counts = np.unique(lengths, return_counts=True)
    pairs, tokens = np.append(0, np.cumsum(counts)), np.append(0, np.cumsum(counts * limits))

    def work(first: np.ndarray, last: int) -> np.ndarray:
        if narrowest:
            width = max(limits[last], narrowest)
            return (tokens[last + 1] - tokens[first]) * (1 + width / _ATTENTION_PARITY)
        return (pairs[last + 1] - pairs[first]) * limits[last]

    # best[i] covers the first i distinct lengths: its work, and its buckets' limits.
    best: list[tuple[float, list[int]]] = [(np.inf if i else 0.0, []) for i in range(len(limits) + 1)]
    for _ in range(shapes):
        before, improved = np.array([cost for cost, _ in best]), best[:1]
        for last in range(len(limits)):
            costs = before[: last + 1] + work(np.arange(last + 1), last)
            first = int(np.argmin(costs))
            improved.append((costs[first], [*best[first][1], int(limits[last])]))
        if improved[-1][0] > best[-1][0] * (1 - _MIN_SAVING):
            break
        best = improved
    return best[-1][1]
