"""Generated tasks. They are the same on every machine, and no held-out source occurs in training."""

import random
import string
from collections.abc import Callable

from attention_jax._lab.data import grammar
from attention_jax._lab.data.config import DataConfig
from attention_jax._lab.data.grammar import AlignedPair
from attention_jax.errors import InputError, check_choice

TASKS = ("grammar", "copy", "reverse", "recall")
_MOST_HELD_OUT = 500


def generate_task(config: DataConfig) -> tuple[list[AlignedPair], list[AlignedPair]]:
    """Generates the sentence pairs of a task. They are the same on every machine.

    Args:
        config: Its `path` is "grammar", "copy", "reverse" or "recall", and its `task_*` fields give the sizes.

    Returns:
        The training pairs, and up to 500 held-out pairs whose sources do not occur in training. Each pair has a
        `source`, a `target` and the `links` between their words, as (source index, target index) counted from 0.

    Example:
        >>> from attention_jax import data
        >>> train, held_out = data.generate_task(data.DataConfig("reverse", task_pairs=100, task_max_length=3))
        >>> len(train), len(held_out)
        (100, 10)
        >>> train[0].source, train[0].target, sorted(train[0].links)
        ('t k g', 'g k t', [(0, 2), (1, 1), (2, 0)])
    """
    check_choice("task", config.path, TASKS)
    sample = _sampler(config)
    rng = random.Random(0)
    held_out: dict[str, AlignedPair] = {}
    train: list[AlignedPair] = []
    seen: set[str] = set()
    # The splits grow in turn, so that a task with few possible sentences still fills both.
    while len(train) < config.task_pairs:
        pair = sample(rng)
        if pair.source in held_out:
            continue
        if pair.source not in seen and len(held_out) < min(_MOST_HELD_OUT, len(seen) / 10):
            held_out[pair.source] = pair
        else:
            train.append(pair)
            seen.add(pair.source)
    if not held_out:
        raise InputError(f"task_pairs is {config.task_pairs}, too few to hold any out")
    return train, list(held_out.values())


def _sampler(config: DataConfig) -> Callable[[random.Random], AlignedPair]:
    if config.path == "grammar":
        return grammar.sample
    needed = 2 * config.task_max_length + 3 if config.path == "recall" else config.task_max_length + 1
    if needed > config.max_length:
        raise InputError(f"task_max_length {config.task_max_length} needs data.max_length of at least {needed}")

    def sample(rng: random.Random) -> AlignedPair:
        letters = rng.choices(string.ascii_lowercase, k=rng.randint(config.task_min_length, config.task_max_length))
        if config.path == "recall":
            return _recall(rng, letters, config.task_max_length)
        order = range(len(letters))[:: -1 if config.path == "reverse" else 1]
        links = frozenset((source, target) for target, source in enumerate(order))
        return AlignedPair(" ".join(letters), " ".join(letters[index] for index in order), links)

    return sample


def _recall(rng: random.Random, values: list[str], max_items: int) -> AlignedPair:
    """The source lists keys with their values and then asks for one: "K3 x K0 y ? K3" has the target "x"."""
    keys = [f"K{number}" for number in rng.sample(range(max(max_items, 26)), len(values))]
    asked = rng.randrange(len(values))
    listing = " ".join(f"{key} {value}" for key, value in zip(keys, values, strict=True))
    return AlignedPair(f"{listing} ? {keys[asked]}", values[asked], frozenset({(2 * asked + 1, 0)}))
