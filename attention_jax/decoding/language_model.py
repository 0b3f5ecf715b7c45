"""A decoder alone, with its tokenizer: it continues prompts, and scores text."""

from collections.abc import Sequence
from typing import Any

from attention_jax.decoding import scoring
from attention_jax.decoding.continuation import continue_prompts
from attention_jax.decoding.lengths import check_context
from attention_jax.decoding.sampling import Sampler
from attention_jax.decoding.translator import Translator, check_request
from attention_jax.errors import InputError

_MAX_SAMPLES = 100_000
# Some models allow over 100,000 tokens, and attention over a window that long would take most of the time.
_LONGEST_DEFAULT_CONTEXT = 8192


class LanguageModel(Translator):
    """A decoder-only model with its tokenizer, as `attention_jax.loading.load` returns it.

    `complete` and `sample` give continuations as they are. `translate` and `n_best` give each as one line.

    `max_length` is the model's context. With `truncate`, as for a model trained here, only the end of a longer prompt
    is read, and a text that fills the context goes on from its last half. Without it, as for a pretrained model, a
    longer prompt is refused, and a text stops when the context is full.
    """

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
        check_request(prompts, max_tokens)
        settings = self._settings(beam, 1, length_penalty)
        encoded = self._encode_prompts(prompts, prefix, line_numbers)
        found = continue_prompts(self.model, encoded, self._context, settings, max_tokens)
        return [self._text_after(prompt, best.ids) for prompt, (best,) in zip(encoded, found, strict=True)]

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
        check_request(prompts, max_tokens)
        sampler = Sampler.checked(seed, temperature, top_k, top_p)
        if not 1 <= samples <= _MAX_SAMPLES:
            raise InputError(f"samples must be from 1 to {_MAX_SAMPLES:,}, got {samples}")
        lines = line_numbers or range(1, len(prompts) + 1)
        repeated = [prompt for prompt in self._encode_prompts(prompts, prefix, lines) for _ in range(samples)]
        samplers = [sampler.given(line, number) for line in lines for number in range(samples)]
        found = continue_prompts(self.model, repeated, self._context, self._settings(1, 1, 1.0), max_tokens, samplers)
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
        check_context(self.model.config, self.max_length, context)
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

    def _text_after(self, prompt: list[int], ids: list[int]) -> str:
        """Decodes the ids after their prompt, since some tokenizers drop the space that begins a text."""
        before = self.tokenizer.decode(prompt)
        whole = self.tokenizer.decode(prompt + ids)
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(ids)
