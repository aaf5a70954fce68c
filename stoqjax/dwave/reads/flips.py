"""The pseudo-likelihood of an inverse temperature, from the energy that each single flip costs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, log_expit

from stoqjax.dwave.reads.energies import Bits, Spins, spins_and_fields
from stoqjax.machines import Ising

# Costs below this share of the largest are rounding.
_ROUNDING = 1e-9


class Flips(NamedTuple):
    """A histogram of costs. A spin whose flip costs c is seen with chance `expit(beta c)`."""

    costs: Float[np.ndarray, " bins"]
    counts: Float[np.ndarray, " bins"]

    @classmethod
    def of(cls, ising: Ising, bits: Bits) -> "Flips":
        return cls.joined(cls(costs.ravel(), np.ones(())) for costs in flip_costs(ising, bits))

    @classmethod
    def joined(cls, parts: Iterable["Flips"]) -> "Flips":
        """Costs share a bin if they agree to 7 bits, and the bin keeps their mean."""
        counts, sums = np.zeros((2, 1 << 16))
        for costs, weights in parts:
            bins = (costs.astype(np.float32).view(np.uint32) >> 16).astype(np.intp)
            counts += np.bincount(bins, weights if weights.ndim else None, len(counts))
            sums += np.bincount(bins, costs * weights if weights.ndim else costs, len(counts))
        filled = np.flatnonzero(counts > 0)
        costs = sums[filled] / counts[filled]
        kept = np.abs(costs) > _ROUNDING * np.abs(costs).max(initial=0)
        return cls(costs[kept], counts[filled][kept])

    def score(self, beta: float) -> float:
        return float(self.counts @ (self.costs * expit(-beta * self.costs)))

    def information(self, beta: float) -> float:
        chances = expit(-beta * self.costs)
        return float(self.counts @ (self.costs**2 * chances * (1 - chances)))

    def best_beta(self) -> float:
        """Infinite if no flip lowers the energy, and NaN if none changes it."""
        if not len(self.costs):
            return math.nan
        if np.all(self.costs > 0) or np.all(self.costs < 0):
            return math.copysign(math.inf, self.costs[0])
        # The score is convex on the side of its root, so Newton's steps from 0 never overshoot.
        beta = 0.0
        for _ in range(200):
            step = self.score(beta) / max(self.information(beta), 1e-300)
            beta += step
            if abs(step) <= 1e-8 * abs(beta):
                break
        return beta

    def rejects(self, beta: float, tolerance: float) -> bool:
        """Whether the best beta is off by more than this share, far beyond what noise explains."""
        best = self.best_beta()
        if not abs(best / beta - 1) > tolerance:
            return False
        top = 0.0 if math.isinf(best) else self.counts @ log_expit(best * self.costs)
        # A coupling is counted at both its ends, so this is about a chi-square: five sigma.
        return bool(top - self.counts @ log_expit(beta * self.costs) > 25)


def read_scores(ising: Ising, bits: Bits, beta: float) -> Float[np.ndarray, " reads"]:
    """Each read's share of `Flips.score`. Its mean is 0 at the true beta."""
    return np.concatenate([(c * expit(-beta * c)).sum(axis=0) for c in flip_costs(ising, bits)])


def residual_sums(
    spins: Spins, residuals: Spins, edges: Int[np.ndarray, "edges 2"]
) -> Float[np.ndarray, " nodes+edges"]:
    """Minus the gradient of the pseudo-likelihood, by each field and then each edge's coupling.

    `residuals` are the spins less their means given the other spins.
    """
    a, b = edges.T
    if len(spins) ** 2 <= 64 * len(edges):
        products = residuals @ spins.T
        on_edges = products[a, b] + products[b, a]
    else:
        on_edges = sum(np.einsum("ij,ij->i", residuals[x], spins[y]) for x, y in ((a, b), (b, a)))
    return np.append(residuals.sum(axis=1), on_edges)


def flip_costs(ising: Ising, bits: Bits) -> Iterable[Spins]:
    """The energy that each flip would add, for a few reads at a time."""
    for spins, fields in spins_and_fields(ising, bits):
        fields *= spins
        fields *= -2
        yield fields
