"""What a model predicts for one sentence, and how far two predictions lie apart."""

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax.models import SequenceModel
from attention_jax.nn import Sequences


@jax.jit
def log_probabilities(model: SequenceModel, source: Sequences | None, inputs: Sequences) -> Array:
    """[T,V], for a batch of one."""
    return jax.nn.log_softmax(model(source, inputs)[0])


def total_variation(log_p: Array, log_q: Array) -> Array:
    return jnp.sum(jnp.abs(jnp.exp(log_p) - jnp.exp(log_q)), axis=-1) / 2
