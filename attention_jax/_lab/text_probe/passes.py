"""The forward and backward pass over one batch. No parameter's gradient is computed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from attention_jax._core.call import AttentionCall, CallResult
from attention_jax._core.stats.rows import RowGradients, Rows
from attention_jax._lab.text_probe import attending
from attention_jax._lab.text_probe.attending import MeasuredRows
from attention_jax._lab.text_probe.examples import NO_LABEL
from attention_jax._lab.text_probe.losses import loss_and_gradient
from attention_jax._lab.text_probe.packing import LabelledBatch
from attention_jax._lab.text_probe.stepping import Stepper
from attention_jax._models.families.rnn import RecurrentModel
from attention_jax._probe import listening, sites
from attention_jax.models import ModelConfig, SequenceModel
from attention_jax.nn import Sequences

# Running each block twice takes about 1.5 times as long, so it is done only to keep the activations under this size.
_MOST_SAVED_BYTES = 1.2e9


class PassResult(NamedTuple):
    """What one batch showed. A forward pass alone has no gradients, and a loss of 0 over 0 tokens."""

    measured: dict[str, MeasuredRows]
    gradients: dict[str, RowGradients]
    loss: float
    predicted: int


def run(
    model: SequenceModel, batch: LabelledBatch, advance: Callable[[int], object], *, is_backward: bool
) -> PassResult:
    """Measures a batch. The calls of `advance` add up to its size, and follow the blocks as they finish."""
    config = model.config
    predicted = int(np.sum(batch.labels != NO_LABEL))
    if config.is_recurrent:
        measured, gradients, loss = _recurrent_passes(model, batch.source, batch.inputs, batch.labels)
        result = PassResult({"cross_attention": measured}, {"cross_attention": gradients}, float(loss), predicted)
        advance(batch.size)
        return result
    steps = (config.encoder_layers + config.decoder_layers) * (1 + is_backward)
    shares = iter(np.diff(np.arange(steps + 1) * batch.size // steps).tolist())

    def tick(x: Array) -> Array:
        jax.block_until_ready(x)
        advance(next(shares))
        return x

    if not is_backward:
        _, by_site = Stepper(attending.attend, before_block=tick).features(model, batch.source, batch.inputs)
        return PassResult(by_site, {}, 0.0, 0)
    recompute = _saved_bytes(config, batch.labels.size) > _MOST_SAVED_BYTES

    def forward(listeners: dict[str, RowGradients], anchor: Array) -> tuple[Array, dict[str, MeasuredRows]]:
        stepper = Stepper(attending.attend, listeners, recompute, lambda x: _ticked(tick, x, anchor))
        return stepper.features(model, batch.source, batch.inputs)

    zeros = jnp.zeros((len(batch.labels), config.num_heads, batch.labels.shape[1]), jnp.float32)
    listeners = dict.fromkeys(sites.find_sites(model), RowGradients(zeros, zeros))
    features, pull_back, by_site = jax.vjp(forward, listeners, zeros, has_aux=True)
    loss, at_features = loss_and_gradient(model, features, batch.labels)
    return PassResult(by_site, pull_back(at_features)[0], float(loss), predicted)


def _saved_bytes(config: ModelConfig, tokens: int) -> int:
    """Estimates what the blocks keep for the backward pass. Cross-attention counts as a block of its own."""
    blocks = config.encoder_layers + config.decoder_layers * (1 if config.is_decoder_only else 2)
    return 4 * tokens * blocks * (12 * config.width + 6 * config.mlp_dim)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _ticked(tick: Callable[[Array], Array], x: Array, anchor: Array) -> Array:
    """Passes `x` through `tick`, and later its gradient.

    `anchor` is differentiated. The first block's input then has a gradient too, so it needs no programs of its own.
    """
    return tick(x)


_ticked.defvjp(lambda tick, x, anchor: (tick(x), None), lambda tick, _, gradient: (tick(gradient), None))


@jax.jit
def _recurrent_passes(
    model: Any, source: Sequences, inputs: Sequences, labels: Array
) -> tuple[MeasuredRows, RowGradients, Array]:
    """The decoder attends inside a scan, so its rows come out as the gradients of dummies, as `listening` explains."""
    batch, length = labels.shape

    def forward(dummies: tuple[MeasuredRows, RowGradients]) -> Array:
        def handler(call: AttentionCall) -> CallResult:
            caller: Any = call.caller
            # Padding has position 0, so it reports to an extra column in its place.
            column = jnp.where(caller.is_real, caller.positions, length)[:, None]
            rows_dummy, listener = jax.tree.map(lambda x: jnp.take_along_axis(x, column, axis=-1), dummies)
            attend = jax.checkpoint(lambda: listening.report_rows(*attending.attend(call, listener), rows_dummy))
            return CallResult(attend())

        return sites.intercept(RecurrentModel.features, handler)(nnx.clone(model), source, inputs)

    zeros = jnp.zeros((batch, model.config.num_heads, length + 1), jnp.float32)
    dummies = (MeasuredRows(Rows(*[zeros] * len(Rows._fields)), zeros), RowGradients(zeros, zeros))
    features, pull_back = jax.vjp(forward, dummies)
    loss, at_features = loss_and_gradient(model, features, labels)
    measured, gradients = jax.tree.map(lambda x: x[..., :length], pull_back(at_features)[0])
    return measured, gradients, loss
