"""Three statistics of reads, and the beta at which a quantum thermal state has the reads' energy.

To second order in g, a read of `exp(-beta E + g sum X)` has the log weight `-beta E + sum_i
f(beta c_i)`, where c_i is the cost of flipping qubit i and f is the gain of one qubit on its own.
So the energy and that sum hold nearly all that reads say about beta and g. Misread spins look much
like a field, and the same sum of their gains tells the two apart. The approximation only chooses
the statistics. Their means come from reads of the true state.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.dwave.freeze_out.annealed import Annealed
from stoqjax.dwave.reads.energies import Bits, distinct_rows, energies, scaled
from stoqjax.dwave.reads.flips import flip_costs
from stoqjax.dwave.reads.missing_hidden import MissingHidden
from stoqjax.dwave.transverse import MOST_DIAGONALISED
from stoqjax.errors import NotConverged
from stoqjax.stats.autocorrelation import autocorrelation_time

_COMPLETIONS, _MOST_DRAWS, _MOST_TIMED = 4, 24, 1 << 14
# The odds of a wrong spin for which the third statistic is best.
_MISREAD = 0.03
# A draw has up to this multiple of the reads, while that is cheap: exact reads, or bits of others.
_MULTIPLE, _CHEAP_READS, _CHEAP_BITS = 8, 4e5, 1e5
_FEWEST_ROUGH, _FEWEST_FINE = 500, 2000
# Two draws lie to either side of the reads' energy. The line through them may miss the curve by
# this share of the reads' error, and each is at least so many of its own errors away.
_BEND, _LEAST_AIM = 0.15, 4.0


class Match(NamedTuple):
    """A state with the reads' mean energy, whose other two means exceed theirs by `excess`.

    `slope` and `tilts` are those of beta and of the two means against the mean energy.
    `covariance` is of one read's statistics, and `noise` times it is that of the match's means.
    """

    field: float
    beta: float
    excess: Float[np.ndarray, "2"]
    slope: float
    tilts: Float[np.ndarray, "2"]
    covariance: Float[np.ndarray, "3 3"]
    noise: float

    def root(self) -> Float[np.ndarray, "2 2"]:
        """Of the covariance of one read's excess, at a matched energy."""
        weights = np.column_stack([-self.tilts, np.eye(2)])
        return np.linalg.cholesky(weights @ self.covariance @ weights.T)


