"""Work directories: those of our trainer, and those that a `Recorder` writes from your own loop."""

from attention_jax._lab.runs.recorder import Recorder

__all__ = ["Recorder"]
