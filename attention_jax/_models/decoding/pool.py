"""Searching many sentences with few compiled shapes and little idle work.

A pool of sentences is stepped together. Whenever an eighth of them have finished, new ones take their places.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attention_jax._models.decoding import beam
from attention_jax._models.decoding.precision import full_precision
from attention_jax._models.decoding.sampling import Sampler
from attention_jax.errors import InputError
from attention_jax.nn import Sequences

_MAX_TOKENS = 1_000_000
# The limits on the size of a pool.
_MAX_SENTENCES = 64
_MAX_HYPOTHESES = 128
_MAX_SOURCE_TOKENS = 8192
_MAX_CACHE_SLOTS = 2**14
# Fewer source tokens than this are cheaper to pad than to compile a narrower shape for.
_MIN_TOKENS_FOR_A_SHAPE = 20_000
# A long search returns to Python this often, to show its progress and to notice Ctrl-C.
_STEPS_PER_CALL = 32


class SearchJob(NamedTuple):
    """A sentence to search: the source's ids, the decoder's first input, and the most tokens to write.

    With a sampler its tokens are drawn at random. Either all the jobs of a search have one, or none has.
    """

    source: Sequence[int]
    first: int
    limit: int
    sampler: Sampler | None = None


class Hypothesis(NamedTuple):
    """A result of the search. `ids` includes the end token, if the hypothesis reached one."""

    ids: list[int]
    score: float


def check_request(sentences: Sequence[str], max_tokens: int | None) -> None:
    """Checks the arguments that translating and continuing share."""
    if isinstance(sentences, str):
        raise TypeError("sentences is one string but must be a list of them")
    if max_tokens is not None and not 1 <= max_tokens <= _MAX_TOKENS:
        raise InputError(f"max_tokens must be from 1 to {_MAX_TOKENS:,}, got {max_tokens}")


@full_precision()
def search(
    model: beam.Decodable,
    jobs: Sequence[SearchJob],
    settings: beam.SearchSettings,
    on_done: Callable[[], object] = lambda: None,
    *,
    on_tokens: Callable[[int], object] = lambda count: None,
    room: int | None = None,
) -> list[list[Hypothesis]]:
    """Returns each job's best hypotheses, best first. Unfinished ones come after all that finished.

    Give `room`, no less than any job's limit, if most jobs will write as many tokens as they may, as continuations do.
    `on_tokens` is told how many more tokens are written. A job that ends early counts as if it had reached its limit.
    """
    results: dict[int, list[Hypothesis]] = {}
    for group, width in _groups_by_width(jobs):
        # Each step reads the whole cache, so the first attempt has room only for outputs of ordinary length. The jobs
        # that outgrow it are searched again.
        full_capacity = _round_up(room or max(jobs[index].limit for index in group), 8)
        ordinary_capacity = full_capacity if room else min(full_capacity, width + width // 2 + 8)
        for capacity in (ordinary_capacity, full_capacity):
            waiting = {index: jobs[index] for index in group if index not in results}
            if not waiting:
                break
            size = min(_MAX_SENTENCES, _MAX_HYPOTHESES // settings.beam, _MAX_SOURCE_TOKENS // width)
            if room:
                size = min(size, _MAX_CACHE_SLOTS // (width + settings.beam * capacity))
            for index, hypotheses in _run_pool(model, waiting, settings, size, width, capacity, on_tokens):
                results[index] = hypotheses
                on_done()
    return [results[index] for index in range(len(jobs))]


def _groups_by_width(jobs: Sequence[SearchJob]) -> Iterator[tuple[list[int], int]]:
    """Yields the indices of jobs with sources of similar length, and the width to pad those to.

    The longest come first, so that a pool is half empty only while it finishes its shortest sentences.
    """
    order = sorted(range(len(jobs)), key=lambda index: -len(jobs[index].source))
    while order:
        width = max(16, _round_up(len(jobs[order[0]].source), 8))
        count = sum(len(jobs[index].source) > width // 2 for index in order)
        if width == 16 or (len(order) - count) * width < _MIN_TOKENS_FOR_A_SHAPE:
            count = len(order)
        yield order[:count], width
        order = order[count:]


def _run_pool(
    model: beam.Decodable,
    jobs: dict[int, SearchJob],
    settings: beam.SearchSettings,
    max_size: int,
    width: int,
    capacity: int,
    on_tokens: Callable[[int], object],
) -> Iterator[tuple[int, list[Hypothesis]]]:
    """Yields each job's index and hypotheses as it finishes. A job that outgrows `capacity` is left out."""
    max_size = min(max_size, 2 * len(jobs) - 1)
    # The size is a power of two, so that few shapes are compiled.
    size = 2 ** (max(1, max_size).bit_length() - 1)
    refill_size = max(1, size // 8)
    waiting = list(jobs)[::-1]
    job_in_row: dict[int, int] = {}
    reported = dict.fromkeys(jobs, 0)
    pool = None
    while waiting or job_in_row:
        while waiting and size - len(job_in_row) >= refill_size:
            rows = [row for row in range(size) if row not in job_in_row][:refill_size]
            entering = [waiting.pop() for _ in range(min(refill_size, len(waiting)))]
            job_in_row.update(zip(rows, entering, strict=False))
            # Empty jobs fill up the last refill, so that it has the shape of the others.
            empty = SearchJob([], 0, 0, jobs[entering[0]].sampler)
            refill = [jobs[index] for index in entering] + [empty] * (refill_size - len(entering))
            sources = Sequences.pad([job.source for job in refill], width)
            first = np.array([job.first for job in refill], np.int32)
            limits = np.array([job.limit for job in refill], np.int32)
            samplers = jax.tree.map(lambda *rows: np.stack(rows), *(job.sampler for job in refill))
            fresh = _begin(model, sources, first, limits, samplers, settings.beam, capacity)
            pool = _replace_rows(_idle_pool(fresh, size) if pool is None else pool, fresh, np.array(rows, np.int32))
        pool = _advance_until(model, pool, size - refill_size if waiting else 0, settings)
        state = jax.device_get(pool._replace(model_state=None))
        written = np.where(state.active, state.steps, state.limits).tolist()
        on_tokens(sum(written[row] - reported[index] for row, index in job_in_row.items()))
        reported.update((index, written[row]) for row, index in job_in_row.items())
        for row in [row for row in job_in_row if not state.active[row]]:
            index = job_in_row.pop(row)
            if state.steps[row] < capacity or state.limits[row] <= capacity:
                yield index, _hypotheses(state, row, settings)


def _hypotheses(state: beam.SearchState, row: int, settings: beam.SearchSettings) -> list[Hypothesis]:
    steps = int(state.steps[row])
    found = [
        Hypothesis(ids[: np.argmax(np.isin(ids, settings.end_ids)) + 1], score)
        for ids, score in zip(state.finished[row].tolist(), state.scores[row].tolist(), strict=True)
        if score > -np.inf
    ]
    found += [
        Hypothesis(ids[:steps], total / steps**settings.length_penalty)
        for ids, total in zip(state.live[row].tolist(), state.log_probabilities[row].tolist(), strict=True)
        if total > -np.inf
    ]
    if not found:
        raise FloatingPointError("the model's logits are not finite, so nothing can be decoded")
    return found[: settings.n_best]


_begin = jax.jit(beam.begin, static_argnums=(5, 6))


def _idle_pool(example: beam.SearchState, size: int) -> beam.SearchState:
    # The zeros are made by NumPy, because `jnp.zeros` would compile a program for each shape.
    return jax.tree.map(lambda x: jax.device_put(np.zeros((size, *x.shape[1:]), x.dtype), may_alias=False), example)


@functools.partial(jax.jit, donate_argnums=0)
def _replace_rows(pool: beam.SearchState, fresh: beam.SearchState, rows: Array) -> beam.SearchState:
    return jax.tree.map(lambda old, new: old.at[rows].set(new), pool, fresh)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=1)
def _advance_until(
    model: beam.Decodable, pool: beam.SearchState, most_active: int, settings: beam.SearchSettings
) -> beam.SearchState:
    """Steps the pool until at most `most_active` of its sentences are still active, or for `_STEPS_PER_CALL`."""

    def goes_on(carry: tuple[int, beam.SearchState]) -> Array:
        steps, pool = carry
        return (jnp.sum(pool.active) > most_active) & (steps < _STEPS_PER_CALL)

    def advance(carry: tuple[int, beam.SearchState]) -> tuple[int, beam.SearchState]:
        steps, pool = carry
        return steps + 1, beam.advance(model, pool, settings)

    return jax.lax.while_loop(goes_on, advance, (0, pool))[1]


def _round_up(n: int, multiple: int) -> int:
    return max(1, -(-n // multiple)) * multiple
