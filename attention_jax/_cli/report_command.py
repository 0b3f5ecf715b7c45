"""The `report` subcommand: one page that compares and diagnoses any runs."""

from pathlib import Path

from absl.flags import FlagValues

from attention_jax._cli.report.diagnoses import as_lines
from attention_jax._cli.report.runs import write_runs_report
from attention_jax._lab.runs.curves import summarize_runs
from attention_jax._lab.sweeps.files import run_names


def report(flags: FlagValues, *workdirs: str) -> None:
    names = {path: name for workdir in workdirs for path, name in run_names(Path(workdir)).items()}
    # A sweep's folders are digests, so its runs take the grid's order, after all other runs.
    places = {path: place for place, path in enumerate(names)}
    runs = sorted(summarize_runs(workdirs), key=lambda run: places.get(run["name"], -1))
    diagnoses = write_runs_report([run | {"name": names.get(run["name"], run["name"])} for run in runs], flags.output)
    print(*as_lines(diagnoses), sep="\n")
