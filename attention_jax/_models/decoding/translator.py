"""An encoder and a decoder, with their tokenizer: it translates sentences by beam search."""

from collections.abc import Sequence
from typing import NamedTuple

from attention_jax._core.io.progress import progress_bar
from attention_jax._core.io.text import tidy
from attention_jax._models.decoding import pool
from attention_jax._models.decoding.beam import SearchSettings
from attention_jax._models.decoding.loaded_model import LoadedModel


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


class Translator(LoadedModel):
    """An encoder and a decoder, with their tokenizer. `max_length` limits both a source and its translation."""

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
            max_tokens: The most tokens to write: by default twice the source's plus 10.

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
        pool.check_request(sentences, max_tokens)
        settings = SearchSettings.checked(beam, n, length_penalty, self.tokenizer.end_ids)
        numbers = line_numbers or range(1, len(sentences) + 1)
        lines = [line for line, sentence in enumerate(sentences) if tidy(sentence)]
        sources = [self.encode(prefix + sentences[line], line=numbers[line]) for line in lines]
        jobs = [
            pool.SearchJob(ids, self.tokenizer.start_id, min(max_tokens or 2 * len(ids) + 10, self.max_length))
            for ids in sources
        ]
        with progress_bar("Decoding", len(jobs), "sentence") as bar:
            found = pool.search(self.model, jobs, settings, bar.update)
        results = [[Translation("", 0.0, [])] for _ in sentences]
        for line, hypotheses in zip(lines, found, strict=True):
            results[line] = [Translation(tidy(self.tokenizer.decode(ids)), score, ids) for ids, score in hypotheses]
        return results
