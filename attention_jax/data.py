"""Corpora and generated tasks: reading their text, and turning it into batches.

`reading` reads one file. `corpus` finds the sentence pairs that a config names, and `texts` a language model's text.
`batches` makes batches of the first, and `windows` of the second.
"""

from attention_jax._core.io.text import read_lines
from attention_jax._lab.data.config import DataConfig
from attention_jax._lab.data.downloads import fetch_multi30k
from attention_jax._lab.data.generated import generate_task
from attention_jax._models.tokenization.tokenizer import Tokenizer

__all__ = ["DataConfig", "Tokenizer", "fetch_multi30k", "generate_task", "read_lines"]
