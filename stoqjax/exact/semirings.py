"""The arithmetic of one step, on NumPy or JAX arrays.

Operands are `left[batch, summed, rows]` and `right[batch, columns, summed]`. Every tensor has a
peak, its largest entry, and a step divides by the peaks of both operands, so nothing overflows.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from stoqjax.arrays import Array

# Room for the growth of a sum beyond its largest term.
UNDERFLOW_MARGIN = 2.0**20


@dataclass(frozen=True)
class Logarithms:
    """Entries are log-weights. Right for any energies, at one exponential a multiplication."""

    xp: Any
    zero: ClassVar[float] = -np.inf
    one: ClassVar[float] = 0.0

    def from_log(self, log_weights: Array) -> Array:
        return log_weights

    def to_log(self, entries: Array) -> Array:
        return entries

    def divide(self, entries: Array, peak: Array, other_peak: Array) -> Array:
        return entries - self._finite(peak + other_peak)

    def relative_weights(self, entries: Array, peak: Array) -> Array:
        return self.xp.exp(entries - self._finite(peak))

    def contract(self, left: Array, right: Array) -> Array:
        terms = left[:, None] + right[..., None]
        if left.shape[1] == 1:
            return terms[:, :, 0]
        largest = self._finite(terms.max(axis=2))
        return _log(self.xp, self.xp.exp(terms - largest[:, :, None]).sum(axis=2)) + largest

    def seed(self, probabilities: Array, total: Array, peak: Array) -> Array:
        """The first backward message. In logarithms, messages are the entries' probabilities."""
        return probabilities

    def split(
        self, left: Array, right: Array, out: Array, message: Array, peaks: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        """The messages to both operands, from the message to their product."""
        out = self._finite(out).reshape(message.shape)
        joint = (
            self.xp.exp(left[:, None] + right[..., None] - out[:, :, None]) * message[:, :, None]
        )
        return joint.sum(axis=1), joint.sum(axis=3)

    def probabilities(self, entries: Array, message: Array) -> Array:
        return message

    def odds(self, left: Array, right: Array) -> Array:
        """Weights along axis 0, each column up to a constant."""
        terms = left + right
        return self.xp.exp(terms - self._finite(terms.max(axis=0, keepdims=True)))

    def choose(self, left: Array, right: Array, uniforms: Array) -> list[Array]:
        """The bits, highest first, of an index drawn along axis 0. Never one of weight 0."""
        weights = self.odds(left, right)
        target, bits = uniforms * weights.sum(axis=0), []
        while len(weights) > 1:
            lower, upper = weights[: len(weights) // 2], weights[len(weights) // 2 :]
            below = lower.sum(axis=0)
            bit = (target >= below) & (upper.sum(axis=0) > 0)
            target = target - bit * below
            # Multiplying is exact here, and NumPy's `where` is slow on random conditions.
            chosen = bit[None].astype(weights.dtype)
            weights = upper * chosen + lower * (1 - chosen)
            bits.append(bit)
        return bits

    def _finite(self, entries: Array) -> Array:
        return self.xp.where(entries > -np.inf, entries, 0.0)


@dataclass(frozen=True)
class Maxima(Logarithms):
    """Log-weights with the largest term in place of each sum, for a most likely state."""

    def contract(self, left: Array, right: Array) -> Array:
        return (left[:, None] + right[..., None]).max(axis=2)

    def odds(self, left: Array, right: Array) -> Array:
        terms = left + right
        return (self.xp.arange(len(terms))[:, None] == terms.argmax(axis=0)[None]).astype(float)


@dataclass(frozen=True)
class Weights(Logarithms):
    """Entries are weights, and steps are matrix products. Right only if `is_safe`."""

    zero: ClassVar[float] = 0.0
    one: ClassVar[float] = 1.0

    def from_log(self, log_weights: Array) -> Array:
        return self.xp.exp(log_weights)

    def to_log(self, entries: Array) -> Array:
        return _log(self.xp, entries)

    def divide(self, entries: Array, peak: Array, other_peak: Array) -> Array:
        scale = peak * other_peak
        return entries * (1 / (scale + (scale == 0)))

    def relative_weights(self, entries: Array, peak: Array) -> Array:
        return self.divide(entries, peak, 1.0)

    def contract(self, left: Array, right: Array, like: Array = None) -> Array:
        """`like` is an array whose order in memory would suit the result."""
        return right * left if left.shape[1] == 1 else right @ left

    def seed(self, probabilities: Array, total: Array, peak: Array) -> Array:
        """In weights, messages are the derivatives of log Z.

        Those of forbidden entries can overflow, which shows as NaN in the probabilities.
        """
        return self.divide((probabilities > 0) / total, peak, 1.0)

    def split(
        self, left: Array, right: Array, out: Array, message: Array, peaks: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        to_left = self.contract(message, right.swapaxes(1, 2), like=left)
        return to_left, self.divide(self.contract(left.swapaxes(1, 2), message), *peaks)

    def probabilities(self, entries: Array, message: Array) -> Array:
        return entries * message

    def odds(self, left: Array, right: Array) -> Array:
        return left * right

    def floor(self, entries: Array) -> Array:
        """The smallest positive entry."""
        if self.xp is np and (lowest := entries.min()) > 0:
            return lowest
        return self.xp.where(entries > 0, entries, np.inf).min()

    def leaf_floors(self, log_weights: Array) -> Array:
        """Taken before exponentiating, which would make a tiny weight look forbidden."""
        return self.xp.exp(self.xp.where(log_weights > -np.inf, log_weights, 0.0).min(axis=1))

    def is_safe(self, peaks: Array, floors: Array, operands: np.ndarray) -> Array:
        """Whether no product of two positive entries can have underflowed, in any step."""
        spans = floors / self.xp.where(peaks > 0, self.xp.maximum(peaks, 1.0), 1.0)
        spans = self.xp.minimum(spans, 1.0)
        return (spans[operands].prod(axis=1) >= UNDERFLOW_MARGIN * np.finfo(peaks.dtype).tiny).all()


def _log(xp: Any, weights: Array) -> Array:
    """A logarithm whose derivative stays finite at weight 0."""
    return xp.where(weights > 0, xp.log(xp.where(weights > 0, weights, 1.0)), -np.inf)
