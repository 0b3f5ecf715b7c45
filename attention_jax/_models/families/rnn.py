"""The recurrent encoder-decoder, in three wirings that share everything else.

- Fixed vector (Cho et al. 2014): the context is always the encoder's last state.
- Bahdanau et al. 2015: the previous decoder state queries, and the context feeds the cell.
- Luong et al. 2015: the new state queries, and the attentional state is fed to the next step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from attention_jax import masks
from attention_jax._core import meshes
from attention_jax._models.families.cells import Cell, CellState, RecurrentEncoder
from attention_jax._models.families.config import ModelConfig
from attention_jax._models.families.sequence_model import SequenceModel
from attention_jax._models.nn.layers import Dense, dropout, split_rng
from attention_jax.nn import Attention, Memory, Sequences


class _Encoded(NamedTuple):
    """What the decoder reads from the source. It is the same at every step."""

    summary: Array  # [B,1,width], the encoder's last state.
    memory: Memory | None
    mask: Array


class _Carry(NamedTuple):
    """What one decoder step hands to the next."""

    cells: list[CellState]  # Each array is [B,K,width].
    attentional: Array | None  # Luong's attentional state, [B,K,embedding size].


class RecurrentModel(SequenceModel):
    """A recurrent encoder and decoder.

    `bridge` turns the encoder's last state into the decoder's first. `feed` projects the context, or Luong's
    attentional state, into the first cell's gates. `readout` makes the features that the output layer reads.
    """

    def __init__(self, config: ModelConfig, vocab_size: int, *, rngs: nnx.Rngs):
        super().__init__(config, vocab_size, rngs=rngs)
        width = config.width
        embedding = config.embedding_size
        self.is_luong = config.architecture == "rnn_luong"
        self.encoder = RecurrentEncoder(config, rngs=rngs)
        self.bridge = Dense(width, width * config.decoder_layers, use_bias=True, rngs=rngs)
        in_dims = [embedding] + [width] * (config.decoder_layers - 1)
        self.cells = nnx.List(Cell(config.cell, in_dim, width, rngs=rngs) for in_dim in in_dims)
        self.feed = Dense(embedding if self.is_luong else width, self.cells[0].gate_dim, rngs=rngs)
        self.readout = Dense(2 * width + (0 if self.is_luong else embedding), embedding, use_bias=True, rngs=rngs)
        sizes: dict[str, Any] = {"width": width, "memory_dim": width, "num_heads": config.num_heads}
        self.cross_attention = (
            Attention(config.attention, **sizes, project=False, rngs=rngs) if config.has_attention else None
        )

    def features(self, source: Sequences | None, inputs: Sequences | None, *, rng: Array | None = None) -> Array:
        if inputs is None:
            raise ValueError("a recurrent model needs the inputs of its decoder")
        if source is None or source.segments is not None:
            raise ValueError("a recurrent model needs a source, with one sentence to a row")
        source_rng, input_rng, scan_rng, output_rng = split_rng(rng, 4)
        encoded, carry = self._encode(source, 1, source_rng)
        embedded = dropout(self._embed(inputs.ids, inputs.perturbation), self.config.dropout, input_rng)
        # The scan takes time first, and each step has one hypothesis: [B,T,...] -> [T,B,1,...].
        embedded, positions, is_real = (
            jnp.swapaxes(x, 0, 1)[:, :, None] for x in (embedded, inputs.positions, inputs.is_real)
        )
        rngs = None if scan_rng is None else jax.random.split(scan_rng, (len(embedded), len(self.cells)))
        steps = (self.cells[0].input(embedded), positions, is_real, rngs)
        _, outputs = jax.lax.scan(lambda carry, step: self._advance(encoded, carry, *step), carry, steps)
        return dropout(self._read_out(outputs, embedded)[:, :, 0].swapaxes(0, 1), self.config.dropout, output_rng)

    def start(self, source: Sequences, beams: int, max_steps: int) -> tuple[_Encoded, _Carry]:
        return self._encode(source, beams, None)

    def step(
        self, state: tuple[_Encoded, _Carry], tokens: Array, steps: Array
    ) -> tuple[Array, tuple[_Encoded, _Carry]]:
        encoded, carry = state
        embedded = self._embed(tokens)
        positions = jnp.broadcast_to(steps[:, None], tokens.shape)
        carry, outputs = self._advance(encoded, carry, self.cells[0].input(embedded), positions, None, None)
        return self.logits(self._read_out(outputs, embedded)), (encoded, carry)

    def reorder(self, state: tuple[_Encoded, _Carry], parents: Array) -> tuple[_Encoded, _Carry]:
        encoded, carry = state
        return encoded, jax.tree.map(lambda x: jnp.take_along_axis(x, parents[..., None], axis=1), carry)

    def _embed(self, ids: Array, perturbation: Array | None = None) -> Array:
        return self.embed(ids, perturbation) * self.config.embedding_size**0.5

    def _encode(self, source: Sequences, beams: int, rng: Array | None) -> tuple[_Encoded, _Carry]:
        encoder_rng, memory_rng = split_rng(rng, 2)
        states, last = self.encoder(self._embed(source.ids, source.perturbation), source, encoder_rng)
        memory = None
        if self.cross_attention is not None:
            states = dropout(states, self.config.dropout, memory_rng)
            memory = self.cross_attention.project_memory(states, source.positions)
        initial = jnp.repeat(jnp.tanh(self.bridge(last))[:, None], beams, axis=1)
        outputs = jnp.split(initial, len(self.cells), axis=-1)
        cells = [cell.initial_state(output) for cell, output in zip(self.cells, outputs, strict=True)]
        attentional = None
        if self.is_luong:
            # These zeros are made from the state so that they are sharded as the batch is.
            by_beam = meshes.zeros_like(initial[..., :1])
            attentional = by_beam + jnp.zeros((1, 1, self.config.embedding_size), last.dtype)
        return _Encoded(last[:, None], memory, masks.padding(source.is_real)), _Carry(cells, attentional)

    def _advance(
        self,
        encoded: _Encoded,
        carry: _Carry,
        projected: Array,
        positions: Array,
        is_real: Array | None,
        rngs: Array | None,
    ) -> tuple[_Carry, list[Array]]:
        """Takes one step for K hypotheses, which are K queries on the same memory.

        Returns the new carry, and the arrays that `_read_out` needs.
        """

        def rng(index: int) -> Array | None:
            return None if rngs is None else rngs[index]

        def context_for(query: Array) -> Array:
            if self.cross_attention is None:
                return jnp.broadcast_to(encoded.summary, query.shape)
            return self.cross_attention(
                query, encoded.memory, positions=positions, mask=encoded.mask, is_real=is_real, rng=rng(0)
            )

        extra_input = context_for(carry.cells[-1][0]) if carry.attentional is None else carry.attentional
        cells = [self.cells[0](carry.cells[0], projected + self.feed(extra_input))]
        for index in range(1, len(self.cells)):
            cell = self.cells[index]
            below = dropout(cells[-1][0], self.config.dropout, rng(index))
            cells.append(cell(carry.cells[index], cell.input(below)))
        output = cells[-1][0]
        if not self.is_luong:
            return _Carry(cells, None), [output, extra_input]
        attentional = jnp.tanh(self.readout(jnp.concatenate([output, context_for(output)], axis=-1)))
        return _Carry(cells, attentional), [attentional]

    def _read_out(self, outputs: list[Array], embedded: Array) -> Array:
        if self.is_luong:
            return outputs[0]
        return jnp.tanh(self.readout(jnp.concatenate([*outputs, embedded], axis=-1)))
