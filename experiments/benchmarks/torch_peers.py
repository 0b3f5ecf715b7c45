"""The benchmarks' two models, and their training loop, as a PyTorch user would write them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from attention_jax import positions
from attention_jax.training import Config

PAD = 0


class Attention(nn.Module):
    """`nn.MultiheadAttention` is slower on a CPU, and `nn.Transformer` would add dropout that ours does not have."""

    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value, self.out = (nn.Linear(width, n * width, bias=False) for n in (1, 2, 1))

    def forward(self, x: Tensor, memory: Tensor | None, mask: Tensor | None) -> Tensor:
        x = self.norm(x)
        parts = self.query(x), *self.key_value(x if memory is None else memory).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, has_memory: bool):
        super().__init__()
        width = config.model.width
        self.attention = Attention(width, config.model.num_heads)
        self.cross = Attention(width, config.model.num_heads) if has_memory else None
        up = nn.Linear(width, config.model.mlp_dim, bias=False)
        down = nn.Linear(config.model.mlp_dim, width, bias=False)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.ReLU(), down)
        self.drop = nn.Dropout(config.model.dropout)

    def forward(self, x: Tensor, memory: Tensor | None, source_mask: Tensor) -> Tensor:
        x = x + self.drop(self.attention(x, None, source_mask if self.cross is None else None))
        if self.cross is not None:
            x = x + self.drop(self.cross(x, memory, source_mask))
        return x + self.drop(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, config: Config, vocab_size: int):
        super().__init__()
        model = config.model
        self.embedding = _embedding(vocab_size, model.width)
        self.drop = nn.Dropout(model.dropout)
        self.encoder = nn.ModuleList(Block(config, False) for _ in range(model.encoder_layers))
        self.decoder = nn.ModuleList(Block(config, True) for _ in range(model.decoder_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(model.width) for _ in range(2))
        table = positions.sinusoidal(np.arange(config.data.max_length), model.width)
        self.register_buffer("positions", torch.tensor(np.array(table)))

    def forward(self, source: Tensor, inputs: Tensor) -> Tensor:
        mask = (source != PAD)[:, None, None]
        x = None
        for ids, blocks, norm in zip((source, inputs), (self.encoder, self.decoder), self.norms, strict=True):
            memory = x
            x = self.drop(self.embedding(ids) * self.embedding.embedding_dim**0.5 + self.positions[: ids.shape[1]])
            for block in blocks:
                x = block(x, memory, mask)
            x = norm(x)
        return functional.linear(x, self.embedding.weight)


class Bahdanau(nn.Module):
    def __init__(self, config: Config, vocab_size: int):
        super().__init__()
        width = config.model.width
        size = config.model.embedding_size
        self.embedding = _embedding(vocab_size, size)
        self.drop = nn.Dropout(config.model.dropout)
        self.encoder = nn.GRU(size, width // 2, batch_first=True, bidirectional=True)
        self.bridge = nn.Linear(width, width)
        self.readout = nn.Linear(2 * width + size, size)
        self.query, self.key, self.vector = (nn.Linear(width, n, bias=False) for n in (width, width, 1))
        self.cell = nn.GRUCell(size + width, width)

    def forward(self, source: Tensor, inputs: Tensor) -> Tensor:
        hidden = source == PAD
        read, fed = (self.drop(self.embedding(ids) * self.embedding.embedding_dim**0.5) for ids in (source, inputs))
        packed = nn.utils.rnn.pack_padded_sequence(read, (~hidden).sum(1).cpu(), True, enforce_sorted=False)
        states, last = self.encoder(packed)
        memory = self.drop(nn.utils.rnn.pad_packed_sequence(states, batch_first=True)[0])
        keys = self.key(memory)
        state = torch.tanh(self.bridge(torch.cat(tuple(last), dim=-1)))
        outputs = []
        for token in fed.unbind(1):
            logits = self.vector(torch.tanh(self.query(state)[:, None] + keys))[..., 0]
            context = (logits.masked_fill(hidden, -torch.inf).softmax(-1)[:, None] @ memory)[:, 0]
            state = self.cell(torch.cat([token, context], dim=-1), state)
            outputs.append(torch.cat([state, context, token], dim=-1))
        return functional.linear(self.drop(torch.tanh(self.readout(torch.stack(outputs, 1)))), self.embedding.weight)


class Trainer:
    """Fused AdamW on batches of sentences of nearly one length, each padded only to its own longest."""

    def __init__(self, config: Config, vocab_size: int, pairs: Sequence[Any], device: str, *, compiled: bool):
        torch.manual_seed(0)
        self.model = (Bahdanau if config.model.is_recurrent else Transformer)(config, vocab_size).to(device)
        self._settings = config.training
        self._device = device
        self._optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3, fused=True)
        self._loss = torch.compile(self._batch_loss, dynamic=True) if compiled else self._batch_loss
        self._batches = _batches(pairs, config.training.batch_tokens)

    def take_steps(self, count: int) -> int:
        """Trains on `count` batches, and returns their number of real target tokens."""
        tokens = 0
        for source, target in itertools.islice(self._batches, count):
            loss = self._loss(source.to(self._device), target.to(self._device))
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), self._settings.clip_norm, foreach=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            tokens += int((target != PAD).sum())
        if not loss.isfinite():
            raise FloatingPointError("the peer's loss is not finite")
        return tokens

    def _batch_loss(self, source: Tensor, target: Tensor) -> Tensor:
        logits = self.model(source, functional.pad(target[:, :-1], (1, 0))).flatten(0, 1)
        smoothing = float(self._settings.label_smoothing or 0)
        return functional.cross_entropy(logits, target.flatten(), ignore_index=PAD, label_smoothing=smoothing)


def _embedding(vocab_size: int, size: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.randn(vocab_size, size) * size**-0.5, freeze=False)


def _batches(pairs: Sequence[Any], batch_tokens: int) -> Iterator[list[Tensor]]:
    groups: list[list[Any]] = [[]]
    for pair in sorted(pairs, key=lambda pair: (max(map(len, pair)), len(pair[1]), len(pair[0]))):
        if (len(groups[-1]) + 1) * max(map(len, pair)) > batch_tokens:
            groups.append([])
        groups[-1].append(pair)
    for index in itertools.cycle(np.random.default_rng(0).permutation(len(groups))):
        sides = zip(*groups[index], strict=True)
        yield [nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in side], batch_first=True) for side in sides]
