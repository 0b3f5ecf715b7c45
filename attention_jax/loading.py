"""One way to open any model: a work directory, a Hugging Face name, or a folder that holds such a model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from attention_jax import models
from attention_jax._kernels import support
from attention_jax._lab.config import settings
from attention_jax._lab.config.schema import Config
from attention_jax._lab.runs.workdir import Workdir
from attention_jax.decoding import with_tokenizer
from attention_jax.errors import InputError, check_choice
from attention_jax.nn import AttentionSpec

__all__ = ["load"]

_SPEC_PREFIX = "model.attention."


# The class of the result depends on the files. Declared as a union, it would have every caller narrow it.
def load(
    name: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | int | None = None,
    dtype: str = "float32",
) -> Any:
    """Opens a model for decoding, scoring and analysis.

    Args:
        name: A work directory, a Hugging Face model name, or a folder that holds such a model.
        overrides: Changes to how it attends that add no parameters, such as {"model.attention.temperature": 2}.
            A run that was trained with an unregistered scorer or normalizer takes the function or class here.
        checkpoint: For a work directory: "best" (the default), "last", "average" or a step.
        dtype: The type of the weights and the activations: "float32", or "bfloat16" for half the memory.

    Returns:
        The model with its tokenizer: a `Translator` for an encoder and a decoder, a `LanguageModel` for a decoder
        alone, or an `Encoder` for an encoder alone. A work directory is only read, never changed.
    """
    check_choice("dtype", dtype, ("float32", "bfloat16"))
    overrides = dict(overrides or {})
    if _is_pretrained(name):
        from attention_jax._models import pretrained

        if checkpoint is not None:
            raise InputError(f"checkpoint is for work directories, but {name} is a pretrained model")
        return pretrained.load(str(name), lambda spec: _override_spec(spec, overrides), dtype)
    directory = Workdir(name)
    if support.lacks_device(directory.settings().get(f"{_SPEC_PREFIX}implementation")):
        overrides.setdefault(f"{_SPEC_PREFIX}implementation", None)
    config = settings.from_settings(directory.usable_settings(overrides), Config)
    _refuse_other_keys(overrides)
    directory.warn_of_changed_code(config)
    tokenizer = directory.tokenizer()
    shapes = nnx.eval_shape(lambda: models.build(config.model, vocab_size=tokenizer.vocab_size))
    model = directory.checkpoints.restore_model("best" if checkpoint is None else checkpoint, shapes, config.training)
    if dtype != "float32":
        model = jax.tree.map(lambda weights: weights.astype(dtype), model)
    return with_tokenizer(model, tokenizer, config.data.max_length)


def _is_pretrained(name: str | os.PathLike) -> bool:
    path = Path(name)
    if not path.exists():
        return _could_be_on_hub(name)
    # A user may keep a config.json of their own in a work directory.
    return (path / "config.json").exists() and not (Workdir(path).holds_run() and (path / "checkpoints").exists())


def _could_be_on_hub(name: str | os.PathLike) -> bool:
    """Whether the name looks like a hub's. A mistyped path, such as runs/fr where runs/ exists, is not sent there."""
    owner, *rest = str(name).split("/")
    return isinstance(name, str) and len(rest) <= 1 and owner[:1].isalnum() and not Path(owner).exists()


def _override_spec(spec: AttentionSpec, overrides: Mapping[str, Any]) -> AttentionSpec:
    _refuse_other_keys(overrides)
    merged = settings.to_settings(spec, _SPEC_PREFIX) | dict(overrides)
    return settings.from_settings(merged, AttentionSpec, _SPEC_PREFIX)


def _refuse_other_keys(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if not key.startswith(_SPEC_PREFIX):
            raise InputError(f"{key} cannot change on a trained model; only {_SPEC_PREFIX}* can")
