"""Recurrent cells, and the encoder made of them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax._core import meshes
from attention_jax._models.families.config import ModelConfig
from attention_jax._models.nn.layers import Dense, dropout, split_rng
from attention_jax.nn import Sequences

# A cell's state is its output, followed in an LSTM by its memory.
CellState = tuple[Array, ...]


class Cell(nnx.Module):
    """A plain cell (Elman 1990), a GRU (Cho et al. 2014) or an LSTM (Hochreiter and Schmidhuber 1997).

    The caller applies `input`, so that it can do so for all steps at once, outside the scan. The gated cells follow
    PyTorch's order of gates, and the LSTM's forget gate has an extra bias of 1.
    """

    def __init__(self, kind: str, in_dim: int, size: int, *, rngs: nnx.Rngs):
        self.kind = kind
        self.size = size
        self.gate_dim = size * {"plain": 1, "gru": 3, "lstm": 4}[kind]
        self.input = Dense(in_dim, self.gate_dim, use_bias=True, rngs=rngs)
        self.recurrent = Dense(size, self.gate_dim, rngs=rngs)

    def initial_state(self, output: Array) -> CellState:
        return (output, meshes.zeros_like(output)) if self.kind == "lstm" else (output,)

    def __call__(self, state: CellState, projected: Array) -> CellState:
        """Returns the state after one step. `projected` is `self.input` of that step's input."""
        recurrent = self.recurrent(state[0])
        if self.kind == "plain":
            return (jnp.tanh(projected + recurrent),)
        if self.kind == "gru":
            from_input = jnp.split(projected, 3, axis=-1)
            from_state = jnp.split(recurrent, 3, axis=-1)
            reset = jax.nn.sigmoid(from_input[0] + from_state[0])
            update = jax.nn.sigmoid(from_input[1] + from_state[1])
            candidate = jnp.tanh(from_input[2] + reset * from_state[2])
            return (candidate + update * (state[0] - candidate),)
        write, forget, candidate, read = jnp.split(projected + recurrent, 4, axis=-1)
        memory = jax.nn.sigmoid(forget + 1) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
        return jax.nn.sigmoid(read) * jnp.tanh(memory), memory

    def scan(self, inputs: Array, is_real: Array, *, reverse: bool) -> tuple[Array, Array]:
        """Reads inputs [B,S,D], and returns the outputs [B,S,size] and the last one. Padding leaves the state as is."""

        def advance(state: CellState, step: tuple[Array, Array]) -> tuple[CellState, Array]:
            projected, real = step
            state = tuple(jnp.where(real, new, old) for new, old in zip(self(state, projected), state, strict=True))
            return state, state[0]

        projected = self.input(inputs.swapaxes(0, 1))
        # The first state is made from the inputs so that it is sharded as they are.
        initial = self.initial_state(meshes.zeros_like(projected[0, :, : self.size]))
        steps = (projected, jnp.asarray(is_real).T[..., None])
        last, outputs = jax.lax.scan(advance, initial, steps, reverse=reverse)
        return outputs.swapaxes(0, 1), last[0]


class RecurrentEncoder(nnx.Module):
    """Layers of cells. A bidirectional layer has a cell for each direction, and joins their outputs."""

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
            # With `reverse_source` the first cell scans backward, which equals scanning a reversed source forward.
            reverses = (self.config.reverse_source, not self.config.reverse_source)
            passes = [
                cell.scan(x, source.is_real, reverse=reverse) for cell, reverse in zip(cells, reverses, strict=False)
            ]
            x = jnp.concatenate([outputs for outputs, _ in passes], axis=-1)
            last = jnp.concatenate([last_output for _, last_output in passes], axis=-1)
        return x, last
