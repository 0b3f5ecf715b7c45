"""The `attention-jax` command. No other part of the package defines flags.

A subcommand is a function in `training_commands` or `model_commands`, with an entry in `main.COMMANDS`. The flags that
it takes are described in `flags`.
"""
