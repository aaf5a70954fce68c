"""A number with its error bar."""

import math
from typing import Generic, TypeVar

import numpy as np
from flax import struct

from stoqjax.arrays import Array, is_traced
from stoqjax.storage import storable

# The longest array of estimates that prints in full.
_SHOWN = 8

_Value = TypeVar("_Value", bound=float | Array)


@storable
@struct.dataclass
class Estimate(Generic[_Value]):
    """`error` is one standard deviation, systematic error included. Both may be arrays."""

    value: _Value
    error: _Value

    @classmethod
    def shaped(cls, value: np.ndarray, error: np.ndarray, shape: tuple[int, ...]) -> "Estimate":
        """From flat arrays. An empty shape gives plain floats."""
        parts: list = [part.reshape(shape) if shape else part.item() for part in (value, error)]
        return cls(*parts)

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} +- {self.error:{spec}}" if spec else str(self)

    def __repr__(self) -> str:
        return f"Estimate({self})"

    def __str__(self) -> str:
        # `tree.map` and `jit` put other things than numbers here.
        if is_traced(self) or {np.asarray(x).dtype.kind for x in (self.value, self.error)} - {
            *"iuf"
        }:
            return f"{self.value} +- {self.error}"
        if np.ndim(self.value) or np.ndim(self.error):
            values, errors = np.broadcast_arrays(self.value, self.error)
            is_whole = values.ndim == 1 and values.size <= _SHOWN
            first = zip(values.flat[: _SHOWN if is_whole else 3], errors.flat, strict=False)
            listed = ", ".join(str(Estimate(*entry)) for entry in first)
            return f"[{listed}]" if is_whole else f"[{listed}, ...] of shape {values.shape}"
        value, error = float(self.value), float(self.error)
        if not (0 < error < math.inf and math.isfinite(value)):
            return f"{value:.12g} +- {error:g}"
        power = math.floor(math.log10(max(abs(value), error)))
        if not -5 < power < 10:
            return f"({Estimate(value / 10.0**power, error / 10.0**power)})e{power}"
        decimals = max(0, 1 - math.floor(math.log10(error)))
        return f"{value:.{decimals}f} +- {error:.{decimals}f}"
