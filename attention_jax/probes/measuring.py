"""Attending as a layer asks, while measuring its rows forward, or forward and backward.

A backward pass can hand values out only as gradients. So a dummy input goes in, and a custom rule returns the
measurements as its gradient: the norms of each row for a `listener`, and their tally for a `tap`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._core import meshes
from attention_jax._core.numerics import safe_norm
from attention_jax.fused import dispatch
from attention_jax.fused.problem import Problem
from attention_jax.nn.request import Request, attend_densely
from attention_jax.stats import tally
from attention_jax.stats.reducers import sum_by_head
from attention_jax.stats.rows import RowGradients, Rows, centered_norm


def attend_and_tally(query: Array, key: Array, value: Array, request: Request) -> tuple[Array, Array]:
    """The output, and the tally of the forward statistics."""
    if (problem := _blockwise_problem(query, key, value, request)) is not None:
        name = "blockwise_jvp" if request.implementation == "blockwise_jvp" else "blockwise"
        output, rows = dispatch.solve_with_rows(problem, name)
        return output, tally.of(_for_tally(rows, request))
    measured = []

    def normalizer(logits: Array, mask: Array | None) -> Array:
        measured.append(_rows_of(logits, mask, request))
        return request.normalizer(logits, mask)

    output, _ = attend_densely(query, key, value, dataclasses.replace(request, normalizer=normalizer))
    return output, tally.of(measured[0])


def attend_with_tap(query: Array, key: Array, value: Array, request: Request, tap: Array) -> Array:
    """The output. The gradient of `tap` [N, width] is the tally of all statistics."""
    if (problem := _blockwise_problem(query, key, value, request)) is not None:

        def blockwise(listener: RowGradients) -> tuple[Array, Rows]:
            output, rows = dispatch.solve_with_rows(dataclasses.replace(problem, listener=listener), "blockwise")
            return output, _for_tally(rows, request)

        by_row = jnp.sum(query, axis=-1).swapaxes(-1, -2)
        return _tapped(blockwise, tap, by_row, inputs=(problem, request.is_real))

    def normalizer(logits: Array, mask: Array | None) -> Array:
        rows = _rows_of(logits, mask, request)
        visible = jnp.ones_like(logits, bool) if mask is None else jnp.broadcast_to(mask, logits.shape)

        def normalize(listener: RowGradients) -> tuple[Array, Rows]:
            tapped_logits = _listen(meshes.varying_like(logits, listener), listener.logits, None)
            weights = request.normalizer(tapped_logits, mask)
            return _listen(weights, listener.weights, visible), rows

        return _tapped(normalize, tap, rows.entropy, inputs=rows)

    return attend_densely(query, key, value, dataclasses.replace(request, normalizer=normalizer)).output


def check_heads(path: str, query: Array, heads: int) -> None:
    if query.shape[-2] != heads:
        raise ValueError(
            f"{path} has {heads} heads but attends with {query.shape[-2]}; "
            "if shard_map splits the heads, apply it outside the probe"
        )


def _blockwise_problem(query: Array, key: Array, value: Array, request: Request) -> Problem | None:
    """cuDNN shows nothing of its rows, so under a probe the size of the problem decides."""
    problem = request.fused_problem(query, key, value)
    if problem is None or 0 in problem.logits_shape:
        return None
    implementation = None if request.implementation == "cudnn" else request.implementation
    return None if dispatch.choose(problem, implementation) == "dense" else problem


def _rows_of(logits: Array, mask: Array | None, request: Request) -> Rows:
    """The Jacobian is that of the request's own normalizer, before any dropout."""
    # The -inf of hidden keys is no fault of the model's.
    with jax.debug_infs(False):
        return _for_tally(Rows.from_logits(logits, mask, request.normalizer), request)


def _for_tally(rows: Rows, request: Request) -> Rows:
    return jax.tree.map(lambda x: x.astype(jnp.float32), jax.lax.stop_gradient(rows)).without_padding(request.is_real)


def _tapped(run: Callable[[RowGradients], tuple[Array, Rows]], tap: Array, by_row: Array, *, inputs: Any) -> Array:
    """The result of `run(listener)`. Going backward, its rows and the listener's norms meet in one tally."""
    # Each dummy must be mapped and sharded as the rows are, or their measurements would be summed on the way back.
    blank = jnp.zeros_like(by_row, jnp.float32) + meshes.zero_like_all(inputs)
    relay, listener = _collect(tap + sum_by_head(blank)[:, None], blank)
    result, rows = run(listener)
    return _hand_back(result, jax.tree.map(lambda x: x + blank, rows), relay)


@jax.custom_vjp
def _collect(tap: Array, blank: Array) -> tuple[Rows, RowGradients]:
    return Rows(*[blank] * len(Rows._fields)), RowGradients(blank, blank)


@jax.custom_vjp
def _hand_back(result: Array, rows: Rows, relay: Rows) -> Array:
    return result


@jax.custom_vjp
def _listen(x: Array, listener: Array, centered_over: Array | None) -> Array:
    return x


def _listen_backward(centered_over: Array | None, at_x: Array) -> tuple[Array, Array, None]:
    norms = safe_norm(at_x) if centered_over is None else centered_norm(at_x, centered_over)
    return at_x, norms.astype(jnp.float32), None


_collect.defvjp(lambda tap, blank: (_collect(tap, blank), None), lambda _, measured: (tally.of(*measured), None))
_hand_back.defvjp(lambda result, rows, relay: (result, rows), lambda rows, at_result: (at_result, None, rows))
_listen.defvjp(lambda x, listener, centered_over: (x, centered_over), _listen_backward)
