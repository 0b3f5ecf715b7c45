"""Attending as a layer asks, while measuring its rows forward, or forward and backward.

A backward pass can return values only as gradients. So a measurement has a dummy input, which changes no result, and
a custom rule returns the measurement as that dummy's gradient. There are three dummies:

- the gradient of `listener` is the norm of each row's gradient, at the weights and at the logits;
- the gradient of `rows_dummy` is each row's forward statistics, saved from the forward pass;
- the gradient of `tally_dummy` is the tally of those two. It is the only one that leaves this module.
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
    """Returns the output, and the tally of the forward statistics."""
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


def attend_and_tally_backward(query: Array, key: Array, value: Array, request: Request, tally_dummy: Array) -> Array:
    """Returns the output. The gradient of `tally_dummy` [N, width] is the tally of all statistics."""
    if (problem := _blockwise_problem(query, key, value, request)) is not None:

        def blockwise(listener: RowGradients) -> tuple[Array, Rows]:
            output, rows = dispatch.solve_with_rows(dataclasses.replace(problem, listener=listener), "blockwise")
            return output, _for_tally(rows, request)

        by_row = jnp.sum(query, axis=-1).swapaxes(-1, -2)
        return _run_with_dummies(blockwise, tally_dummy, by_row, inputs=(problem, request.is_real))

    def normalizer(logits: Array, mask: Array | None) -> Array:
        rows = _rows_of(logits, mask, request)
        visible = jnp.ones_like(logits, bool) if mask is None else jnp.broadcast_to(mask, logits.shape)

        def normalize(listener: RowGradients) -> tuple[Array, Rows]:
            measured_logits = _report_gradient_norm(meshes.varying_like(logits, listener), listener.logits, None)
            weights = request.normalizer(measured_logits, mask)
            return _report_gradient_norm(weights, listener.weights, visible), rows

        return _run_with_dummies(normalize, tally_dummy, rows.entropy, inputs=rows)

    return attend_densely(query, key, value, dataclasses.replace(request, normalizer=normalizer)).output


def check_heads(path: str, query: Array, heads: int) -> None:
    if query.shape[-2] != heads:
        raise ValueError(
            f"{path} has {heads} heads but attends with {query.shape[-2]}; "
            "if shard_map splits the heads, apply it outside the probe"
        )


def _blockwise_problem(query: Array, key: Array, value: Array, request: Request) -> Problem | None:
    """Returns the call as a problem for the blockwise back end, or None if it is to be measured densely.

    cuDNN reports nothing about its rows, so a request for it is treated as a request for no particular back end.
    """
    problem = request.fused_problem(query, key, value)
    if problem is None or 0 in problem.logits_shape:
        return None
    implementation = None if request.implementation == "cudnn" else request.implementation
    return None if dispatch.choose(problem, implementation) == "dense" else problem


def _rows_of(logits: Array, mask: Array | None, request: Request) -> Rows:
    """Measures each row. The Jacobian is that of the request's own normalizer, before any dropout."""
    # `debug_infs` must not report the -inf that hides a key, since the model did not produce it.
    with jax.debug_infs(False):
        return _for_tally(Rows.from_logits(logits, mask, request.normalizer), request)


def _for_tally(rows: Rows, request: Request) -> Rows:
    return jax.tree.map(lambda x: x.astype(jnp.float32), jax.lax.stop_gradient(rows)).without_padding(request.is_real)


def _run_with_dummies(
    run: Callable[[RowGradients], tuple[Array, Rows]], tally_dummy: Array, by_row: Array, *, inputs: Any
) -> Array:
    """Returns the result of `run(listener)`, and makes the gradient of `tally_dummy` the tally of its rows.

    `by_row` is any array with an entry for each row, and `inputs` is all that the rows are computed from.
    """
    # Each dummy must be mapped and sharded as the rows are, or their measurements would be summed on the way back.
    zeros = meshes.zeros_like(by_row, jnp.float32) + meshes.zero_like_all(inputs)
    rows_dummy, listener = _make_row_dummies(tally_dummy + sum_by_head(zeros)[:, None], zeros)
    result, rows = run(listener)
    return _report_rows(result, jax.tree.map(lambda x: x + zeros, rows), rows_dummy)


@jax.custom_vjp
def _make_row_dummies(tally_dummy: Array, zeros: Array) -> tuple[Rows, RowGradients]:
    """Returns `rows_dummy` and `listener`. Going backward, it tallies their gradients as that of `tally_dummy`."""
    return Rows(*[zeros] * len(Rows._fields)), RowGradients(zeros, zeros)


_make_row_dummies.defvjp(
    lambda tally_dummy, zeros: (_make_row_dummies(tally_dummy, zeros), None),
    lambda _, measured: (tally.of(*measured), None),
)


@jax.custom_vjp
def _report_rows(result: Array, rows: Rows, rows_dummy: Rows) -> Array:
    """Returns `result` unchanged. Going backward, it gives `rows` as the gradient of `rows_dummy`."""
    return result


# The forward rule calls the function again, so that the rows also reach a derivative taken around another one.
_report_rows.defvjp(
    lambda result, rows, rows_dummy: (_report_rows(result, rows, rows_dummy), rows),
    lambda rows, at_result: (at_result, None, rows),
)


@jax.custom_vjp
def _report_gradient_norm(x: Array, listener: Array, centered_over: Array | None) -> Array:
    """Returns `x` unchanged. Going backward, it gives the norm of each row's gradient as the gradient of `listener`.

    With the mask `centered_over`, the norm is that of a row's visible entries, less their mean.
    """
    return x


def _report_gradient_norm_backward(centered_over: Array | None, at_x: Array) -> tuple[Array, Array, None]:
    norms = safe_norm(at_x) if centered_over is None else centered_norm(at_x, centered_over)
    return at_x, norms.astype(jnp.float32), None


_report_gradient_norm.defvjp(lambda x, listener, centered_over: (x, centered_over), _report_gradient_norm_backward)
