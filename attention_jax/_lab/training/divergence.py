"""Finding and describing where a run stopped being finite."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from attention_jax._lab.training.step import Examination
from attention_jax._models.families.sequence_model import named_leaves
from attention_jax._probe.names import in_layer_order
from attention_jax.decoding import LanguageModel, Translator
from attention_jax.models import SequenceModel


class Diverged(FloatingPointError):
    """Training stopped because the loss or its gradient was not finite.

    Args:
        message: Where it began: in which parameter, pass, layer and heads.
        step: The step at which it happened.
        translator: The model with the parameters from just before that step.
    """

    def __init__(self, message: str, step: int, translator: Translator | LanguageModel):
        super().__init__(message)
        self.step = step
        self.translator = translator


def first_failure(examinations: Iterable[Examination]) -> Examination:
    """Returns the first examination whose loss or gradient is not finite, or else the last one."""
    for examination in examinations:
        if not np.isfinite([examination.loss, examination.gradient_norm]).all():
            break
    return examination


def describe_origin(model: SequenceModel, failure: Examination) -> str:
    """Says where the values stopped being finite: in a parameter, or in which pass and at which attention layer."""
    parameters = named_leaves(model)
    broken = [name for name in in_layer_order(parameters) if not np.isfinite(parameters[name]).all()]
    clauses = []
    if broken:
        others = f", nor are {len(broken) - 1} more" if len(broken) > 1 else ""
        clauses.append(f"the parameter {broken[0]} is not finite{others}")
    clauses.append(_in_which_layer(failure))
    if failure.attention:
        clauses.append(_largest_logit(failure.attention))
    return "; ".join(clauses)


def _in_which_layer(failure: Examination) -> str:
    attention = failure.attention
    sites = in_layer_order(attention)
    for index, site in enumerate(sites):
        if (shares := np.nan_to_num(attention[site]["nonfinite"])).any():
            after = f", after finite logits in {sites[index - 1]}" if index else ""
            return f"it first shows in the logits of {site}, {_in_which_heads(shares)}{after}"
    if not np.isfinite(failure.loss):
        return "it began in the forward pass" + (f", after the logits of {sites[-1]}" if sites else "")
    if np.isfinite(failure.gradient_norm):
        return "the probes repeated it with another rounding, and all was finite"
    for site in reversed(sites):
        if (shares := np.nan_to_num(attention[site]["nonfinite_gradient"])).any():
            return f"it began in the backward pass, and first shows at {site}, {_in_which_heads(shares)}"
    return "it began in the backward pass" + (", and shows at no attention layer" if sites else "")


def _in_which_heads(shares: np.ndarray) -> str:
    heads = np.flatnonzero(shares)
    named = "all heads" if len(heads) == len(shares) else f"head {', '.join(map(str, heads))}"
    return f"in {100 * shares[heads].mean():.3g}% of the rows of {named}"


def _largest_logit(attention: dict[str, Any]) -> str:
    finite = [(site, head) for site in attention for head in np.flatnonzero(attention[site]["finite_rows"])]
    if not finite:
        return "no head has a finite largest logit"
    site, head = max(finite, key=lambda place: attention[place[0]]["max_logit"][place[1]])
    logit = attention[site]["max_logit"][head]
    saturated = attention[site]["saturated"][head]
    return f"the largest logit in a finite row is {logit:.3g}, in head {head} of {site}, {saturated:.0%} saturated"
