"""The subcommands that use a trained model: translate, evaluate and inspect.

Each imports what it needs when it runs, so that `--help` is quick. Its docstring is its line in the help.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from attention_jax._io.storage import to_json
from attention_jax.errors import InputError, check_choice

if TYPE_CHECKING:
    from attention_jax.decoding import Translator


def translate(flags: FlagValues) -> None:
    """Write one line for each line of a file, or of standard input."""
    # A missing file is reported before the model is loaded, and a missing model before waiting for a terminal.
    from_file = None if flags.input in (None, "-") else _read(flags.input, flags.encoding)
    translator = _load(flags)
    sentences = _read("-", flags.encoding) if from_file is None else from_file
    for found in translator.n_best(sentences, 1 if flags.n_best is None else flags.n_best, **_search_options(flags)):
        print(found[0].text if flags.n_best is None else to_json([{"text": x.text, "score": x.score} for x in found]))


def evaluate(flags: FlagValues) -> None:
    """Translate a file, and print its BLEU and chrF as JSON, also by source length."""
    from attention_jax.data.corpus import match_lines
    from attention_jax.training import evaluation

    check_choice("BLEU tokenizer", flags.tokenize, evaluation.BLEU_TOKENIZERS)
    sources, references = (_read(name, flags.encoding) for name in (flags.input, flags.reference))
    sources, references = match_lines(sources, references, flags.input, flags.reference)
    hypotheses = _load(flags).translate(sources, **_search_options(flags))
    print(to_json(evaluation.score_translations(hypotheses, references, sources=sources, tokenize=flags.tokenize)))


def inspect(flags: FlagValues) -> None:
    """Write an interactive page of one sentence's attention, and print its translation."""
    from attention_jax import analysis
    from attention_jax.report.viewer import FIGURE_SUFFIXES, Viewer

    if flags.figure:
        check_choice("--figure suffix", Path(flags.figure).suffix, FIGURE_SUFFIXES)
    sources = [_text_flag(flags, "text")]
    targets = None if flags.target is None else [_text_flag(flags, "target")]
    (trace,) = analysis.trace(_load(flags), sources, targets, prefix=_text_flag(flags, "prefix"), beam=flags.beam)
    viewer = Viewer(trace, title=f"Attention in {Path(os.path.abspath(flags.model)).name}")
    for path, save in (
        (flags.output, viewer.save),
        (flags.arrays, viewer.save_arrays),
        (flags.figure, viewer.save_figure),
    ):
        if path:
            save(path)
    print(trace.text)


def _load(flags: FlagValues) -> "Translator":
    from attention_jax.config.settings import parse_assignments
    from attention_jax.loading import load

    return load(flags.model, parse_assignments(flags.set), checkpoint=flags.checkpoint)


def _read(name: str, encoding: str | None) -> list[str]:
    from attention_jax._io import text

    if name == "-":
        return text.split_lines(text.decode_stream(sys.stdin.buffer, "standard input", encoding))
    return text.read_lines(name, encoding=encoding)


def _text_flag(flags: FlagValues, name: str) -> str:
    """Returns a flag's text. If Python could not decode its bytes, they are decoded with --encoding, like a file's."""
    value = str(flags[name].value)
    try:
        return value.encode().decode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(value).decode(flags.encoding or "utf-8")
        except (UnicodeDecodeError, LookupError):
            raise InputError(f"--{name} is not valid {flags.encoding or 'UTF-8'}; name its --encoding") from None


def _search_options(flags: FlagValues) -> dict[str, Any]:
    options = {name: flags[name].value for name in ("beam", "length_penalty", "max_tokens")}
    return options | {"prefix": _text_flag(flags, "prefix")}
