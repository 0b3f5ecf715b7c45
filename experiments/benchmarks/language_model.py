"""A recipe on Tiny Shakespeare, and loading more text: python -m experiments.benchmarks.language_model"""

import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from attention_jax._lab.config.settings import load_config, parse_assignments
from attention_jax._lab.data.texts import load_texts
from attention_jax.data import DataConfig
from experiments.benchmarks import memory
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import print_machine, print_table

_TEXT = flags.DEFINE_string("text", "shakespeare", "A text file, or a folder with {train,val}.txt.")
_CONFIG = flags.DEFINE_string("config", "lm_small", "The recipe: a preset's name or a TOML file.")
_SET = flags.DEFINE_multi_string("set", [], "A change to the recipe, as in --set=data.tokens=characters.")
_PARTS = flags.DEFINE_multi_enum("part", ["training", "loading"], ["training", "loading"], "What to measure.")
_TINY = ["model.width=16", "model.decoder_layers=1", "data.max_length=8", "training.steps=2"]


def training_row(changes: list[str]) -> list[str]:
    """Times the whole `train` command, with an empty compilation cache, and gives the scores that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "attention_jax", "train", f"--workdir={folder}/run", f"--data={_TEXT.value}"]
        command += [f"--config={_CONFIG.value}", *(f"--set={change}" for change in changes)]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        start = time.perf_counter()
        finished = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
        minutes = (time.perf_counter() - start) / 60
    if finished.returncode:
        sys.exit(finished.returncode)
    scores = json.loads(finished.stdout)
    recipe = " ".join([_CONFIG.value, *changes])
    return [recipe, f"{minutes:.1f}", f"{scores['nats_per_character']:.3f}", f"{scores['bits_per_byte']:.3f}"]


def enciphered(text: str, seed: int) -> str:
    """Returns the text with its letters exchanged. Plain copies would add no word, which makes loading too easy."""
    letters = string.ascii_letters
    return text.translate(str.maketrans(letters, "".join(random.Random(seed).sample(letters, len(letters)))))


def loading_row(text: str, copies: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.txt")
        path.write_text("".join(enciphered(text, seed) for seed in range(copies)), encoding="utf-8")
        config = load_config(_CONFIG.value, parse_assignments(_SET.value) | {"data.path": str(path)})
        peak, seconds = memory.peak_gigabytes(memory.first_batch, config)
    return [f"{copies * len(text):,}", f"{seconds:.1f}", f"{peak:.2f}"]


def main() -> None:
    # Any download is done here, before the clock starts.
    (text,) = load_texts(DataConfig(_TEXT.value)).train
    if "training" in _PARTS.value:
        row = training_row(_SET.value + (_TINY if SMOKE.value else []))
        print_table(["Recipe", "Minutes", "Nats per character", "Bits per byte"], [row])
    if "loading" in _PARTS.value:
        rows = [loading_row(text, copies) for copies in ((2,) if SMOKE.value else (1, 10, 100))]
        print_table(["Characters", "Seconds to the first batch", "Peak, GB"], rows)
    # It comes last because it starts JAX, which would keep an accelerator from the processes above.
    print_machine()


if __name__ == "__main__":
    launch(main)
