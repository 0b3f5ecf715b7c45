"""What a stored result says of the software that made it."""

import importlib.metadata
import platform

import jax

from attention_jax.version import __version__

FORMAT_VERSION = 1


def versions() -> dict[str, str]:
    libraries = ("jax", "flax", "optax", "orbax-checkpoint", "numpy", "sentencepiece", "sacrebleu")
    return {
        "attention_jax": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in libraries},
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
    }
