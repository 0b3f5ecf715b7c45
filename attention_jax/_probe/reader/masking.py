"""Works out which keys a model hides from a softmax, and which are sinks.

The logits alone do not tell. A mask of -1e4 that is scaled afterwards is less extreme than the real logits of a
saturated head. So each operand that joins the scores on their way to the softmax is looked at where it joins.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attention_jax._probe.reader import softmaxes
from attention_jax._probe.reader.nodes import MOVING, Node, Value
from attention_jax._probe.reader.roles import ScoreStep
from attention_jax._probe.reader.softmaxes import Softmax
from attention_jax._probe.visibility import HIDING_BIAS

# A value at most this hides its key too, if it replaces the score or is the only value besides 0 in its bias.
_HIDING_FILL = -100.0
_REARRANGING = MOVING | {"slice", "rev", "concatenate"}
# The operands that each watched node was given.
Seen = Mapping[Node, Sequence[Array]]


class Masking(NamedTuple):
    """The way from a site's scores to its logits.

    Attributes:
        scores: The values on that way.
        watched: The nodes on it whose operands `visible` needs.
        real_keys: Which columns of the logits are keys. Any other is a sink.
    """

    softmax: Softmax
    scores: frozenset[Value]
    watched: frozenset[Node]
    real_keys: slice

    @classmethod
    def of(cls, softmax: Softmax, scorings: list[ScoreStep], last: Node) -> "Masking":
        """`last` is the node at which the mask will be asked for."""
        # Besides the main product, scores may come from others of the data, such as one for a cache.
        products = scorings[:1] + [x for x in scorings if x.query.value.is_computed and x.key.value.has_data]
        scores = {softmax.logits.value} | {use.value for scoring in products for use, _ in scoring.path}
        nodes = {value.node for value in scores if value.node is not None and value.node.is_within_reach_of(last)}
        nodes = {node for node in nodes if node.name in _REARRANGING or (len(node.inputs) > 1 and node.name != "copy")}
        nodes |= {use.node for use in (softmax.logits, softmax.mask, softmax.sink) if use is not None}
        return cls(softmax, frozenset(scores), frozenset(nodes | {softmax.exp}), _real_keys(softmax, scores))

    def visible(self, seen: Seen) -> Array:
        """Returns which of the logits the model lets count, in their shape."""
        logits = seen[self.softmax.logits.node][self.softmax.logits.operand]
        visible = logits != -jnp.inf

        @functools.cache
        def hidden_in(value: Value) -> Array | None:
            node = value.node
            if node is None or node.name in ("dot_general", "reduce_sum"):
                return None
            inherited = [hidden_in(x) if x in self.scores else None for x in node.inputs]
            if node not in self.watched:
                is_whole = all(x.shape == value.shape for x in node.inputs) and len(node.inputs) == 1
                return inherited[0] if is_whole else None
            return self._hidden_after(node, seen[node], inherited)

        if (hidden := hidden_in(self.softmax.logits.value)) is not None:
            visible &= ~hidden
        if (mask := self.softmax.mask) is not None:
            visible &= seen[mask.node][mask.operand] != 0
        if any(map(self._is_opaque, self.scores)):
            visible &= ~(logits <= HIDING_BIAS)
        return visible

    def shift(self, seen: Seen) -> Array | None:
        """Returns what was subtracted from each row before it was masked, if its maximum was, in the logits' rank."""
        shape = self.softmax.logits.value.shape
        nodes = [x.node for x in self.scores if x.node in self.watched and x.made_by == "sub" and x.shape == shape]
        shifts = [node for node in nodes if node and softmaxes.is_row_maximum(node.inputs[1], self.softmax.key_axes)]
        return seen[shifts[0]][1] if len(shifts) == 1 else None

    def _is_opaque(self, scores: Value) -> bool:
        """Whether a mask here shows only by its depth: in a `remat` or a `cond` of its own, or by `.at[].set`."""
        node = scores.node
        if node is None:
            return False
        is_branch = node.eqn.primitive.name == "cond"
        return (
            is_branch
            or node.name.startswith(("scatter", "dynamic_update"))
            or not node.is_within_reach_of(self.softmax.exp)
        )

    def _hidden_after(self, node: Node, operands: Sequence[Array], inherited: list[Array | None]) -> Array | None:
        if node.name in _REARRANGING:
            if all(x is None for x in inherited):
                return None
            whole = [
                jnp.zeros_like(x, bool) | (False if y is None else y) for x, y in zip(operands, inherited, strict=True)
            ]
            return node.eqn.primitive.bind(*whole, **node.params)
        joining = [
            None if value in self.scores else jnp.asarray(x) for value, x in zip(node.inputs, operands, strict=True)
        ]
        if node.name == "select_n":
            cases = [x if fill is None else fill <= _HIDING_FILL for x, fill in zip(inherited, joining, strict=True)][
                1:
            ]
            zeros = jnp.zeros_like(operands[1], bool)
            return jax.lax.select_n(operands[0], *(zeros if case is None else zeros | case for case in cases))
        parts = [x for x in inherited if x is not None]
        if node.name in ("add", "add_any", "min"):
            parts += [_hides(bias) for bias in joining if bias is not None]
        elif node.name == "sub" and joining[1] is not None:
            parts.append(_hides(-joining[1]))
        is_elementwise = all(jnp.ndim(x) in (0, len(node.outputs[0].shape)) for x in operands) and node.name != "pad"
        return (
            functools.reduce(jnp.logical_or, parts)
            if parts and is_elementwise
            else _padded(node, inherited[0], operands)
        )


def _hides(bias: Array) -> Array:
    lowest = jnp.min(bias, initial=0)
    is_two_valued = jnp.all((bias == 0) | (bias == lowest))
    return bias <= jnp.where(is_two_valued, _HIDING_FILL, HIDING_BIAS)


def _padded(node: Node, hidden: Array | None, operands: Sequence[Array]) -> Array | None:
    if node.name != "pad":
        return None
    whole = jnp.zeros_like(operands[0], bool) | (False if hidden is None else hidden)
    return jax.lax.pad(whole, operands[1] <= _HIDING_FILL, node.params["padding_config"])


def _real_keys(softmax: Softmax, scores: set[Value]) -> slice:
    """Finds a column that was joined to the scores at either end."""
    shape = softmax.logits.value.shape
    axis = max(softmax.key_axes)
    for node in (value.node for value in scores if value.shape == shape and len(softmax.key_axes) == 1):
        if node is not None and node.name == "concatenate" and node.params["dimension"] == axis:
            first, last = (x not in scores and x.shape[axis] == 1 for x in (node.inputs[0], node.inputs[-1]))
            return slice(int(first), shape[axis] - last)
        if node is not None and node.name == "pad" and node.inputs[1].literal == 0:
            before, after, _ = node.params["padding_config"][axis]
            return slice(max(before, 0), shape[axis] - max(after, 0))
    return slice(None)
