"""A model with its tokenizer: text in, text out."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from attention_jax._io.progress import progress_bar
from attention_jax._io.text import tidy
from attention_jax.decoding import beam as beam_search
from attention_jax.decoding import pool
from attention_jax.decoding.continuation import Context, continue_prompts, encode_prompt
from attention_jax.decoding.lengths import encode_whole
from attention_jax.errors import InputError
from attention_jax.models import SequenceModel
from attention_jax.tokenization.tokenizer import Tokenizer

MAX_BEAM = 256
_MAX_TOKENS = 1_000_000
# A greater power of a long text's length would overflow.
_MAX_LENGTH_PENALTY = 5


class Translation(NamedTuple):
    """One result of a search.

    Attributes:
        text: The output, as one line.
        score: Its log-probability / length ** length_penalty.
        ids: Its tokens, with the end token if the search reached one.
    """

    text: str
    score: float
    ids: list[int]


@dataclasses.dataclass(frozen=True)
class Translator:
    """A model with its tokenizer, as `attention_jax.loading.load` returns it.

    A model with an encoder translates each sentence, and a decoder-only model continues it. `load` gives the latter
    as a `LanguageModel`, which can also sample and score.

    Attributes:
        model: Predicts the tokens.
        tokenizer: Turns text into the model's tokens, and back.
        max_length: The most tokens in a source, and in an output.
        truncate: A decoder alone drops the oldest tokens when it has more, in place of refusing or stopping.
    """

    model: SequenceModel
    tokenizer: Tokenizer
    max_length: int
    truncate: bool = True

    def translate(
        self,
        sentences: Sequence[str],
        *,
        beam: int = 4,
        length_penalty: float = 1.0,
        prefix: str = "",
        max_tokens: int | None = None,
    ) -> list[str]:
        """Finds the best translation of each sentence by beam search.

        Args:
            sentences: The sources.
            beam: Hypotheses kept at each step; 1 is greedy search.
            length_penalty: Hypotheses are ranked by log-probability / length ** length_penalty.
            prefix: Put before each sentence, such as T5's "translate English to French: ".
            max_tokens: The most tokens to write: by default twice the source's plus 10, or 32 for a continuation.

        Returns:
            One line of text for each sentence, in order. A blank sentence gives a blank line.
        """
        found = self.n_best(
            sentences, 1, beam=beam, length_penalty=length_penalty, prefix=prefix, max_tokens=max_tokens
        )
        return [translations[0].text for translations in found]

    def n_best(
        self,
        sentences: Sequence[str],
        n: int,
        *,
        beam: int = 4,
        length_penalty: float = 1.0,
        prefix: str = "",
        max_tokens: int | None = None,
        line_numbers: Sequence[int] | None = None,
    ) -> list[list[Translation]]:
        """Finds several translations of each sentence by beam search.

        Args:
            sentences: The sources.
            n: The most translations to return for a sentence, from 1 to `beam`.
            beam: As in `translate`.
            length_penalty: As in `translate`.
            prefix: As in `translate`.
            max_tokens: As in `translate`.
            line_numbers: What warnings and errors call each sentence; by default 1, 2, 3 and so on.

        Returns:
            Each sentence's translations, best first. Those that reached no end token come after those that did.
        """
        check_request(sentences, max_tokens)
        settings = self._settings(beam, n, length_penalty)
        numbers = line_numbers or range(1, len(sentences) + 1)
        lines = [line for line, sentence in enumerate(sentences) if tidy(sentence)]
        if self.model.config.is_decoder_only:
            prompts = [self._encode_prompt(prefix + sentences[line], numbers[line]) for line in lines]
            found = continue_prompts(self.model, prompts, self._context, settings, max_tokens)
        else:
            sources = [self.encode(prefix + sentences[line], line=numbers[line]) for line in lines]
            found = self._translate_ids(sources, settings, max_tokens)
        results = [[Translation("", 0.0, [])] for _ in sentences]
        for line, hypotheses in zip(lines, found, strict=True):
            results[line] = [Translation(tidy(self.tokenizer.decode(ids)), score, ids) for ids, score in hypotheses]
        return results

    def encode(self, sentence: str, *, line: int = 1) -> list[int]:
        """Tokenizes a source. One over `max_length` is refused.

        Args:
            sentence: The source.
            line: The line number to name in an error.

        Returns:
            The ids that the model reads.
        """
        return encode_whole(self.tokenizer, sentence, self.max_length, line=line)

    def _settings(self, beam: int, n: int, length_penalty: float) -> beam_search.Settings:
        if not 1 <= beam <= MAX_BEAM:
            raise InputError(f"beam must be from 1 to {MAX_BEAM}, got {beam}")
        if not 1 <= n <= beam:
            raise InputError(f"n_best must be from 1 to the beam, {beam}, got {n}")
        if not 0 <= length_penalty <= _MAX_LENGTH_PENALTY:
            raise InputError(f"length_penalty must be from 0 to {_MAX_LENGTH_PENALTY}, got {length_penalty}")
        end_ids = getattr(self.tokenizer, "end_ids", [self.tokenizer.end_id])
        return beam_search.Settings(beam, n, float(length_penalty), tuple(sorted(set(map(int, end_ids)))))

    def _translate_ids(
        self, sources: list[list[int]], settings: beam_search.Settings, max_tokens: int | None
    ) -> list[list[pool.Hypothesis]]:
        jobs = [
            pool.Job(ids, self.tokenizer.start_id, min(max_tokens or 2 * len(ids) + 10, self.max_length))
            for ids in sources
        ]
        with progress_bar("Decoding", len(jobs), "sentence") as bar:
            return pool.search(self.model, jobs, settings, bar.update)

    def _encode_prompt(self, prompt: str, line: int) -> list[int]:
        return encode_prompt(self.tokenizer, prompt, self._context, line)

    @property
    def _context(self) -> Context:
        return Context(self.max_length, slides=self.truncate)


def check_request(sentences: Sequence[str], max_tokens: int | None) -> None:
    if isinstance(sentences, str):
        raise TypeError("sentences is one string but must be a list of them")
    if max_tokens is not None and not 1 <= max_tokens <= _MAX_TOKENS:
        raise InputError(f"max_tokens must be from 1 to {_MAX_TOKENS:,}, got {max_tokens}")
