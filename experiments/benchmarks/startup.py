"""The wait before work begins: python -m experiments.benchmarks.startup --data=DIR"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from experiments.harness import corpora
from experiments.harness.launch import launch
from experiments.harness.timing import ROUNDS, print_machine, print_table

flags.FLAGS.set_default("rounds", 3)
_IMPORT = "import time, jax; start = time.perf_counter(); import attention_jax; print(time.perf_counter() - start)"


def seconds_to_first_step() -> float:
    """Starts training in a new work directory, and returns the seconds until metrics.jsonl has its first line."""
    with tempfile.TemporaryDirectory() as workdir:
        corpus = [f"--data={corpora.multi30k_folder()}", "--source=en", "--target=fr"]
        command = [sys.executable, "-m", "attention_jax", "train", "--config=transformer_small", *corpus]
        metrics = Path(workdir, "metrics.jsonl")
        start = time.perf_counter()
        with subprocess.Popen([*command, f"--workdir={workdir}"], stderr=subprocess.PIPE, text=True) as process:
            while not (metrics.exists() and metrics.stat().st_size):
                if process.poll() is not None:
                    raise RuntimeError(process.communicate()[1])
                time.sleep(0.02)
            process.kill()
            return time.perf_counter() - start


def main() -> None:
    print_machine()
    seconds_to_first_step()  # This warms the compilation cache.
    steps = [seconds_to_first_step() for _ in range(ROUNDS.value)]
    imports = [float(subprocess.check_output([sys.executable, "-c", _IMPORT])) for _ in range(ROUNDS.value)]
    waits = {"Command to first training step": steps, "import attention_jax, after import jax": imports}
    print_table(["Wait", "Seconds"], [[name, f"{statistics.median(times):.2f}"] for name, times in waits.items()])


if __name__ == "__main__":
    launch(main)
