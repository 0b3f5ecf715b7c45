"""The `sweep` subcommand: it trains a grid of settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from attention_jax._cli import config_flags
from attention_jax._cli.report.page import as_text
from attention_jax._cli.report.sweep import summary_table, write_sweep_report
from attention_jax._lab.config.settings import parse_assignments
from attention_jax._lab.runs import ownership
from attention_jax._lab.sweeps import files
from attention_jax._lab.sweeps.runner import sweep_settings
from attention_jax.errors import InputError


def sweep(flags: FlagValues) -> None:
    folder = Path(flags.workdir)
    ownership.check(folder, "sweep")
    last = files.read_plan(folder) or {"config": config_flags.default_preset(flags), "vary": {}, "seeds": 1}
    vary = _parse_vary(flags.vary) or last["vary"]
    if both := vary.keys() & parse_assignments(flags.set).keys():
        raise InputError(f"{min(both)} is in --set, but is also varied; choose one")
    seeds = flags.seeds if flags["seeds"].present or "training.seed" in vary else last["seeds"]
    if not vary and not flags["seeds"].present and seeds == 1:
        raise InputError("sweep needs --vary=KEY=V1,V2 or --seeds=N")
    base = config_flags.settings_from_flags(flags, last["config"])
    slurm = _slurm_options(flags)
    results = sweep_settings(base, folder, vary, seeds=seeds, scores=flags.scores, workers=flags.workers, slurm=slurm)
    write_sweep_report(results, folder)
    print(as_text(summary_table(results)), "", *results["findings"], *results["warnings"], sep="\n")
    print(f"\nReport: {folder / 'report.html'}")
    if all(row["status"] == "failed" for row in results["runs"]):
        raise ChildProcessError(f"every run failed; the first: {results['runs'][0]['error']}")


def _parse_vary(assignments: Sequence[str]) -> dict[str, Any]:
    """A key that is given twice has the values of both."""
    vary: dict[str, list[str]] = {}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        values = [value.strip() for value in text.split(",")]
        if not all(values):
            example = "--vary=training.learning_rate=1e-3,3e-3"
            raise InputError(f"--vary needs a key and its values, as in {example}, but got {assignment!r}")
        vary.setdefault(key.strip(), []).extend(values)
    return vary


def _slurm_options(flags: FlagValues) -> dict[str, Any] | None:
    if not flags.slurm:
        return None
    if flags["workers"].present:
        raise InputError("--workers is for local processes; to limit Slurm's jobs, give --slurm=array_parallelism=N")
    options: dict[str, Any] = {}
    for assignment in flags.slurm:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--slurm needs key=value, as in --slurm=partition=gpu, but got {assignment!r}")
        options[key.strip().replace("-", "_")] = int(value) if value.isdecimal() else value
    return options
