"""A run's config, from its flags and from what its work directory holds already."""

import os
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from attention_jax.errors import InputError

if TYPE_CHECKING:
    from attention_jax.training import Config


def config_from(flags: FlagValues, default: str | dict[str, Any]) -> "Config":
    """Without --config, a work directory's own settings are the base, so that resuming needs no other flag."""
    from attention_jax.training import settings

    base = flags.config or default
    merged = base if isinstance(base, dict) else settings.read_settings(base)
    path = os.path.abspath(flags.data) if flags.data and flags.source and os.path.exists(flags.data) else flags.data
    given = {
        "data.path": path,
        "data.source": flags.source,
        "data.target": flags.target,
        "data.encoding": flags.encoding,
    }
    merged |= {key: value for key, value in given.items() if value is not None} | settings.parse_assignments(flags.set)
    if (flags.source or flags.target) and merged.get("data.path", "grammar") == "grammar":
        raise InputError("--source and --target need --data, the corpus that has them")
    return settings.from_settings(merged)


def study_settings(workdir: str) -> dict[str, Any] | None:
    """The settings of a scaling study that was begun in this folder: those of its first scaled run."""
    from attention_jax.training.workdir import Workdir

    runs = [run.settings() for run in Workdir(workdir).study_runs("scaled")]
    return min(runs, key=lambda settings: settings["training.seed"], default=None)
