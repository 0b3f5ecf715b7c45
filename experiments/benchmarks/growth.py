"""How the commands grow with their input: python -m experiments.benchmarks.growth [--case=NAME]

Each command runs in a process of its own, on an input of the usual size and on one that is ten times as large.
"""

import contextlib
import functools
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from absl import flags

from attention_jax import attend, data, probes, runs, training
from attention_jax._cli import main as command
from experiments.benchmarks import memory
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import print_machine, print_table

Arguments = list[str]
_HEADS = 12
_TINY = {"data.task_pairs": 100, "training.steps": 1, "training.batch_tokens": 128, "training.batch_shapes": 1}


def probe(folder: Path, sentences: int, *, separator: str) -> Arguments:
    """The model is tiny, so that its own work does not hide the command's."""
    model = folder.parent / "model"
    if not model.exists():
        # Another process trains it, which leaves an accelerator free for the one that is measured.
        memory.peak_gigabytes(_train, model)
    pairs, _ = data.generate_task(data.DataConfig())
    text = separator.join(pair.source for pair in random.Random(0).choices(pairs, k=sentences))
    (folder / "lines.txt").write_text(text, encoding="utf-8")
    return ["probe", f"--model={model}", f"--input={folder}/lines.txt", f"--workdir={folder}/probe"]


def _train(workdir: Path) -> None:
    training.train(training.load_config("lm_tiny", _TINY), workdir)


def sweep(folder: Path, arms: int) -> Arguments:
    """Each run takes one step, and the arms differ only in a key that makes a new run but no new program."""
    arguments = ["sweep", "--config=lm_tiny", f"--workdir={folder}/sweep", "--workers=0", "--noscores", "--seeds=2"]
    arguments += [f"--set={key}={value}" for key, value in _TINY.items()]
    return [*arguments, f"--vary=training.patience={','.join(map(str, range(1, arms + 1)))}"]


def report(folder: Path, *, steps: int = 50, layers: int = 12, recordings: int = 1) -> Arguments:
    _, statistics = memory.peak_gigabytes(_statistics_of_a_layer)
    workdirs = [folder / f"run{number}" for number in range(recordings)]
    for workdir in workdirs:
        with runs.Recorder(workdir) as recorder:
            for step in range(steps):
                recorder.write(step, {f"layers.{x}": statistics for x in range(layers)}, loss=1 / (step + 1))
    return ["report", *map(str, workdirs), f"--output={folder}/report.html"]


def _statistics_of_a_layer() -> dict[str, np.ndarray]:
    inputs = jax.random.normal(jax.random.key(0), (3, 1, 32, _HEADS, 8))
    _, _, sites = jax.jit(probes.value_and_grad(lambda x: (attend(*x).output ** 2).sum()))(inputs)
    return jax.device_get(next(iter(sites.values())))


# Each case's title, its usual size, and the function that prepares its input and returns the command.
CASES: dict[str, tuple[str, int, Callable[[Path, int], Arguments]]] = {
    "lines": ("`probe`: lines", 2000, functools.partial(probe, separator="\n")),
    "line": ("`probe`: sentences in one line", 2000, functools.partial(probe, separator=" ")),
    "arms": ("`sweep`: arms of two runs", 6, sweep),
    "steps": ("`report`: steps", 100, lambda folder, size: report(folder, steps=size)),
    "layers": ("`report`: layers", 12, lambda folder, size: report(folder, layers=size)),
    "runs": ("`report`: runs", 3, lambda folder, size: report(folder, recordings=size)),
}
_CASES = flags.DEFINE_multi_enum("case", list(CASES), list(CASES), "What to measure.")


def seconds_of(arguments: Arguments) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        status = command.main(arguments)
    if status:
        raise RuntimeError(f"attention-jax {arguments[0]} ended with status {status}")
    return time.perf_counter() - start


def measure(case: str, scratch: Path) -> list[str]:
    title, usual, prepare = CASES[case]
    sizes = (1, 2) if SMOKE.value else (usual, 10 * usual)
    turns = []
    # A first turn fills the compilation cache. Otherwise only the smaller size would compile, and flatter the ratio.
    for size in (sizes[0], *sizes):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            turns.append(memory.peak_gigabytes(seconds_of, prepare(Path(folder), size)))
    peaks, seconds = zip(*turns[1:], strict=True)
    return [
        title,
        " → ".join(f"{x:,}" for x in sizes),
        " → ".join(f"{x:.1f}" for x in seconds),
        f"{seconds[1] / seconds[0]:.1f}",
        " → ".join(f"{x:.2f}" for x in peaks),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(case, Path(scratch)) for case in _CASES.value]
    print_machine()
    print_table(["What grows", "Size", "Seconds", "Ratio", "Peak, GB"], rows)


if __name__ == "__main__":
    launch(main)
