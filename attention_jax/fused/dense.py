"""The dense back end: score, normalize and mix on the whole matrix. It is the fastest for short inputs."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax import composition, masks, normalizers, scorers
from attention_jax.conventions import Scorer, repeat_heads
from attention_jax.fused.problem import Problem
from attention_jax.fused.row_sums import Detail, Exponentials, Measured
from attention_jax.numerics import lowest_for_empty
from attention_jax.products import batched_product


@jax.jit(static_argnames="detail")
def attend(problem: Problem, detail: Detail) -> tuple[Array, Measured]:
    shape = problem.logits_shape
    limits = problem.within_limits(jnp.arange(shape[2]), jnp.arange(shape[3]))
    bias, mask = composition.resolve_visibility(shape, problem.bias, masks.combine(problem.mask, limits))
    query, key, value = problem.query, problem.key, problem.value
    if problem.guard and problem.may_hide_positions:
        query, key, value = composition.zero_unseen(query, key, value, mask)
    # With a head size of 1 the product is a multiplication, which needs the care that `minus_top` takes.
    is_plain = bias is None and problem.soft_cap is None and problem.sink_logits is None and query.shape[-1] > 1
    if is_plain and not detail and query.dtype == key.dtype == value.dtype == problem.dtype:
        return _plain(query * problem.scale, key, value, mask), Measured()
    scorer: Scorer = functools.partial(scorers.scaled_dot, scale=problem.scale)
    if problem.soft_cap is not None:
        scorer = scorers.soft_capped(scorer, cap=problem.soft_cap)
    logits = composition.biased_logits(query, key, scorer, bias)
    logits = logits if mask is None else jnp.where(mask, logits, -jnp.inf)
    if problem.sink_logits is None:
        weights = normalizers.softmax(logits)
    else:
        weights = normalizers.softmax_with_sink(logits, sink_logit=problem.sink_logits[:, None, None])
    measured = Measured.of(logits, Exponentials.of(logits), detail) if detail else Measured()
    return composition.mix(weights, value), measured


def _plain(query: Array, key: Array, value: Array, mask: Array | None) -> Array:
    """Scaling the queries and dividing the output leaves one pass over the logits, which XLA fuses into a product."""
    logits = scorers.dot(query, key)
    logits = logits if mask is None else jnp.where(mask, logits, -jnp.inf)
    top = jnp.max(jax.lax.stop_gradient(logits), axis=-1, keepdims=True, initial=-jnp.inf)
    exponentials = jnp.exp(logits - lowest_for_empty(top))
    mixed = batched_product(exponentials, repeat_heads(value, query.shape[2]).swapaxes(1, 2), logits.dtype)
    # A row's top key weighs 1, so only an empty row has a total under a half.
    return (mixed / jnp.maximum(jnp.sum(exponentials, axis=-1, keepdims=True), 0.5)).swapaxes(1, 2)
