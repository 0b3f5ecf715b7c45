"""Studies of the scale 1/√d. Each returns plain data, which `attention_jax.report` draws."""

from attention_jax._lab.studies.saturation import saturation_study
from attention_jax._lab.studies.scaling import scaling_study

__all__ = ["saturation_study", "scaling_study"]
