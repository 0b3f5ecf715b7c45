"""The two studies. Each imports what it needs, so `--help` is quick."""

from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from attention_jax.cli.config_flags import config_from, study_settings
from attention_jax.errors import InputError
from attention_jax.storage import exclusive, to_json, write_atomically


def study_scaling(flags: FlagValues) -> None:
    """Train with and without 1/√d, probing every head; write report.html and results.json."""
    from attention_jax import studies

    begun = study_settings(flags.workdir)
    if not begun and Path(flags.workdir, "results.json").exists():
        raise InputError(f"{flags.workdir} holds other results; choose another work directory")
    config = config_from(flags, begun or ("study" if flags.source else "study_generated"))
    results = studies.scaling_study(config, flags.workdir, seeds=flags.seeds)

    from attention_jax.report import scaling

    _publish(results, Path(flags.workdir), scaling.write_scaling_report, scaling.summary_table)
    print("", *results["findings"], *scaling.warnings(results), sep="\n")


def study_saturation(flags: FlagValues) -> None:
    """Test seven claims about 1/√d at initialization, with no training; write the same two files."""
    from attention_jax import studies
    from attention_jax.report import saturation
    from attention_jax.training.workdir import Workdir

    folder = Path(flags.workdir)
    if Workdir(folder).holds_run() or study_settings(flags.workdir):
        raise InputError(f"{folder} holds other results; choose another work directory")
    with exclusive(folder):
        results = studies.saturation_study(seed=flags.seed)
        _publish(results, folder, saturation.write_saturation_report, saturation.summary_table)


def _publish(results: dict[str, Any], folder: Path, write_report: Any, summary_table: Any) -> None:
    from attention_jax.report.page import as_text

    write_atomically(folder / "results.json", to_json(results))
    write_report(results, folder)
    print(as_text(summary_table(results)), f"\nReport: {folder / 'report.html'}", sep="\n")