class Matcher:
    """`beta` is near the classical one. `noise` is the variance of the reads' means over one's."""

    def __init__(self, annealed: Annealed, beta: float, rng: np.random.Generator) -> None:
        self.annealed, self.beta, self.rng = annealed, beta, rng
        values = self._statistics(annealed.reads.bits)
        self._means, self.spread = values.mean(axis=0), float(values[:, 0].std())
        self.noise = _slowness(values) / len(values)
        # How far the mean energy lies from its values at infinite and at zero temperature.
        self.rooms = -self._means[0], self._means[0] - values[:, 0].min()
        # Rounding is all that is left of a statistic that the others fix.
        rounding = 1e-6 * np.abs(values).max(axis=0) + 1e-100
        self._covariance = np.cov(values.T) + np.diag(rounding**2)
        cubes = np.mean((values[:, 0] - self._means[0]) ** 3)
        self._skew = max(abs(cubes) / (self.spread**3 or 1), 1.0)

    def completed(self, bits: Bits) -> Bits:
        """Unread nodes are drawn by one classical rule, for the device's reads and ours alike."""
        ising, size = self.annealed.ising, max(len(self.annealed.reads.bits), _FEWEST_FINE)
        if bits.shape[1] == ising.n_nodes:
            return bits
        parts = (MissingHidden(ising, bits[at : at + size]) for at in range(0, len(bits), size))
        return np.concatenate([part.completed(self.beta, self.rng) for part in parts])

    def _statistics(self, bits: Bits) -> Float[np.ndarray, "reads 3"]:
        annealed = self.annealed
        if bits.shape[1] < annealed.ising.n_nodes:
            return np.mean([self._statistics(self.completed(bits)) for _ in range(_COMPLETIONS)], 0)
        first, state, _ = distinct_rows(bits)
        costs = flip_costs(scaled(annealed.qubits, self.beta), annealed.on_qubits(bits[first]))
        gains = np.hstack([[gain.sum(axis=0) for gain in _gains(part)] for part in costs])
        return np.column_stack([energies(annealed.ising, bits[first]), *gains])[state]

    def count(self, *, is_rough: bool) -> int:
        """The reads in one draw."""
        n_qubits, worth = self.annealed.qubits.n_nodes, 1 / self.noise
        cheap = _CHEAP_READS if n_qubits <= MOST_DIAGONALISED else _CHEAP_BITS / n_qubits
        count = max(worth / 2, min(_MULTIPLE * worth, cheap), _FEWEST_FINE)
        return math.ceil(max(count / 4, _FEWEST_ROUGH) if is_rough else count)

    def differences(
        self, beta: float, field: float, count: int
    ) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, "3 3"], float]:
        """A state's means less the reads', with the covariance and the noise of `Match`."""
        values = self._statistics(self.annealed.draw(beta, field, count, self.rng))
        # Pooled, so that a rare state which only one side has met does not count for too much.
        covariance = (np.cov(values.T) + self._covariance) / 2
        return values.mean(axis=0) - self._means, covariance, _slowness(values) / count

    def misreading(self, classical: Match) -> tuple[float, float]:
        """The share of wrong spins that brings a state nearest to the reads, and the chi-square.

        It is linear in the share, which holds for the few that could pass for a field.
        """
        bits = self.annealed.reads.bits.copy()
        rows, width = np.arange(len(bits)), bits.shape[1]
        bits[rows, rows % width] ^= 1
        shifts = width * (self._statistics(bits).mean(axis=0) - self._means)
        parts = np.column_stack([classical.excess, shifts[1:] - classical.tilts * shifts[0]])
        pulls, change = np.linalg.solve(classical.root(), parts).T
        share = max(-(pulls @ change) / (change @ change or 1), 0.0)
        return float(share), np.sum((pulls + share * change) ** 2) / (self.noise + classical.noise)

    def match(
        self,
        field_at: Callable[[float], float],
        beta: float,
        slope: float,
        count: int,
        widening: float = 1.0,
    ) -> Match:
        """Along a path on which the energy falls with beta. `beta` and its `slope` are guesses."""
        room = min(self.rooms) / 2 / self.spread
        count = max(count, math.ceil((_LEAST_AIM / room) ** 2))
        aim = max(2 * _BEND * math.sqrt(self.noise) / self._skew, _LEAST_AIM**2 / count) ** 0.5
        aim = min(widening * aim, room) * self.spread
        # A row holds a draw's gap in energy, its noise, its beta and its excess.
        rows, covariances, gap, side = np.empty((0, 5)), [], 0.0, 1.0
        for _ in range(_MOST_DRAWS):
            beta = float(np.clip(beta + slope * (side * aim - gap), beta / 2, 2 * beta))
            (gap, *excess), covariance, noise = self.differences(beta, field_at(beta), count)
            rises, steps = rows[:, 0] - gap, rows[:, 2] - beta
            if (is_apart := (np.abs(rises) > aim) & (rises * steps < 0)).any():
                slope = (steps[is_apart] / rises[is_apart])[np.abs(rises[is_apart]).argmin()]
            elif len(rows) and abs(rises[-1]) < aim < abs(gap) / 2:
                slope *= 2  # The last step was too short to show.
            rows = np.vstack([rows, (gap, noise, beta, *excess)])
            covariances.append(covariance)
            is_near = np.abs(rows[:, 0]) < 2 * aim
            gaps = rows[is_near, 0]
            if len(gaps) > 1 and gaps.min() < 0 < gaps.max() and np.ptp(gaps) > 1.2 * aim:
                slopes, at = np.polyfit(gaps, rows[is_near, 2:], 1)
                leverage = (1 + gaps.mean() ** 2 / gaps.var()) / len(gaps)
                spreads = np.array(covariances)[is_near].mean(0), leverage * rows[is_near, 1].mean()
                return Match(field_at(at[0]), at[0], at[1:], slopes[0], slopes[1:], *spreads)
            side = -math.copysign(1, gaps.mean()) if len(gaps) else math.copysign(1, gap)
        raise NotConverged("no temperature gave the energy of the reads")


def _gains(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logs of the factors by which g = 1, and misreading, raise a lone qubit's weight."""
    half, level = costs / 2, np.hypot(costs / 2, 1)
    lean = level + np.arcsinh(half)
    by_field = np.logaddexp(lean, -lean) - np.log(level) - half
    return by_field, np.logaddexp(0, math.log(_MISREAD) - costs)


def _slowness(values: Float[np.ndarray, "reads 3"]) -> float:
    """The longest autocorrelation time of a statistic, less what the earlier ones explain."""
    first = values[:_MOST_TIMED]
    parts, sizes = np.linalg.qr(first - first.mean(axis=0))
    is_real = np.abs(sizes.diagonal()) > 1e-9 * np.abs(values).max()
    return max(map(autocorrelation_time, parts.T[is_real]), default=1.0)
