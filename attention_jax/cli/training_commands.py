"""The subcommands that write or read work directories: train, study scaling, study saturation and report.

Each imports what it needs when it runs, so that `--help` is quick. Its docstring is its line in the help.
"""

import json
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
from absl.flags import FlagValues

from attention_jax._io.storage import to_json, write_atomically
from attention_jax.cli import cluster, config_flags

if TYPE_CHECKING:
    from attention_jax.report.page import Table


def train(flags: FlagValues) -> None:
    """Train one model, or resume it, and print its scores on the held-out data."""
    cluster.join(flags.coordinator, flags.processes, flags.process_id)

    from attention_jax import training
    from attention_jax.config.settings import from_settings
    from attention_jax.runs.workdir import Workdir
    from attention_jax.training import loop, processes
    from attention_jax.training.tasks import load_task

    processes.require_connection()
    with processes.Together():
        own_default = _default_config(flags) if processes.is_first() else None
    # The other processes' hosts need not have the work directory.
    default = json.loads(processes.bytes_from(0, json.dumps(own_default).encode()))
    with processes.Together():
        config = from_settings(config_flags.settings_from_flags(flags, default), training.Config)
        task = load_task(config)
    translator = loop.train_on(task, config, Workdir(flags.workdir))
    if jax.distributed.is_initialized():
        # All is saved, and JAX's handler would hold SIGTERM back for a step that never comes.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with processes.Together():
        own_line = training.read_metrics(flags.workdir)[-1] if processes.is_first() else {}
    own_summary = {name: own_line.get(name) for name in ("step", "loss", "validation_loss")}
    summary = json.loads(processes.bytes_from(0, json.dumps(own_summary).encode()))
    # Every process scores. One that left early would wait at JAX's shutdown barrier, which aborts after five minutes.
    with processes.Together():
        scores = task.scores(translator, summary["validation_loss"])
    if processes.is_first():
        print(to_json({"corpus": task.corpus.description} | summary | scores), flush=True)


def study_scaling(flags: FlagValues) -> None:
    """Train with and without 1/√d, probing every head; write report.html and results.json."""
    from attention_jax import studies
    from attention_jax.config.schema import Config
    from attention_jax.config.settings import from_settings
    from attention_jax.runs import ownership
    from attention_jax.studies.scaling import stored_seeds

    ownership.check(Path(flags.workdir), "scaling")
    preset = "study_lm" if config_flags.names_plain_text(flags) else "study" if flags.source else "study_generated"
    config = from_settings(config_flags.settings_from_flags(flags, _study_settings(flags.workdir) or preset), Config)
    seeds = flags.seeds if flags["seeds"].present else stored_seeds(Path(flags.workdir))
    results = studies.scaling_study(config, flags.workdir, seeds=seeds)

    from attention_jax.report import scaling

    _write_results(results, Path(flags.workdir), scaling.write_scaling_report, scaling.summary_table)
    print("", *results["findings"], *scaling.warnings(results), sep="\n")


def study_saturation(flags: FlagValues) -> None:
    """Test seven claims about 1/√d at initialization, with no training; write the same two files."""
    from attention_jax import studies
    from attention_jax.report import saturation
    from attention_jax.runs import ownership

    folder = Path(flags.workdir)
    with ownership.claim(folder, "saturation"):
        results = studies.saturation_study(seed=flags.seed)
        _write_results(results, folder, saturation.write_saturation_report, saturation.summary_table)


def report(flags: FlagValues, *workdirs: str) -> None:
    """Diagnose and draw any runs side by side, from our trainer or from a Recorder."""
    from attention_jax.report.diagnoses import as_lines
    from attention_jax.report.runs import write_runs_report
    from attention_jax.runs.curves import summarize_runs
    from attention_jax.sweeps.files import run_names

    names = {path: name for workdir in workdirs for path, name in run_names(Path(workdir)).items()}
    # A sweep's folders are digests, so its runs take the grid's order, after all other runs.
    places = {path: place for place, path in enumerate(names)}
    runs = sorted(summarize_runs(workdirs), key=lambda run: places.get(run["name"], -1))
    diagnoses = write_runs_report([run | {"name": names.get(run["name"], run["name"])} for run in runs], flags.output)
    print(*as_lines(diagnoses), sep="\n")


def _default_config(flags: FlagValues) -> str | dict[str, Any]:
    """Returns the settings of the run in this folder, or the name of the preset for a new one."""
    from attention_jax.runs import ownership
    from attention_jax.runs.workdir import Workdir

    directory = Workdir(flags.workdir)
    ownership.check(directory.path, "run")
    # A command that names its data is whole, so it takes nothing from one that failed before its first step.
    if directory.has_begun() or (directory.holds_run() and not (flags.data or flags.config)):
        return directory.usable_settings({})
    return config_flags.default_preset(flags)


def _study_settings(workdir: str) -> dict[str, Any] | None:
    """Returns the settings of the first scaled run, if a scaling study was begun in this folder."""
    from attention_jax.runs.workdir import Workdir

    runs = [run.usable_settings({}) for run in Workdir(workdir).study_runs("scaled") if run.has_begun()]
    return min(runs, key=lambda settings: settings["training.seed"], default=None)


def _write_results(
    results: dict[str, Any],
    folder: Path,
    write_report: Callable[[dict[str, Any], Path], None],
    summary_table: Callable[[dict[str, Any]], "Table"],
) -> None:
    """Writes a study's results.json and report.html, and prints its summary."""
    from attention_jax.report.page import as_text

    write_atomically(folder / "results.json", to_json(results))
    write_report(results, folder)
    print(as_text(summary_table(results)), f"\nReport: {folder / 'report.html'}", sep="\n")
