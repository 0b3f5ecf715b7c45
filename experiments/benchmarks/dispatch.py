"""Where the blockwise back end overtakes the dense one: python -m experiments.benchmarks.dispatch"""

import functools
import math

import numpy as np

from attention_jax import dot_product_attention
from experiments.benchmarks.attention import jax_contestant
from experiments.harness.launch import launch
from experiments.harness.timing import ROUNDS, print_machine, print_table, race, ratio

SHAPES = [
    (1, 128, 8, 64),
    (64, 64, 8, 64),
    (1, 256, 8, 64),
    (8, 128, 8, 64),
    (1, 512, 8, 64),
    (32, 128, 8, 64),
    (8, 256, 8, 64),
]


def main() -> None:
    print_machine()
    rows = []
    for shape in SHAPES:
        arrays = list(np.random.default_rng(0).standard_normal((4, *shape), np.float32))
        row = [str(shape), f"2^{math.log2(shape[0] * shape[1] ** 2 * shape[2]):.0f}"]
        for is_causal, backward in ((False, False), (False, True), (True, False), (True, True)):
            attend = functools.partial(dot_product_attention, is_causal=is_causal)
            contestants = {
                name: jax_contestant(functools.partial(attend, implementation=name), arrays, "float32", backward)
                for name in ("dense", "blockwise")
            }
            row.append(f"{ratio(race(contestants, ROUNDS.value), 'dense', 'blockwise'):.2f}")
        rows.append(row)
    print_table(["Dense time ÷ blockwise", "Logits", "Full", "With backward", "Causal", "With backward"], rows)


if __name__ == "__main__":
    launch(main)
