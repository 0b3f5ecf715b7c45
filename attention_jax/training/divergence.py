"""Saying where a run stopped being finite."""

from pathlib import Path
from typing import Any

import numpy as np

from attention_jax.decoding import Translator


class Diverged(FloatingPointError):
    """The loss or the gradient was not finite at `step`. `translator` has the parameters from just before it."""

    def __init__(self, message: str, step: int, translator: Translator):
        super().__init__(message)
        self.step, self.translator = step, translator


def describe_divergence(step: int, attention: dict[str, Any], details: Path) -> str:
    """Names the layer with the largest logit. `attention` is the probes' statistics, all of which are in `details`."""
    message = f"the loss or its gradient is not finite at step {step}"
    if not attention:
        return message
    site = max(attention, key=lambda site: np.nan_to_num(attention[site]["max_logit"], nan=np.inf).max())
    worst = attention[site]
    return (
        f"{message}; {site} has a largest logit of {worst['max_logit'].max():.3g}, entropy "
        f"{worst['entropy'].mean():.3g} and {worst['saturated'].mean():.0%} saturated rows (all heads: {details})"
    )
