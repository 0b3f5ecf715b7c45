"""The subcommands that train, and that report on training. Each imports what it needs, so `--help` is quick."""

import jax
from absl.flags import FlagValues

from attention_jax.cli.config_flags import config_from, study_settings
from attention_jax.errors import InputError
from attention_jax.storage import to_json


def train(flags: FlagValues) -> None:
    """Train one model, or resume it, and print its scores on the held-out sentences."""
    _join_processes(flags)

    from attention_jax import training
    from attention_jax.data.corpus import load_corpus
    from attention_jax.training.evaluation import score_validation
    from attention_jax.training.workdir import Workdir

    directory = Workdir(flags.workdir)
    if study_settings(flags.workdir):
        raise InputError(f"{flags.workdir} holds a study; choose another work directory")
    config = config_from(flags, directory.settings() if directory.holds_run() else "transformer_small")
    translator = training.train(config, flags.workdir)
    if jax.process_index() == 0:
        last, corpus = training.read_metrics(flags.workdir)[-1], load_corpus(config.data)
        summary = {name: last.get(name) for name in ("step", "loss", "validation_loss")}
        print(to_json({"corpus": corpus.description} | summary | score_validation(translator, corpus)))


def report(flags: FlagValues, *workdirs: str) -> None:
    """Draw any runs side by side."""
    from attention_jax.report.runs import write_runs_report
    from attention_jax.studies.runs import summarize_runs

    write_runs_report(summarize_runs(workdirs), flags.output)


def _join_processes(flags: FlagValues) -> None:
    given = [flags.coordinator, flags.processes, flags.process_id]
    if given == [None] * 3:
        return
    if (
        None in given
        or not 0 <= flags.process_id < flags.processes
        or not flags.coordinator.rpartition(":")[2].isdecimal()
    ):
        raise InputError("several processes need --coordinator=HOST:PORT, --processes=N and --process_id from 0 to N-1")
    jax.distributed.initialize(
        flags.coordinator, flags.processes, flags.process_id, coordinator_bind_address=flags.coordinator
    )
