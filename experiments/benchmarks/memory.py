"""Peak memory, each case in a process of its own: python -m experiments.benchmarks.memory --data=DIR"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from attention_jax import attend, dot_product_attention, scorers
from experiments.harness import corpora
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import print_machine, print_table

if TYPE_CHECKING:
    from attention_jax.training import Config


def peak_gigabytes(fn: Callable[..., object], *args: Any) -> tuple[float, Any]:
    """Runs `fn` in a new process. Returns its peak, and what `fn` returned.

    The peak is the accelerator's if `fn` used one, and otherwise the host's.
    """
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, fn, *args).result()


def _measure(fn: Callable[..., object], *args: Any) -> tuple[float, Any]:
    result = fn(*args)
    if sys.platform == "linux":  # There, getrusage would include the parent's peak.
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    on_accelerator = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return (on_accelerator or peak) / 1e9, result


def fused_attention(length: int) -> None:
    _backward(lambda *inputs: dot_product_attention(*inputs, is_causal=True), (1, length, 8, 64))


def additive_attention(length: int) -> None:
    def output(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        return attend(query, key, value, scorer=lambda q, k: scorers.additive(q, k, vector=value[0, 0])).output

    _backward(output, (1, length, 1, 256))


def gradient_probe(length: int) -> None:
    # Imported here, so that the other attention cases do not pay for Flax.
    from attention_jax import probes
    from experiments.benchmarks.probes import one_layer

    loss, *arguments = one_layer(length)
    jax.block_until_ready(jax.jit(probes.value_and_grad(loss))(*arguments))


def _backward(fn: Callable[..., jax.Array], shape: tuple[int, ...]) -> None:
    inputs = [jax.random.normal(rng, shape) for rng in jax.random.split(jax.random.key(0), 3)]
    jax.block_until_ready(jax.jit(jax.grad(lambda *inputs: (fn(*inputs) ** 2).sum(), (0, 1, 2)))(*inputs))


def first_batch(config: "Config") -> float:
    """Returns the seconds to read a corpus, train its vocabulary, encode it and plan an epoch, as the trainer does."""
    from attention_jax._lab.data import batches
    from attention_jax._lab.training import tasks

    start = time.perf_counter()
    task = tasks.load_task(config)
    batcher, _ = task.batches(task.learn_vocabulary())
    next(batcher.stream(0, batches.Cursor()))
    return time.perf_counter() - start


def repeated_corpus(copies: int) -> list[str]:
    from attention_jax.data import DataConfig, read_lines
    from attention_jax.training import Config

    with tempfile.TemporaryDirectory() as folder:
        for name in ("train.en", "train.fr", "val.en", "val.fr"):
            lines = read_lines(corpora.multi30k_folder() / f"{name}.gz") * (copies if name.startswith("train") else 1)
            Path(folder, name).write_text("\n".join(lines), encoding="utf-8")
        peak, seconds = peak_gigabytes(first_batch, Config(data=DataConfig(folder, "en", "fr")))
    return [f"Loading the corpus {copies} times over", f"{peak:.2f}", f"{seconds:.1f}"]


def main() -> None:
    length = 64 if SMOKE.value else 2048
    rows = [[f"Additive attention, {length}², A = 256", f"{peak_gigabytes(additive_attention, length)[0]:.2f}", "-"]]
    rows += [[f"A gradient probe, 8 heads × {8 * length}", f"{peak_gigabytes(gradient_probe, 8 * length)[0]:.2f}", "-"]]
    rows += [repeated_corpus(copies) for copies in ((1,) if SMOKE.value else (1, 10, 35))]
    print_machine()
    print_table(["Case", "Peak, GB", "Seconds"], rows)


if __name__ == "__main__":
    launch(main)
