"""Corpora and generated tasks: reading their text, and turning it into batches."""

from attention_jax._io.text import read_lines
from attention_jax._io.tokenizer import Tokenizer
from attention_jax.data.config import DataConfig
from attention_jax.data.multi30k import fetch_multi30k
from attention_jax.data.tasks import generate_task

__all__ = ["DataConfig", "Tokenizer", "fetch_multi30k", "generate_task", "read_lines"]
