"""Tables that say where each of our parameters is stored, and filling a model from one."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attention_jax import models
from attention_jax._core.io.progress import progress_bar
from attention_jax._models.families.sequence_model import named_leaves
from attention_jax._models.pretrained.tensors import Tensors
from attention_jax.errors import InputError

# Layers that read the last hidden states for another task, and so cannot change the attention. A model that has one of
# the first kind was trained without its output layer. The others, such as a value head, stand beside that.
_TASK_HEAD = r"(score|classifier|classification_head|qa_outputs)\..*"
_ANY_HEAD = rf"{_TASK_HEAD}|(?!lm_head)\w+_head\..*"


class Source:
    """The stored tensors that hold one of our parameters, and how to get it out of them. With none, it is zero."""

    def __init__(self, *names: str, convert: Callable[..., np.ndarray] = np.asarray):
        self.names = names
        self.convert = convert


WeightTable = dict[str, Source]


class Blueprint(NamedTuple):
    """All that is needed to build a pretrained model from its tensors.

    Attributes:
        config: The architecture. Its `tie_embeddings` is not read, since the table decides that.
        vocab_size: The rows of the embedding table.
        max_length: The most tokens in an input.
        table: The source of each of our parameters, by the parameter's name.
        unused: A regular expression for the stored tensors that are not weights, or are copies of others.
    """

    config: models.ModelConfig
    vocab_size: int
    max_length: int
    table: WeightTable
    unused: str


def token_tables(tensors: Tensors, embeddings: Sequence[str], head: str, *, tied: bool) -> WeightTable:
    """Returns the sources of the embeddings and, if it has a table of its own, of the output layer.

    A file may keep a shared table under any of its names. As in transformers, a stored head that differs from the
    embeddings is used even if the config calls them tied.
    """
    embedding = tensors.first_of(*embeddings, *([head] if tied else []))
    for copy in embeddings:
        if tensors.differ(embedding, copy):
            raise InputError(f"{embedding} and {copy} differ, but only one table of embeddings is supported")
    table = {"embedding": Source(embedding)}
    if not tied or tensors.differ(embedding, head):
        table["unembedding"] = Source(head)
    return table


def without_absent_output_layer(blueprint: Blueprint, tensors: Tensors) -> Blueprint:
    """A classifier's config may call the output layer tied, but its embeddings no longer predict tokens."""
    if blueprint.config.output_layer != "linear" or tensors.names & {"lm_head.weight", "embed_out.weight"}:
        return blueprint
    if "unembedding" not in blueprint.table and not any(re.fullmatch(_TASK_HEAD, name) for name in tensors.names):
        return blueprint
    table = {parameter: source for parameter, source in blueprint.table.items() if parameter != "unembedding"}
    return blueprint._replace(config=dataclasses.replace(blueprint.config, output_layer="none"), table=table)


def dense_layers(ours: str, theirs: str, names: Mapping[str, str], *, bias: bool) -> WeightTable:
    """Returns the sources of PyTorch's linear layers, whose kernels are [outputs, inputs].

    `names` gives the stored name of each of our layers. `ours` and `theirs` are put before them.
    """
    table = {}
    for layer, stored in names.items():
        table[f"{ours}{layer}.kernel"] = Source(f"{theirs}{stored}.weight", convert=np.transpose)
        table[f"{ours}{layer}.bias"] = Source(f"{theirs}{stored}.bias") if bias else Source()
    return table


def norm_layers(ours: str, theirs: str, names: Mapping[str, str], *, bias: bool) -> WeightTable:
    """Returns the sources of norms, named as in `dense_layers`."""
    table = {}
    for layer, stored in names.items():
        table[f"{ours}{layer}.scale"] = Source(f"{theirs}{stored}.weight")
        if bias:
            table[f"{ours}{layer}.bias"] = Source(f"{theirs}{stored}.bias")
    return table


def fill_model(name: str, blueprint: Blueprint, tensors: Tensors, dtype: str) -> models.SequenceModel:
    """Builds the model from the tensors. One that is missing, unexpected or misshapen is an error."""
    used = {stored for source in blueprint.table.values() for stored in source.names}
    if missing := sorted(used - tensors.names):
        raise InputError(f"{name} lacks {len(missing)} tensors that its config needs, such as {missing[0]}")
    unused = re.compile(f"{blueprint.unused}|{_ANY_HEAD}")
    if unexpected := sorted(other for other in tensors.names - used if not unused.fullmatch(other)):
        raise InputError(f"{name} has {len(unexpected)} unexpected tensors, such as {unexpected[0]}")
    empty = nnx.eval_shape(lambda: models.build(blueprint.config, vocab_size=blueprint.vocab_size))
    wanted = named_leaves(empty)
    if added := [parameter for parameter in wanted if parameter not in blueprint.table]:
        raise InputError(f"these attention settings add the parameter {added[0]}, which {name} does not have")
    arrays = {}
    with progress_bar("Loading", len(wanted), "tensor") as bar:
        # The largest come first, so that their temporary copies are gone before the rest of the model takes memory.
        for parameter in sorted(wanted, key=lambda parameter: -wanted[parameter].size):
            array = _read_parameter(name, blueprint.table[parameter], tensors, wanted[parameter].shape)
            arrays[parameter] = jax.device_put(np.ascontiguousarray(array, jnp.dtype(dtype))).block_until_ready()
            bar.update()
    return jax.tree.unflatten(jax.tree.structure(empty), [arrays[parameter] for parameter in wanted])


def _read_parameter(name: str, source: Source, tensors: Tensors, shape: tuple[int, ...]) -> np.ndarray:
    if not source.names:
        return np.zeros(shape, np.float32)
    stored = [tensors.read(tensor) for tensor in source.names]
    try:
        array = source.convert(*stored)
        fits = array.shape == shape and all(jnp.issubdtype(x.dtype, jnp.floating) for x in stored)
    except (ValueError, IndexError):
        array = stored[0]
        fits = False
    if not fits:
        raise InputError(
            f"{name}: {' with '.join(source.names)} gives {array.dtype}{list(array.shape)}, "
            f"but its config needs floats of shape {list(shape)}"
        )
    return array
