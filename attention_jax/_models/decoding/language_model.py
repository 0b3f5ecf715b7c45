"""A decoder alone, with its tokenizer: it continues prompts, and scores text."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from attention_jax._core.io.progress import progress_bar
from attention_jax._models.decoding import pool, scoring
from attention_jax._models.decoding.beam import SearchSettings
from attention_jax._models.decoding.loaded_model import CHARACTERS_PER_TOKEN, LoadedModel
from attention_jax._models.decoding.sampling import Sampler
from attention_jax.errors import InputError

_DEFAULT_TOKENS = 32
_MAX_SAMPLES = 100_000
# Some models allow over 100,000 tokens, and attention over a window that long would take most of the time.
_LONGEST_DEFAULT_CONTEXT = 8192
_logger = logging.getLogger(__name__)


class Continuation(NamedTuple):
    """One result of a search.

    Attributes:
        text: What follows the prompt, with its spaces and line breaks.
        score: Its log-probability / length ** length_penalty.
        ids: Its tokens, with the end token if the search reached one.
    """

    text: str
    score: float
    ids: list[int]


@dataclasses.dataclass(frozen=True)
class LanguageModel(LoadedModel):
    """A decoder alone, with its tokenizer. `max_length` is its context.

    Attributes:
        truncate: If true, as for a model trained here, only the end of a longer prompt is read, and a text that fills
            the context goes on from its last half. If false, as for a pretrained model, a longer prompt is refused,
            and a text stops when the context is full.
    """

    truncate: bool = True

    def complete(
        self,
        prompts: Sequence[str],
        *,
        beam: int = 4,
        length_penalty: float = 1.0,
        prefix: str = "",
        max_tokens: int | None = None,
        line_numbers: Sequence[int] | None = None,
    ) -> list[str]:
        """Finds the best continuation of each prompt by beam search.

        Args:
            prompts: The texts to continue. An empty one begins a new text.
            beam: Hypotheses kept at each step; 1 is greedy search.
            length_penalty: Hypotheses are ranked by log-probability / length ** length_penalty.
            prefix: Put before each prompt.
            max_tokens: The most tokens to write, by default 32.
            line_numbers: What warnings and errors call each prompt; by default 1, 2, 3 and so on.

        Returns:
            What follows each prompt, with its spaces and line breaks.
        """
        found = self.n_best(
            prompts,
            1,
            beam=beam,
            length_penalty=length_penalty,
            prefix=prefix,
            max_tokens=max_tokens,
            line_numbers=line_numbers,
        )
        return [best.text for (best,) in found]

    def n_best(
        self,
        prompts: Sequence[str],
        n: int,
        *,
        beam: int = 4,
        length_penalty: float = 1.0,
        prefix: str = "",
        max_tokens: int | None = None,
        line_numbers: Sequence[int] | None = None,
    ) -> list[list[Continuation]]:
        """Finds several continuations of each prompt by beam search.

        Args:
            prompts: The texts to continue. An empty one begins a new text.
            n: The most continuations to return for a prompt, from 1 to `beam`.
            beam: As in `complete`.
            length_penalty: As in `complete`.
            prefix: As in `complete`.
            max_tokens: As in `complete`.
            line_numbers: As in `complete`.

        Returns:
            Each prompt's continuations, best first. Those that reached no end token come after those that did.
        """
        pool.check_request(prompts, max_tokens)
        settings = SearchSettings.checked(beam, n, length_penalty, self.tokenizer.end_ids)
        encoded = self._encode_prompts(prompts, prefix, line_numbers)
        return [
            [Continuation(self._text_after(prompt, ids), score, ids) for ids, score in hypotheses]
            for prompt, hypotheses in zip(encoded, self._continue(encoded, settings, max_tokens), strict=True)
        ]

    def sample(
        self,
        prompts: Sequence[str],
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        samples: int = 1,
        prefix: str = "",
        max_tokens: int | None = None,
        line_numbers: Sequence[int] | None = None,
    ) -> list[str]:
        """Continues each prompt by drawing one token after another from softmax(logits / temperature).

        A sample's random numbers depend only on the seed, its prompt's line number and its own number.

        Args:
            prompts: The texts to continue. An empty one begins a new text.
            temperature: A lower one favors the likely tokens, and 0 takes the likeliest.
            top_k: Draw only from this many of the likeliest tokens.
            top_p: Of those, draw only from the fewest likeliest ones that hold this share of their probability.
            seed: Chooses the random numbers.
            samples: How many continuations to draw for each prompt.
            prefix: Put before each prompt.
            max_tokens: The most tokens to write, by default 32.
            line_numbers: Each prompt's number, which warnings and errors also use; by default 1, 2, 3 and so on.

        Returns:
            What follows each prompt, with its spaces and line breaks. A prompt's samples follow one another.

        References:
            Fan et al. 2018 (top-k), https://arxiv.org/abs/1805.04833
            Holtzman et al. 2020 (top-p), https://arxiv.org/abs/1904.09751
        """
        pool.check_request(prompts, max_tokens)
        sampler = Sampler.checked(seed, temperature, top_k, top_p)
        if not 1 <= samples <= _MAX_SAMPLES:
            raise InputError(f"samples must be from 1 to {_MAX_SAMPLES:,}, got {samples}")
        lines = line_numbers or range(1, len(prompts) + 1)
        repeated = [prompt for prompt in self._encode_prompts(prompts, prefix, lines) for _ in range(samples)]
        samplers = [sampler.given(line, number) for line in lines for number in range(samples)]
        found = self._continue(
            repeated, SearchSettings.checked(1, 1, 1.0, self.tokenizer.end_ids), max_tokens, samplers
        )
        return [self._text_after(prompt, drawn.ids) for prompt, (drawn,) in zip(repeated, found, strict=True)]

    def score(
        self, text: str | Sequence[str], *, context: int | None = None, stride: int | None = None
    ) -> dict[str, Any]:
        """Measures how well the model predicts a text of any length.

        The model reads its start token and then the text, in windows of `context` tokens that begin `stride` apart.
        Each of the text's tokens is predicted once, in the first window that reaches it, from the tokens before it
        in that window. If a pretrained model's tokenizer adds a start token to every text, every window begins with
        it. With the defaults, a run's validation text gets the loss that training reported.

        Args:
            text: One stream, with its line breaks; or a list of documents, each of which is read alone. A model that
                was trained here on documents also predicts the end token of each one in a list.
            context: The tokens in a window; by default `max_length`, up to 8,192. A longer one tests how the model
                extrapolates. It may be up to 262,144, unless the positions are learned.
            stride: At most `context`, which is the default. Every token after the first window is predicted from
                more than `context` - `stride` tokens, and the time grows as `context` / `stride`.

        Returns:
            The mean "loss" in nats per predicted token, and the number of those "tokens"; the "perplexity",
            exp(loss); "nats_per_character" and "bits_per_byte" of UTF-8; and the "context" and "stride".
        """
        context = min(self.max_length, _LONGEST_DEFAULT_CONTEXT) if context is None else context
        stride = context if stride is None else stride
        self.check_context(context)
        if not 1 <= stride <= context:
            raise InputError(f"stride must be from 1 to the context, {context}, got {stride}")
        texts = [text] if isinstance(text, str) else list(text)
        encoded = self.tokenizer.encode_corpus(texts, are_whole=not isinstance(text, str))
        tokens = sum(len(ids) - 1 for ids in encoded)
        if not tokens or not any(texts):
            raise InputError("the text is empty, so there is nothing to score")
        loss = scoring.mean_loss(self.model, encoded, context, stride, repeats_start=self.tokenizer.starts_every_window)
        other_units = scoring.in_other_units(loss, tokens, texts)
        return {"loss": loss, **other_units, "tokens": tokens, "context": context, "stride": stride}

    def _encode_prompts(self, prompts: Sequence[str], prefix: str, lines: Sequence[int] | None) -> list[list[int]]:
        numbered = zip(prompts, lines or range(1, len(prompts) + 1), strict=True)
        return [self._encode_prompt(prefix + prompt, line) for prompt, line in numbered]

    def _encode_prompt(self, prompt: str, line: int) -> list[int]:
        """Returns ids that leave room to write. An empty prompt is the start of a text."""
        if not self.truncate:
            ids = self.encode(prompt, line=line)
            if len(ids) == self.max_length:
                raise InputError(f"line {line} fills the model's limit of {len(ids)} tokens, leaving none to write")
            return ids or [self.tokenizer.start_id]
        (ids,) = self.tokenizer.encode([prompt[-CHARACTERS_PER_TOKEN * self.max_length :]])
        if len(ids) > self.max_length:
            _logger.warning("Line %d is over the limit of %d tokens; only its end is read", line, self.max_length)
        return ids[-self.max_length :] or [self.tokenizer.start_id]

    def _continue(
        self,
        prompts: Sequence[list[int]],
        settings: SearchSettings,
        max_tokens: int | None,
        samplers: Sequence[Sampler] = (),
    ) -> list[list[pool.Hypothesis]]:
        """Returns each prompt's best continuations or, with a sampler for each, one that is drawn at random."""
        wanted = max_tokens or _DEFAULT_TOKENS
        limits = [wanted if self.truncate else min(wanted, self.max_length - len(prompt)) for prompt in prompts]
        found = [[pool.Hypothesis([], 0.0)] for _ in prompts]

        def next_job(index: int) -> pool.SearchJob:
            written = found[index][0].ids
            text = prompts[index] + written
            read = text[-max(1, self.max_length // 2) :] if written else text
            # The last token to be written is never read, so it needs no place in the context.
            limit = min(limits[index] - len(written), self.max_length - len(read) + 1)
            return pool.SearchJob(read[:-1], read[-1], limit, samplers[index].given(len(written)) if samplers else None)

        unfinished = list(range(len(prompts)))
        room = 0
        with progress_bar("Writing", sum(limits), "token") as bar:
            while unfinished:
                jobs = [next_job(index) for index in unfinished]
                # The room never shrinks, so that a short last part needs no program of its own.
                room = max(room, *(job.limit for job in jobs))
                results = pool.search(self.model, jobs, settings, on_tokens=bar.update, room=room)
                for index, hypotheses in zip(unfinished, results, strict=True):
                    found[index] = [_joined(found[index][0], more, settings.length_penalty) for more in hypotheses]
                unfinished = [index for index in unfinished if _goes_on(found[index][0], limits[index], settings)]
        cut_short = sum(_goes_on(hypotheses[0], wanted, settings) for hypotheses in found)
        if max_tokens and cut_short:
            _logger.warning("%d of the texts stop early, at the model's limit of %d tokens", cut_short, self.max_length)
        return found

    def _text_after(self, prompt: list[int], ids: list[int]) -> str:
        """Decodes the ids after their prompt, since some tokenizers drop the space that begins a text."""
        before = self.tokenizer.decode(prompt)
        whole = self.tokenizer.decode(prompt + ids)
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(ids)


def _goes_on(hypothesis: pool.Hypothesis, limit: int, settings: SearchSettings) -> bool:
    return len(hypothesis.ids) < limit and hypothesis.ids[-1] not in settings.end_ids


def _joined(first: pool.Hypothesis, second: pool.Hypothesis, length_penalty: float) -> pool.Hypothesis:
    if not first.ids:
        return second
    ids = first.ids + second.ids
    score = sum(part.score * (len(part.ids) / len(ids)) ** length_penalty for part in (first, second))
    return pool.Hypothesis(ids, score)
