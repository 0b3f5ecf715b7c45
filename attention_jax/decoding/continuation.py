"""Continuing prompts with a decoder alone, also past the end of its context."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from attention_jax._io.progress import progress_bar
from attention_jax.decoding import beam, pool
from attention_jax.decoding.lengths import CHARACTERS_PER_TOKEN, encode_whole
from attention_jax.decoding.sampling import Sampler
from attention_jax.errors import InputError
from attention_jax.tokenization.tokenizer import Tokenizer

_DEFAULT_TOKENS = 32
_logger = logging.getLogger(__name__)


class Context(NamedTuple):
    """How many tokens a model reads, and whether the oldest are dropped when there are more."""

    length: int
    slides: bool


def encode_prompt(tokenizer: Tokenizer, prompt: str, context: Context, line: int) -> list[int]:
    """Returns ids that leave room to write. An empty prompt is the start of a text."""
    if not context.slides:
        ids = encode_whole(tokenizer, prompt, context.length, line=line)
        if len(ids) == context.length:
            raise InputError(f"line {line} fills the model's limit of {context.length} tokens, leaving none to write")
        return ids or [tokenizer.start_id]
    (ids,) = tokenizer.encode([prompt[-CHARACTERS_PER_TOKEN * context.length :]])
    if len(ids) > context.length:
        _logger.warning("Line %d is over the limit of %d tokens; only its end is read", line, context.length)
    return ids[-context.length :] or [tokenizer.start_id]


def continue_prompts(
    model: beam.Decodable,
    prompts: Sequence[list[int]],
    context: Context,
    settings: beam.Settings,
    max_tokens: int | None,
    samplers: Sequence[Sampler] | None = None,
) -> list[list[pool.Hypothesis]]:
    """Returns each prompt's best continuations or, with a sampler for each, one that is drawn at random.

    When a context that slides is full, the best hypothesis goes on from the last half of it.
    """
    wanted = max_tokens or _DEFAULT_TOKENS
    limits = [wanted if context.slides else min(wanted, context.length - len(prompt)) for prompt in prompts]
    found = [[pool.Hypothesis([], 0.0)] for _ in prompts]

    def next_job(index: int) -> pool.Job:
        written = found[index][0].ids
        text = prompts[index] + written
        read = text[-max(1, context.length // 2) :] if written else text
        # The last token to be written is never read, so it needs no place in the context.
        limit = min(limits[index] - len(written), context.length - len(read) + 1)
        return pool.Job(read[:-1], read[-1], limit, samplers[index].given(len(written)) if samplers else None)

    unfinished = list(range(len(prompts)))
    room = 0
    with progress_bar("Writing", sum(limits), "token") as bar:
        while unfinished:
            jobs = [next_job(index) for index in unfinished]
            # The room never shrinks, so that a short last part needs no program of its own.
            room = max(room, *(job.limit for job in jobs))
            results = pool.search(model, jobs, settings, on_tokens=bar.update, room=room)
            for index, hypotheses in zip(unfinished, results, strict=True):
                found[index] = [_joined(found[index][0], more, settings.length_penalty) for more in hypotheses]
            unfinished = [index for index in unfinished if _goes_on(found[index][0], limits[index], settings)]
    cut_short = sum(_goes_on(hypotheses[0], wanted, settings) for hypotheses in found)
    if max_tokens and cut_short:
        _logger.warning("%d of the texts stop early, at the model's limit of %d tokens", cut_short, context.length)
    return found


def _goes_on(hypothesis: pool.Hypothesis, limit: int, settings: beam.Settings) -> bool:
    return len(hypothesis.ids) < limit and hypothesis.ids[-1] not in settings.end_ids


def _joined(first: pool.Hypothesis, second: pool.Hypothesis, length_penalty: float) -> pool.Hypothesis:
    if not first.ids:
        return second
    ids = first.ids + second.ids
    score = sum(part.score * (len(part.ids) / len(ids)) ** length_penalty for part in (first, second))
    return pool.Hypothesis(ids, score)
