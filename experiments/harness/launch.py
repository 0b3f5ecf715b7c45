"""The entry point that all scripts share, and their --smoke flag."""

import sys
from collections.abc import Callable

from absl import app, flags, logging

from attention_jax.errors import InputError

SMOKE = flags.DEFINE_bool("smoke", False, "Use tiny sizes, to check that the script runs. The figures mean nothing.")


def launch(main: Callable[[], None]) -> None:
    """Parses the flags and calls `main`. It hides the libraries' info logs, and reports bad input in one line."""

    def quietly(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"this script takes only flags, but got {arguments[1]!r}")
        logging.set_verbosity(logging.WARNING)
        try:
            main()
        except (InputError, KeyboardInterrupt) as error:
            sys.exit(str(error) or "interrupted")

    app.run(quietly)
