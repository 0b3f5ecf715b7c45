"""The work directory: its record, checkpoints and metrics log, and the curves that they give."""
