"""The settings of rotary positions, as a function that an attention layer can hold."""

import dataclasses
import math

import numpy as np
from jax import Array

from attention_jax import positions as position_encodings


@dataclasses.dataclass(frozen=True)
class Rotation:
    """Rotates queries or keys by their positions. Equal settings compare equal, so their models share a compilation.

    Attributes:
        base: As in `positions.rotary`.
        fraction: As in `positions.rotary`.
        stretch: Multiplies the wavelengths.
        ramp: Two wavelengths. Those under the first are not stretched, and those over the second are stretched in
            full. Between them, the share that is stretched is linear in the frequency.
    """

    base: float
    fraction: float
    stretch: float
    ramp: tuple[float, float] | None

    def __call__(self, heads: Array, positions: Array) -> Array:
        size = position_encodings.rotated_size(heads.shape[-1], self.fraction)
        frequencies = position_encodings.pair_frequencies(size, self.base)
        kept = np.zeros_like(frequencies)
        if self.ramp is not None:
            fast, slow = (2 * math.pi / wavelength for wavelength in self.ramp)
            kept = np.clip((frequencies - slow) / (fast - slow), 0, 1)
        return position_encodings.rotate(heads, positions, frequencies * (kept + (1 - kept) / self.stretch))
