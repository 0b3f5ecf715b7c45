"""The probe command's time and memory: python -m experiments.benchmarks.probe_command --data=DIR

Time is for GPT-2 on short lines, against `torch_probe`. It is taken for whole processes, which import, load and write,
and again with both models loaded. "cold" compiles everything, as a user's very first run does; "cached" traces again
but finds the programs in the compilation cache; and "compiled" is a second call in one process.
"""

import contextlib
import functools
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from absl import flags
from jax.experimental.compilation_cache import compilation_cache

from attention_jax import probes, runtime
from attention_jax._cli.main import main as command
from attention_jax.loading import load
from experiments.benchmarks.memory import peak_gigabytes
from experiments.harness import corpora
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import ROUNDS, Times, print_machine, print_table, race, ratio

_PARTS = flags.DEFINE_multi_enum("part", ["time", "memory"], ["time", "memory"], "What to measure. Repeatable.")
flags.FLAGS.set_default("rounds", 3)
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
_COMPARED = ("entropy", "logit_std", "max_logit", "max_weight", "weight_gradient", "logit_gradient")


def time_processes(lines: list[str], scratch: Path) -> Times:
    text = scratch / "lines.txt"
    text.write_text("\n".join(lines), encoding="utf-8")
    environment = dict(os.environ)

    def run(*arguments: object) -> None:
        subprocess.run([sys.executable, "-m", *map(str, arguments)], env=environment, capture_output=True, check=True)

    def run_ours(is_cold: bool) -> None:
        if is_cold:
            environment["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=scratch)
        run("attention_jax", "probe", f"--model={GPT2}", f"--input={text}", f"--workdir={scratch / 'short'}")

    # The models stay where they are when the cache folder moves.
    environment.setdefault(
        "HF_HOME", str(Path(environment.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
    )
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    contestants = {
        "cold": functools.partial(run_ours, True),
        "cached": functools.partial(run_ours, False),
        "transformers": functools.partial(run, "experiments.benchmarks.torch_probe", GPT2, text, scratch / "peer.json"),
    }
    return race(contestants, ROUNDS.value, warm_up=False)


def time_loaded(lines: list[str], scratch: Path) -> tuple[Times, float]:
    """Also returns the largest relative difference between the two sides' statistics, in any head."""
    from experiments.benchmarks.torch_probe import Peer

    ours = load(GPT2)
    peer = Peer(GPT2)
    found = {}

    def run_ours(*, is_cold: bool = False, is_traced: bool = True) -> None:
        if is_cold:
            compilation_cache.reset_cache()
            compilation_cache.set_cache_dir(tempfile.mkdtemp(dir=scratch))
        if is_traced:
            jax.clear_caches()
        found["ours"] = list(probes.probe_text(ours, lines)["sites"].values())

    contestants: dict[str, Callable[[], object]] = {
        "cold": functools.partial(run_ours, is_cold=True),
        "cached": run_ours,
        "compiled": functools.partial(run_ours, is_traced=False),
        "transformers": lambda: found.update(peer=peer.probe(lines)),
    }
    times = race(contestants, ROUNDS.value, warm_up=False)
    mine, theirs = (np.array([[layer[x] for x in _COMPARED] for layer in found[side]]) for side in ("ours", "peer"))
    return times, float(np.max(np.abs(mine / theirs - 1)))


def time_row(label: str, times: Times) -> list[str]:
    ratios = (f"{ratio(times, x, 'transformers'):.2f}" if x in times else "-" for x in ("cold", "cached", "compiled"))
    return [label, f"{statistics.median(times['transformers']):.1f}", *ratios]


def write_long_text(sentences: list[str], tokens: int, path: Path) -> None:
    tokenizer = load(SMOLLM).tokenizer
    path.write_text(tokenizer.decode(tokenizer.encode([" ".join(sentences)])[0][:tokens]), encoding="utf-8")


def probe_long_text(path: Path) -> tuple[int, float]:
    """Runs the whole command. Returns the tokens that it read, and its seconds."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        if command(["probe", f"--model={SMOLLM}", f"--input={path}", f"--workdir={path.parent / 'long'}"]):
            raise RuntimeError("the probe failed")
    results = json.loads((path.parent / "long" / "results.json").read_text(encoding="utf-8"))
    return results["text"]["tokens"], time.perf_counter() - start


def main() -> None:
    runtime.configure()
    print_machine("torch", "transformers")
    sentences = [source for source, _ in corpora.read_pairs(corpora.multi30k_folder(), "test")]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "memory" in _PARTS.value:
            write_long_text(sentences, 32 if SMOKE.value else 4096, scratch / "long.txt")
            peak, (tokens, seconds) = peak_gigabytes(probe_long_text, scratch / "long.txt")
            row = [f"SmolLM2-135M, one text of {tokens:,} tokens", f"{peak:.2f}", f"{seconds:.0f}"]
            print_table(["With gradients", "Peak, GB", "Seconds"], [row])
        if "time" in _PARTS.value:
            lines = sentences[: 4 if SMOKE.value else 200]
            # This comes first, since it downloads the model outside the clock.
            loaded, difference = time_loaded(lines, scratch)
            rows = [time_row("Whole processes", time_processes(lines, scratch)), time_row("Models loaded", loaded)]
            ratios = [f"Ours {name} ÷ transformers" for name in ("cold", "cached", "compiled")]
            print_table([f"GPT-2, {len(lines)} lines", "transformers, s", *ratios], rows)
            print(f"The two sides' {', '.join(_COMPARED)} differ by at most {difference:.1e}, relative.")


if __name__ == "__main__":
    launch(main)
