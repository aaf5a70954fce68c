"""The arithmetic of one step, on NumPy or JAX arrays.

Operands are `left[batch, summed, rows]` and `right[batch, columns, summed]`. A tensor's peak is its
largest entry, and a step divides by the peaks of both operands, so nothing overflows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

import jax
import numpy as np

from stoqjax.arrays import Array, Scalar
from stoqjax.exact.plan import Plan
from stoqjax.runtime.hardware import hardware

# Room for rescaling a product, and for the growth of its derivatives.
UNDERFLOW_MARGIN = 2.0**20
# NumPy holds the terms of a sum in pieces of about this many entries.
PIECE_ENTRIES = 2**17
# A card takes this many terms one by one sooner than it would ask whether it has to.
TERMS_WITHOUT_ASKING = 2**27

Pair: TypeAlias = tuple[Array, Array]
Flag: TypeAlias = Array | np.bool_


def _smallest_safe(dtype: Any) -> float:
    """A sum this large keeps its precision, even if a thousand of its terms have underflowed."""
    return 1024 * float(np.finfo(dtype).tiny) / float(np.finfo(dtype).eps)


@dataclass(frozen=True)
class Logarithms:
    """Entries are log-weights, and backward messages are their probabilities. Always right."""

    xp: ModuleType
    zero: ClassVar[float] = -np.inf
    one: ClassVar[float] = 0.0

    def from_log(self, log_weights: Array) -> Array:
        return log_weights

    def to_log(self, entries: Array) -> Array:
        return entries

    def divide(self, entries: Array, peak: Scalar, other_peak: Scalar) -> Array:
        return entries - self._finite(peak + other_peak)

    def relative_weights(self, entries: Array, peak: Array) -> Array:
        return self.xp.exp(self.relative_logs(entries, peak))

    def relative_logs(self, entries: Array, peak: Array) -> Array:
        return entries - self._finite(peak)

    def contract(self, left: Array, right: Array) -> Array:
        """A matrix product of rescaled rows and columns, or term by term if that underflows."""
        if left.shape[1] == 1:
            return left + right
        logs, (left_shift, right_shift) = self._shifted(left, right)
        sums = self.xp.exp(logs[1]) @ self.xp.exp(logs[0])

        def by_terms() -> Array:
            largest, log_sums = self._sums_by_terms(left, right)
            return log_sums + largest

        def by_product() -> Array:
            return self._log(sums) + left_shift + right_shift

        return self._if_accurate(self._log(sums.min()), logs, by_product, by_terms)

    def first_floors(self, plan: Plan, log_blocks: list[Array]) -> Array:
        """Each tensor's smallest positive weight, as far as it is known before running."""
        return self.xp.ones(len(plan.tree.layouts), log_blocks[0].dtype)

    def is_safe(self, peaks: Array, floors: Array, operands: np.ndarray) -> Flag:
        return np.True_

    def seed(self, probabilities: Array, weights: Array, peak: Array) -> Array:
        """The first backward message, which gives a result's relative `weights` these shares."""
        return probabilities

    def split(
        self, left: Array, right: Array, message: Array, peaks: tuple[Scalar, Scalar]
    ) -> Pair:
        """The messages to both operands, from the message to their product.

        The sums are taken again. The product holds only their logarithms, which are rounded too
        coarsely beside a large energy for the shares to add up to 1.
        """
        xp = self.xp
        if left.shape[1] == 1:
            return message.sum(axis=1, keepdims=True), message.sum(axis=2, keepdims=True)
        logs, _ = self._shifted(left, right)
        first, second = xp.exp(logs[0]), xp.exp(logs[1])
        log_sums = self._log(second @ first)

        def by_terms() -> Pair:
            largest, log_sums = self._sums_by_terms(left, right)
            ratio, to_left, to_right = message * xp.exp(-self._finite(log_sums)), [], []
            for terms in self._terms(left, right):
                joint = xp.exp(terms - largest[:, :, None]) * ratio[:, :, None]
                to_left.append(joint.sum(axis=1))
                to_right.append(joint.sum(axis=3))
            return xp.concatenate(to_left, axis=1), xp.concatenate(to_right, axis=2)

        def by_product() -> Pair:
            ratio = message * xp.exp(-self._finite(log_sums))
            return first * (second.swapaxes(1, 2) @ ratio), second * (ratio @ first.swapaxes(1, 2))

        return self._if_accurate(log_sums.min(), logs, by_product, by_terms)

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
            target = target - bit.astype(below.dtype) * below
            # Multiplying is exact here, and NumPy's `where` is slow on random conditions.
            chosen = bit[None].astype(weights.dtype)
            weights = upper * chosen + lower * (1 - chosen)
            bits.append(bit)
        return bits

    def _finite(self, entries: Scalar) -> Array:
        return self.xp.where(entries > -np.inf, entries, 0.0)

    def _log(self, weights: Array) -> Array:
        """A logarithm whose derivative stays finite at weight 0."""
        if self.xp is np:
            return np.log(weights)
        where = self.xp.where
        return where(weights > 0, self.xp.log(where(weights > 0, weights, 1.0)), -np.inf)

    def _shifted(self, left: Array, right: Array) -> tuple[Pair, Pair]:
        left_shift = self._finite(left.max(axis=1, keepdims=True))
        right_shift = self._finite(right.max(axis=2, keepdims=True))
        return (left - left_shift, right - right_shift), (left_shift, right_shift)

    def _if_accurate(self, least: Array, logs: Pair, then: Callable, otherwise: Callable) -> Any:
        """Whether the `least` log-sum is safe, or else no term at all can have underflowed."""
        n_terms = logs[0].size * logs[1].shape[1]
        if self.xp is not np and not hardware().is_cpu and n_terms <= TERMS_WITHOUT_ASKING:
            return otherwise()
        limit = float(np.log(_smallest_safe(logs[0].dtype)))
        if self.xp is np and least >= limit:
            return then()
        is_accurate = (least >= limit) | (sum(self._finite(part).min() for part in logs) >= limit)
        if self.xp is np:
            return then() if is_accurate else otherwise()
        return jax.lax.cond(is_accurate, then, otherwise)

    def _terms(self, left: Array, right: Array) -> Iterator[Array]:
        """All terms as `[batch, columns, summed, rows]`, in pieces along the summed axis."""
        count = piece = left.shape[1]
        if self.xp is np:
            piece = max(count * PIECE_ENTRIES // (left.size * right.shape[1]), 1)
        for start in range(0, count, piece):
            yield left[:, None, start : start + piece] + right[:, :, start : start + piece, None]

    def _sums_by_terms(self, left: Array, right: Array) -> Pair:
        """Each sum's largest term, and its logarithm less that term."""
        largest = self._finite(self._largest(left, right))
        pieces = (self.xp.exp(t - largest[:, :, None]) for t in self._terms(left, right))
        return largest, self._log(reduce(self.xp.add, (piece.sum(axis=2) for piece in pieces)))

    def _largest(self, left: Array, right: Array) -> Array:
        return reduce(self.xp.maximum, (terms.max(axis=2) for terms in self._terms(left, right)))


@dataclass(frozen=True)
class Maxima(Logarithms):
    """Log-weights with the largest term in place of each sum, for a most likely state."""

    def contract(self, left: Array, right: Array) -> Array:
        return self._largest(left, right)

    def odds(self, left: Array, right: Array) -> Array:
        terms = left + right
        return (self.xp.arange(len(terms))[:, None] == terms.argmax(axis=0)[None]).astype(float)


@dataclass(frozen=True)
class Weights(Logarithms):
    """Entries are weights, and messages are the derivatives of log Z. Right only if `is_safe`.

    The message of a forbidden entry can overflow, which shows as NaN in the probabilities.
    """

    zero: ClassVar[float] = 0.0
    one: ClassVar[float] = 1.0

    def from_log(self, log_weights: Array) -> Array:
        return self.xp.exp(log_weights)

    def to_log(self, entries: Array) -> Array:
        return self._log(entries)

    def divide(self, entries: Array, peak: Scalar, other_peak: Scalar) -> Array:
        scale = peak * other_peak
        return entries * (1 / self.xp.where(scale == 0, 1.0, scale))

    def relative_weights(self, entries: Array, peak: Array) -> Array:
        return self.divide(entries, peak, 1.0)

    def relative_logs(self, entries: Array, peak: Array) -> Array:
        weights = self.relative_weights(entries, peak)
        size, unit = self._parted(weights)
        return self.xp.where(weights > 0, self.xp.log(size) + self.xp.log(unit), -np.inf)

    def _parted(self, weights: Array) -> tuple[Array, Scalar]:
        """As a constant times a 1 that carries the derivatives, which would overflow otherwise."""
        positive = weights + (weights == 0).astype(weights.dtype)
        if self.xp is np:
            return positive, 1.0
        size = jax.lax.stop_gradient(positive)
        return size, positive / size

    def contract(self, left: Array, right: Array, like: Array | None = None) -> Array:
        """`like` is an array whose order in memory would suit the result."""
        return right * left if left.shape[-2] == 1 else right @ left

    def seed(self, probabilities: Array, weights: Array, peak: Array) -> Array:
        size, unit = self._parted(weights)
        return self.divide(probabilities / size / unit, peak, 1.0)

    def split(
        self, left: Array, right: Array, message: Array, peaks: tuple[Scalar, Scalar]
    ) -> Pair:
        to_left = self.contract(message, right.swapaxes(1, 2), like=left)
        return to_left, self.divide(self.contract(left.swapaxes(1, 2), message), *peaks)

    def probabilities(self, entries: Array, message: Array) -> Array:
        return entries * message

    def odds(self, left: Array, right: Array) -> Array:
        return left * right

    def floor(self, entries: Array) -> Array:
        """The smallest positive entry."""

        def with_zeros() -> Array:
            return self.xp.where(entries > 0, entries, np.inf).min()

        if self.xp is np:
            return lowest if (lowest := entries.min()) > 0 else with_zeros()
        if not hardware().is_cpu:
            return with_zeros()
        # A CPU takes longer over the `where` than over the matrix product.
        lowest = entries.min()
        return jax.lax.cond(lowest > 0, lambda: lowest, with_zeros)

    def first_floors(self, plan: Plan, log_blocks: list[Array]) -> Array:
        """The leaves' are taken before exponentiating, which would make a tiny weight a zero."""
        xp = self.xp
        floors = [xp.exp(self._finite(block).min(axis=1)) for block in log_blocks]
        steps = np.ones(len(plan.tree.steps), log_blocks[0].dtype)
        return xp.concatenate([plan.leaves.by_leaf(xp, floors), steps])

    def is_safe(self, peaks: Array, floors: Array, operands: np.ndarray) -> Flag:
        """Whether no product of two positive entries can have underflowed, in any step."""
        spans = self.xp.minimum(floors / self.xp.maximum(peaks, 1.0), 1.0)
        return (spans[operands].prod(axis=1) >= UNDERFLOW_MARGIN * np.finfo(peaks.dtype).tiny).all()
