"""The `attention-jax` command. No other part of the package defines flags.

A subcommand is a function in a file of this folder, with an entry in `main.COMMANDS`. The flags that
it takes are described in `flags`.
"""
