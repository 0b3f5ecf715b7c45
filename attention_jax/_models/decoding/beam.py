"""Beam search over a batch of sentences, each at a step of its own. A beam of one is greedy search, or sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._models.decoding.sampling import Sampler, draw
from attention_jax.errors import InputError
from attention_jax.nn import Sequences

_MAX_BEAM = 256
# A greater power of a long text's length would overflow.
_MAX_LENGTH_PENALTY = 5
_TOP_K_CHUNK = 128


class Decodable(Protocol):
    """What a search needs of a model; `models.SequenceModel` describes the methods."""

    def start(self, source: Sequences, beams: int, max_steps: int) -> Any: ...

    def step(self, state: Any, tokens: Array, steps: Array) -> tuple[Array, Any]: ...

    def reorder(self, state: Any, parents: Array) -> Any: ...


class SearchSettings(NamedTuple):
    """How to search. A hypothesis scores log-probability / length ** `length_penalty`; its end token counts in both."""

    beam: int
    n_best: int
    length_penalty: float
    end_ids: tuple[int, ...]  # Any one of these ends a hypothesis. There may be none.

    @classmethod
    def checked(cls, beam: int, n: int, length_penalty: float, end_ids: Sequence[int]) -> "SearchSettings":
        if not 1 <= beam <= _MAX_BEAM:
            raise InputError(f"beam must be from 1 to {_MAX_BEAM}, got {beam}")
        if not 1 <= n <= beam:
            raise InputError(f"n_best must be from 1 to the beam, {beam}, got {n}")
        if not 0 <= length_penalty <= _MAX_LENGTH_PENALTY:
            raise InputError(f"length_penalty must be from 0 to {_MAX_LENGTH_PENALTY}, got {length_penalty}")
        return cls(beam, n, float(length_penalty), tuple(sorted(set(map(int, end_ids)))))


class SearchState(NamedTuple):
    """The state of a search: B sentences, each with K live and K finished hypotheses of up to L tokens, best first.

    A hypothesis that does not exist yet scores -inf.
    """

    model_state: Any
    last: Array  # [B,K], the last token of each live hypothesis.
    live: Array  # [B,K,L], the tokens of the live hypotheses.
    log_probabilities: Array  # [B,K], of the live hypotheses.
    finished: Array  # [B,K,L], the tokens of the finished hypotheses.
    scores: Array  # [B,K], of the finished hypotheses.
    steps: Array  # [B], how many tokens each sentence has written.
    limits: Array  # [B], the most tokens that it may write.
    active: Array  # [B], whether its search goes on.
    samplers: Sampler | None  # [B], if the tokens are drawn at random. K is then 1.


def begin(
    model: Decodable, source: Sequences, first: Array, limits: Array, samplers: Sampler | None, beam: int, capacity: int
) -> SearchState:
    """Starts a search with one empty hypothesis for each sentence, and room for `capacity` tokens.

    `first` [B] is each decoder's first input, and `limits` [B] the most tokens that it may write.
    """
    shape = (len(first), beam)
    absent = jnp.full(shape, -jnp.inf, jnp.float32)
    tokens = jnp.zeros((*shape, capacity), jnp.int32)
    return SearchState(
        model_state=model.start(source, beam, capacity),
        last=jnp.broadcast_to(first[:, None], shape),
        live=tokens,
        log_probabilities=absent.at[:, 0].set(0),
        finished=tokens,
        scores=absent,
        steps=jnp.zeros_like(limits),
        limits=limits,
        active=limits > 0,
        samplers=samplers,
    )


def advance(model: Decodable, search: SearchState, settings: SearchSettings) -> SearchState:
    """Writes one more token for every active sentence."""
    batch, beam, capacity = search.live.shape
    # Idle sentences are stepped too, to keep the shapes fixed. Their results are dropped below.
    logits, state = model.step(search.model_state, search.last, jnp.where(search.active, search.steps, 0))
    if search.samplers is None:
        totals, parents, tokens = _best_continuations(logits, search.log_probabilities, len(settings.end_ids))
    else:
        totals, parents, tokens = _drawn_continuations(logits, search.log_probabilities, search.samplers, search.steps)
    at_step = jnp.arange(capacity)[None, None] == search.steps[:, None, None]
    candidates = jnp.where(at_step, tokens[..., None], _take(search.live, parents))
    ends = jnp.isin(tokens, jnp.array(settings.end_ids, jnp.int32))
    steps = search.steps + 1

    # An ending counts only if it is among the K best candidates. This makes a beam of one greedy.
    admitted = ends & (jnp.arange(tokens.shape[1])[None] < beam)
    ending_scores = jnp.where(admitted, totals / steps[:, None] ** settings.length_penalty, -jnp.inf)
    scores, kept = jax.lax.top_k(jnp.concatenate([search.scores, ending_scores.astype(jnp.float32)], axis=1), beam)
    finished = _take(jnp.concatenate([search.finished, candidates], axis=1), kept)
    log_probabilities, continuing = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), beam)

    # A log-probability can only fall, so no live hypothesis can score more than its present one at the greatest length.
    best_possible_score = log_probabilities[:, 0] / search.limits**settings.length_penalty
    # That bound is loose. As in transformers, the search also ends once K finished hypotheses beat every live one.
    best_present_score = log_probabilities[:, 0] / steps**settings.length_penalty
    if beam == 1:
        can_improve = ~ends[:, 0]
    else:
        can_improve = (best_present_score > scores[:, -1]) & (best_possible_score > scores[:, settings.n_best - 1])
    advanced = SearchState(
        model_state=None,
        last=_take(tokens, continuing),
        live=_take(candidates, continuing),
        log_probabilities=log_probabilities,
        finished=finished,
        scores=scores,
        steps=steps,
        limits=search.limits,
        active=can_improve & (steps < jnp.minimum(search.limits, capacity)),
        samplers=search.samplers,
    )
    advanced = jax.tree.map(
        lambda new, old: jnp.where(search.active.reshape((batch,) + (1,) * (new.ndim - 1)), new, old),
        advanced,
        search._replace(model_state=None),
    )
    return advanced._replace(model_state=state if beam == 1 else model.reorder(state, _take(parents, continuing)))


def _best_continuations(logits: Array, log_probabilities: Array, num_ends: int) -> tuple[Array, Array, Array]:
    """Returns the log-probability, parent and token of each sentence's (1 + E) · K best candidates.

    Each parent has E end tokens, so at most E · K candidates end and at least K can go on.
    """
    batch, beam, vocab_size = logits.shape
    per_parent = min(beam + num_ends, vocab_size)
    logits = logits.astype(jnp.float32).reshape(batch * beam, vocab_size)
    best, tokens = top_k(logits, per_parent)
    # `jax.nn.logsumexp` takes 1.2 times the CPU time of this line, for 128 rows of 8,000 logits.
    log_sums = jnp.log(jnp.sum(jnp.exp(logits - jnp.max(logits, axis=-1, keepdims=True)), axis=-1, keepdims=True))
    totals = log_probabilities.reshape(-1, 1) + (best - jnp.max(best, axis=-1, keepdims=True) - log_sums)
    totals, order = jax.lax.top_k(totals.reshape(batch, -1), beam * min(1 + num_ends, per_parent))
    return totals, order // per_parent, _take(tokens.reshape(batch, -1), order)


def _drawn_continuations(
    logits: Array, log_probabilities: Array, samplers: Sampler, steps: Array
) -> tuple[Array, Array, Array]:
    """Returns the model's own log-probability, the parent and the token of one random candidate for each sentence."""
    logits = logits[:, 0].astype(jnp.float32)
    tokens = jax.vmap(draw)(samplers, logits, steps).astype(jnp.int32)[:, None]
    return log_probabilities + _take(jax.nn.log_softmax(logits), tokens), jnp.zeros_like(tokens), tokens


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """Returns what `lax.top_k` does for [rows, n], but searches only the k chunks with the largest maxima."""
    # For 128 rows and k = 5, `lax.top_k` takes 3.0 times the CPU time at n = 32,128, 1.1 times at 8,000, and the same
    # at 2,560, below which it is used. For only 4 rows it takes 0.9 times, at n = 50,257.
    rows, size = x.shape
    if size < 4 * k * _TOP_K_CHUNK:
        return jax.lax.top_k(x, k)
    padded = jnp.pad(x, ((0, 0), (0, -size % _TOP_K_CHUNK)), constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, _TOP_K_CHUNK)
    # The chosen chunks are put back in their own order, so that the first of equal entries still wins.
    chosen = jnp.sort(jax.lax.top_k(jnp.max(chunks, axis=-1), k)[1], axis=-1)
    best, places = jax.lax.top_k(_take(chunks, chosen).reshape(rows, -1), k)
    return best, _take(chosen, places // _TOP_K_CHUNK) * _TOP_K_CHUNK + places % _TOP_K_CHUNK


def _take(x: Array, indices: Array) -> Array:
    """Returns x[b, indices[b, i]] for each b and i."""
    return jnp.take_along_axis(x, indices.reshape(indices.shape + (1,) * (x.ndim - 2)), axis=1)
