"""Studies of the scale 1/√d. Each returns plain data, which `attention_jax.report` draws."""

from attention_jax.studies.saturation import saturation_study
from attention_jax.studies.scaling import scaling_study

__all__ = ["saturation_study", "scaling_study"]
