"""Experiments that return plain data. `attention_jax.report` draws it."""

from attention_jax.studies.saturation import saturation_study
from attention_jax.studies.scaling import scaling_study

__all__ = ["saturation_study", "scaling_study"]
