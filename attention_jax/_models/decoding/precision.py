"""The precision at which a trained model is run and measured."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Gives a CPU's matrix products on any device. It is also a decorator.

    By default a GPU keeps 10 bits of each float32 operand, and a TPU 7. Some models have attention logits in the tens
    of thousands, and that rounding changes which key wins.
    """
    with jax.default_matmul_precision("highest"):
        yield
