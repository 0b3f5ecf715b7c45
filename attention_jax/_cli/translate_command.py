"""The `translate` subcommand: it translates sentences, or continues prompts."""

import itertools
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from absl.flags import FlagValues

from attention_jax._cli.flags import SAMPLING_FLAGS
from attention_jax._cli.model_flags import data_config, given, load_decoder, refuse, search_lines, text_flag
from attention_jax._core.io.storage import to_json
from attention_jax._core.io.text import tidy
from attention_jax._lab.data.reading import rows_as_they_arrive
from attention_jax.decoding import LanguageModel, LoadedModel
from attention_jax.errors import check_choice

_FORMATS = ("line", "text", "json")


def translate(flags: FlagValues) -> None:
    _check_flags(flags)
    # A missing file is reported before the model is loaded, and a missing model before waiting for a terminal.
    batches = _batches_of_lines(flags)
    loaded = load_decoder(flags)
    is_language_model = loaded.model.config.is_decoder_only
    if not is_language_model:
        refuse(flags, f"{SAMPLING_FLAGS} format", f"is for language models, but {flags.model} is a translation model")
    results = _continuations if is_language_model and flags.n_best is None else _translations
    first_line = 1
    # The empty batch gets a bad option refused before any input has arrived.
    for lines in itertools.chain([[]], batches):
        for result in results(loaded, dict(enumerate(lines, first_line)), flags):
            print(result)
        sys.stdout.flush()
        first_line += len(lines)


def _check_flags(flags: FlagValues) -> None:
    if flags.format is not None:
        check_choice("--format", flags.format, _FORMATS)
    if flags.text is not None:
        refuse(flags, "input source", "and --text are two ways to give the input; choose one")
    if flags.n_best is not None:
        refuse(flags, "format", "does not apply to --n_best, which writes JSON of its own")
    if sampling := given(flags, SAMPLING_FLAGS):
        search_flags = "length_penalty n_best" if flags.beam == 1 else "beam length_penalty n_best"
        refuse(flags, search_flags, f"is for beam search, but --{sampling[0]} asks for sampling")


def _batches_of_lines(flags: FlagValues) -> Iterable[list[str]]:
    """Returns all the input at once or, from standard input, the lines as they arrive."""
    if flags.text is not None:
        # A file's accents are composed too, as those of the training text were.
        return [[unicodedata.normalize("NFC", text_flag(flags, "text"))]]
    return rows_as_they_arrive("-" if flags.input is None else flags.input, data_config(flags))


def _translations(loaded: LoadedModel, lines: dict[int, str], flags: FlagValues) -> Iterator[str]:
    for found in search_lines(loaded, lines, 1 if flags.n_best is None else flags.n_best, flags):
        yield (
            found[0][0] if flags.n_best is None else to_json([{"text": text, "score": score} for text, score in found])
        )


def _continuations(model: LanguageModel, lines: dict[int, str], flags: FlagValues) -> Iterator[str]:
    prefix = text_flag(flags, "prefix")
    # A blank line gives a blank line, but a blank --text is a prompt like any other.
    prompts = {number: prefix + line for number, line in lines.items() if tidy(line) or flags.text is not None}
    sampling = given(flags, SAMPLING_FLAGS)
    write = model.sample if sampling else model.complete
    names = [*(sampling or ["beam", "length_penalty"]), "max_tokens"]
    options: dict[str, Any] = {name: flags[name].value for name in names}
    found = iter(write(list(prompts.values()), line_numbers=list(prompts), **options))
    form = flags.format or ("line" if flags.text is None else "text")
    for number in lines:
        for _ in range(flags.samples or 1):
            yield _formatted(prompts.get(number, ""), next(found) if number in prompts else "", form)


def _formatted(prompt: str, continuation: str, form: str) -> str:
    if form == "json":
        return to_json({"prompt": prompt, "text": continuation})
    return prompt + continuation if form == "text" else tidy(continuation)
