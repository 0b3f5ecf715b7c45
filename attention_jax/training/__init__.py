"""Configs, the resumable training loop, and evaluation."""

from attention_jax.config.schema import Config, TrainingConfig
from attention_jax.config.settings import load_config
from attention_jax.runs.workdir import read_metrics
from attention_jax.training.divergence import Diverged
from attention_jax.training.evaluation import score_translations
from attention_jax.training.loop import train
from attention_jax.training.signals import Interrupted

__all__ = [
    "Config",
    "Diverged",
    "Interrupted",
    "TrainingConfig",
    "load_config",
    "read_metrics",
    "score_translations",
    "train",
]
