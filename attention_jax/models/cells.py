"""Recurrent cells, and the encoder made of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax.models.config import ModelConfig
from attention_jax.nn import Sequences
from attention_jax.nn.layers import Dense, dropout, split_rng

# The output first, then an LSTM's memory.
CellState = tuple[Array, ...]


class Cell(nnx.Module):
    """A plain cell (Elman 1990), a GRU (Cho et al. 2014) or an LSTM (Hochreiter and Schmidhuber 1997).

    The caller applies `input`, so that it can do so for all steps at once, outside the scan. The gated cells follow
    PyTorch's order of gates, and the LSTM's forget gate has an extra bias of 1.
    """

    def __init__(self, kind: str, in_dim: int, size: int, *, rngs: nnx.Rngs):
        self.kind, self.size = kind, size
        self.gate_dim = size * {"plain": 1, "gru": 3, "lstm": 4}[kind]
        self.input = Dense(in_dim, self.gate_dim, use_bias=True, rngs=rngs)
        self.recurrent = Dense(size, self.gate_dim, rngs=rngs)

    def initial_state(self, output: Array) -> CellState:
        return (output, jnp.zeros_like(output)) if self.kind == "lstm" else (output,)

    def __call__(self, state: CellState, projected: Array) -> CellState:
        recurrent = self.recurrent(state[0])
        if self.kind == "plain":
            return (jnp.tanh(projected + recurrent),)
        if self.kind == "gru":
            new, old = jnp.split(projected, 3, axis=-1), jnp.split(recurrent, 3, axis=-1)
            reset, update = _sigmoid(new[0] + old[0]), _sigmoid(new[1] + old[1])
            candidate = jnp.tanh(new[2] + reset * old[2])
            return (candidate + update * (state[0] - candidate),)
        write, forget, candidate, read = jnp.split(projected + recurrent, 4, axis=-1)
        memory = _sigmoid(forget + 1) * state[1] + _sigmoid(write) * jnp.tanh(candidate)
        return _sigmoid(read) * jnp.tanh(memory), memory

    def scan(self, inputs: Array, is_real: Array, *, reverse: bool) -> tuple[Array, Array]:
        """[B,S,D] -> outputs [B,S,size] and the last one. The state passes over padding unchanged."""

        def advance(state: CellState, step: tuple[Array, Array]) -> tuple[CellState, Array]:
            projected, real = step
            state = tuple(jnp.where(real, new, old) for new, old in zip(self(state, projected), state, strict=True))
            return state, state[0]

        projected = self.input(inputs.swapaxes(0, 1))
        # Made from the inputs, the first state is sharded as they are.
        initial = self.initial_state(jnp.zeros_like(projected[0, :, : self.size]))
        steps = (projected, jnp.asarray(is_real).T[..., None])
        last, outputs = jax.lax.scan(advance, initial, steps, reverse=reverse)
        return outputs.swapaxes(0, 1), last[0]


class RecurrentEncoder(nnx.Module):
    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs):
        self.config = config
        directions = 2 if config.bidirectional else 1
        in_dims = [config.embedding_size] + [config.width] * (config.encoder_layers - 1)
        self.layers = nnx.List(
            nnx.List(Cell(config.cell, in_dim, config.width // directions, rngs=rngs) for _ in range(directions))
            for in_dim in in_dims
        )

    def __call__(self, x: Array, source: Sequences, rng: Array | None) -> tuple[Array, Array]:
        """Returns a state for each token, [B,S,width] and in the source's order, and the last state, [B,width]."""
        for cells, layer_rng in zip(self.layers, split_rng(rng, len(self.layers)), strict=True):
            x = dropout(x, self.config.dropout, layer_rng)
            # Reading a reversed source forward is reading the source backward.
            reverses = (self.config.reverse_source, not self.config.reverse_source)
            passes = [cell.scan(x, source.is_real, reverse=reverse) for cell, reverse in zip(cells, reverses)]  # noqa: B905
            x, last = (jnp.concatenate(parts, axis=-1) for parts in zip(*passes, strict=True))
        return x, last


def _sigmoid(x: Array) -> Array:
    # One tanh is cheaper on a CPU than an exponential and a division.
    return 0.5 * jnp.tanh(0.5 * x) + 0.5
