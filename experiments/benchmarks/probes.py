"""What a gradient probe costs on a long sequence: python -m experiments.benchmarks.probes"""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from attention_jax import models, nn, probes, runtime
from experiments.harness.launch import SMOKE, launch
from experiments.harness.timing import ROUNDS, print_machine, print_table, race, ratio

# A loss, its model, and its input.
Case = tuple[Callable[..., jax.Array], nnx.Module, Any]
_HEADS = 8
_WIDTH = 512
_VOCABULARY = 4096


def one_layer(length: int) -> Case:
    """Returns a model that is almost all attention, which is the worst case for a probe."""
    layer = nn.Attention(nn.AttentionSpec(), width=_WIDTH, num_heads=_HEADS, rngs=nnx.Rngs(0))
    inputs = jax.random.normal(jax.random.key(0), (1, length, _WIDTH))
    return lambda layer, inputs: (layer(inputs, is_causal=True) ** 2).mean(), layer, inputs


def decoder(length: int) -> Case:
    def loss(model: models.SequenceModel, tokens: nn.Sequences) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(None, tokens.shift_right(0)), tokens.ids).mean()

    config = models.ModelConfig(width=_WIDTH, num_heads=_HEADS, mlp_dim=4 * _WIDTH, encoder_layers=0, decoder_layers=2)
    tokens = nn.Sequences.pad([np.random.default_rng(0).integers(_VOCABULARY, size=length)])
    return loss, models.build(config, vocab_size=_VOCABULARY), tokens


def measure(case: Case) -> list[str]:
    loss, *arguments = case
    steps = {"plain": jax.jit(jax.value_and_grad(loss)), "probed": jax.jit(probes.value_and_grad(loss))}

    def run(name: str) -> Any:
        return jax.block_until_ready(steps[name](*arguments))

    plain, probed = (jax.tree.leaves(run(name)[:2]) for name in steps)
    for expected, found in zip(plain, probed, strict=True):
        # A GPU multiplies float32 in a shorter format by default.
        np.testing.assert_allclose(found, expected, atol=1e-2 * np.abs(expected).max())
    times = race({name: functools.partial(run, name) for name in steps}, ROUNDS.value)
    return [f"{statistics.median(times['plain']):.2f}", f"{ratio(times, 'probed', 'plain'):.2f}"]


def main() -> None:
    runtime.configure()
    print_machine()
    length = 16 if SMOKE.value else 4096
    cases = {"One attention layer": one_layer, "Decoder, 2 layers": decoder}
    rows = [[name, str(length), *measure(case(length))] for name, case in cases.items()]
    print_table(["Model", "Tokens", "Plain step, s", "Probed time ÷ plain"], rows)


if __name__ == "__main__":
    launch(main)
