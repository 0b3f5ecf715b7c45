"""The sizes that dispatch uses: python -m experiments.benchmarks.dispatch

One table shows where the blockwise back end overtakes the dense one, and the other which tiles are the fastest.
"""

import functools
import itertools
import math
import statistics

import jax

from attention_jax import dot_product_attention
from attention_jax._core.call import AttentionCall
from attention_jax._core.stats.row_sums import Detail
from attention_jax._kernels import blockwise
from attention_jax._kernels.tiling import Tiling
from experiments.benchmarks.attention import compile_all, random_arrays
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import ROUNDS, print_machine, print_table, race_calls, ratio

Shape = tuple[int, int, int, int]

CPU_SHAPES = [
    (1, 128, 8, 64),
    (64, 64, 8, 64),
    (1, 256, 8, 64),
    (8, 128, 8, 64),
    (1, 512, 8, 64),
    (32, 128, 8, 64),
    (8, 256, 8, 64),
]
ACCELERATOR_SHAPES = [(8, 1024, 8, 64), (32, 1024, 8, 64), (2, 4096, 8, 64), (1, 8192, 8, 64)]
# Each tile size is the side of a block, and the logits in a tile.
CPU_TILES = [(256, 2**19), (512, 2**19), (512, 2**21), (1024, 2**21)]
ACCELERATOR_TILES = [(512, 2**26), (1024, 2**24), (1024, 2**26), (2048, 2**26), (2048, 2**28), (4096, 2**28)]


def compare_back_ends(shapes: list[Shape]) -> None:
    # Each variant says whether the call is causal, and whether it has a backward pass.
    variants = list(itertools.product((False, True), repeat=2))
    names = ("dense", "blockwise")
    calls = {}
    for shape, (is_causal, backward), name in itertools.product(shapes, variants, names):
        attend = functools.partial(dot_product_attention, is_causal=is_causal, implementation=name)
        calls[shape, is_causal, backward, name] = (attend, random_arrays(shape, "float32"), backward)
    compiled = compile_all(calls)
    rows = []
    for shape in shapes:
        row = [str(shape), _as_power(shape[0] * shape[1] ** 2 * shape[2])]
        for variant in variants:
            times = race_calls({name: compiled[shape, *variant, name] for name in names}, ROUNDS.value)
            row.append(f"{ratio(times, 'dense', 'blockwise'):.2f}")
        rows.append(row)
    print_table(["Dense time ÷ blockwise", "Logits", "Full", "With backward", "Causal", "Causal with backward"], rows)


def compare_tiles(shapes: list[Shape], tiles: list[tuple[int, int]]) -> None:
    calls = {}
    for shape, (side, elements) in itertools.product(shapes, tiles):
        attend = functools.partial(_causal_in_tiles, side=side, elements=elements)
        calls[shape, f"{side}, {_as_power(elements)}"] = (attend, random_arrays(shape, "float32"), True)
    compiled = compile_all(calls)
    names = list(dict.fromkeys(name for _, name in calls))
    rows = []
    for shape in shapes:
        times = race_calls({name: compiled[shape, name] for name in names}, ROUNDS.value)
        rows.append([str(shape), *(f"{statistics.median(times[name]) * 1e3:.2f}" for name in names)])
    print_table(["Causal with backward, ms", *names], rows)


def _causal_in_tiles(query: jax.Array, key: jax.Array, value: jax.Array, *, side: int, elements: int) -> jax.Array:
    call = AttentionCall.build(query, key, value, is_causal=True)
    tiling = Tiling.choose(call, side=side, elements=elements)
    return blockwise.attend(call, Detail.NOTHING, tiling, recomputing=True)[0]


def _as_power(number: int) -> str:
    return f"2^{math.log2(number):.0f}"


def main() -> None:
    print_machine()
    if SMOKE.value:
        compare_back_ends([(1, 16, 1, 4)])
        compare_tiles([(1, 32, 1, 4)], [(16, 2**8)])
    elif jax.default_backend() == "cpu":
        compare_back_ends(CPU_SHAPES)
        compare_tiles([(2, 2048, 8, 64)], CPU_TILES)
    else:
        compare_back_ends(ACCELERATOR_SHAPES)
        compare_tiles([(8, 4096, 8, 64), (1, 16384, 8, 64)], ACCELERATOR_TILES)


if __name__ == "__main__":
    launch(main)
