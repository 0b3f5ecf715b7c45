"""The subcommand that probes a model over a file. Its docstring is its line in the help.

It imports what it needs when it runs, so that `--help` is quick.
"""

from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from attention_jax._io.storage import to_json, write_atomically
from attention_jax._io.text import name_of
from attention_jax.cli import model_flags, probe_keys
from attention_jax.errors import InputError


def probe(flags: FlagValues) -> None:
    """Measure every head over the lines or rows of a file; write results.json and report.html."""
    from attention_jax import probes
    from attention_jax.config.settings import parse_assignments, to_settings
    from attention_jax.report.probe import summary, write_probe_report
    from attention_jax.runs import migrations, ownership
    from attention_jax.runs.workdir import versions

    folder = Path(flags.workdir)
    ownership.check(folder, "probe")
    overrides = parse_assignments(flags.set)
    probe_keys.refuse_for_any_model(overrides)
    prefix = model_flags.text_flag(flags, "prefix")
    lines, references = _read(flags)
    loaded = model_flags.load_model(flags)
    probe_keys.refuse_for_model(overrides, loaded.model.config)
    with ownership.claim(folder, "probe"):
        results: dict[str, Any] = {
            "format": ownership.PROBE_FORMAT,
            "format_version": migrations.FORMAT_VERSION,
            "model": _printable(flags.model),
            "checkpoint": flags.checkpoint,
            "dtype": flags.dtype,
            "input": _printable(name_of(flags.input)),
            "source": flags.source,
            "prefix": prefix,
            "overrides": overrides,
            "attention": to_settings(loaded.model.config.attention),
            "versions": versions(),
            **probes.probe_text(loaded, lines, references, prefix=prefix, gradients=flags.gradients),
        }
        # The work may have taken hours.
        ownership.check(folder, "probe")
        write_atomically(folder / "results.json", to_json(results))
        write_probe_report(results, folder / "report.html")
    print(*summary(results), f"Report: {_printable(str(folder / 'report.html'))}", sep="\n")


def _read(flags: FlagValues) -> tuple[list[str], list[str] | None]:
    from attention_jax.data.reading import read_rows

    references = None
    if model_flags.has_references(flags):
        lines, references = model_flags.read_with_references(flags)
    else:
        lines = read_rows(flags.input, flags.source, model_flags.data_config(flags))
    if not any(map(str.strip, lines)):
        raise InputError(f"{name_of(flags.input)} has no text to probe")
    return lines, references


def _printable(path: str) -> str:
    """A path may hold bytes that are not text, which JSON and HTML could not store."""
    return path.encode(errors="replace").decode()
