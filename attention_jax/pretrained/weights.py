"""What the architectures share: reading the options of config.json, and filling a model from stored tensors."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attention_jax import models
from attention_jax.errors import InputError
from attention_jax.models.sequence_model import named_leaves


class Source(NamedTuple):
    """The stored tensor that holds one of our parameters, and how to get the parameter out of it."""

    name: str
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray


class Blueprint(NamedTuple):
    """All that is needed to build a pretrained model from its tensors.

    Attributes:
        table: The stored tensor for each of our parameters, by the parameter's name.
        unused: A regular expression for the stored tensors that are not weights, or are copies of others.
    """

    config: models.ModelConfig
    vocab_size: int
    max_length: int
    start_id: int
    end_id: int
    table: dict[str, Source]
    unused: str


def supported(raw: Mapping[str, Any], option: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
    """Returns what `meanings` gives for an option of config.json, and refuses a value that it does not list.

    The file omits the options that have their default.
    """
    value = raw.get(option, default)
    if not any(value == known for known in meanings):
        raise InputError(
            f"config.json has {option} = {value!r}, but only {', '.join(map(repr, meanings))} is supported"
        )
    return meanings[value]


def whole_number(raw: Mapping[str, Any], option: str, default: int) -> int:
    """Returns an integer option of config.json, or the default if it is absent or null."""
    value = default if raw.get(option) is None else raw[option]
    if not isinstance(value, int):
        raise InputError(f"config.json has {option} = {value!r}, but a whole number is needed")
    return value


def fill_model(name: str, blueprint: Blueprint, tensors: Mapping[str, np.ndarray]) -> models.SequenceModel:
    """Builds the model in float32 from the tensors. A tensor that is missing, unexpected or misshapen is an error."""
    shapes = nnx.eval_shape(lambda: models.build(blueprint.config, vocab_size=blueprint.vocab_size))
    used = {source.name for source in blueprint.table.values()}
    if missing := sorted(used - tensors.keys()):
        raise InputError(f"{name} lacks {len(missing)} tensors that its config needs, such as {missing[0]}")
    if unexpected := sorted(other for other in tensors.keys() - used if not re.fullmatch(blueprint.unused, other)):
        raise InputError(f"{name} has {len(unexpected)} unexpected tensors, such as {unexpected[0]}")
    leaves = []
    for parameter, wanted in named_leaves(shapes).items():
        if parameter not in blueprint.table:
            raise InputError(f"these attention settings add the parameter {parameter}, which {name} does not have")
        source = blueprint.table[parameter]
        array = source.convert(tensors[source.name])
        if array.shape != wanted.shape or not jnp.issubdtype(array.dtype, jnp.floating):
            raise InputError(
                f"{name}: {source.name} gives {array.dtype}{list(array.shape)}, "
                f"but its config needs floats of shape {list(wanted.shape)}"
            )
        leaves.append(jax.device_put(np.ascontiguousarray(array, np.float32)))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
