"""Trains a model for every combination of some settings and every seed, and compares them.

runner      `sweep` itself, which calls the others in this order
grid        expands the varied settings and the seeds into configs
files       gives each run its folder, and writes the plan and the results
jobs        trains and measures one run, and stores what it measured
launching   runs the jobs that have no stored result: here, in `workers` or on `slurm`
summary     compares the arms, in numbers and in sentences
"""

from attention_jax._lab.sweeps.jobs import Run
from attention_jax._lab.sweeps.runner import sweep

__all__ = ["Run", "sweep"]
