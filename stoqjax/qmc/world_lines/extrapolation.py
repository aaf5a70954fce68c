"""From runs at finite time step and finite time to a ground-state value with an honest error.

Three time steps give a Richardson extrapolation in the squared step. Three total times show how
fast the value settles. Whichever error is too large is reduced: the time, the step, or the noise.
"""

import math
from typing import NamedTuple

import numpy as np

from stoqjax.qmc.world_lines.runs import Ensembles, Level
from stoqjax.quantum.observables import Tolerance

# Weights on the coarse, middle and fine step: of the extrapolated value, and of the corrections in
# the step's square and fourth power that make it up.
_STEPS = (-1, 0), (0, 0), (1, 0)
_EXTRAPOLATED = np.array([1, -20, 64]) / 45
_CORRECTIONS = np.array([[0, -15, 15], [1, -5, 4]]) / 45
# What is left, as a share of either correction at fineness 0, and how that falls per level. These
# cover the exact remainders of Ising, XXZ, Rydberg and random 3-local models.
_REMAINDERS, _REMAINDER_DECAYS = np.array([0.02, 0.5]), np.array([4.0, 3.0])
# Each doubling of the time is taken to shrink the change by a ratio in this range.
_FASTEST_DECAY, _NOISY_DECAY, _SLOWEST_DECAY = 0.25, 0.5, 0.9
# The share of the tolerance that each systematic error may take.
_SYSTEMATIC_SHARE = 0.55
# Without a tolerance, the error is cut to this share of the value or of one draw's spread.
_DEFAULT_SHARE = 0.02
_MOST_GROWTH = 4.0


class Bias(NamedTuple):
    """The size of a systematic error, and the same with 0 where it may be just noise."""

    size: np.ndarray
    significant: np.ndarray


class Reading(NamedTuple):
    value: np.ndarray
    noise: np.ndarray
    weights: dict[Level, np.ndarray]
    time: Bias
    step: Bias

    @property
    def error(self) -> np.ndarray:
        return np.sqrt(self.noise**2 + self.time.size**2 + self.step.size**2)


class Extrapolation:
    """The search for one observable. `reading` is its best value so far."""

    def __init__(
        self, ensembles: Ensembles, entries: slice, level: Level, tolerance: Tolerance | None
    ) -> None:
        self.ensembles, self.entries, self._requested = ensembles, entries, tolerance
        self.level = self._first_level = level
        self._is_energy = entries.start == 0
        self.reading: Reading | None = None
        # With many entries, some will be several errors from zero by chance.
        self._chance = 2 + math.sqrt(2 * math.log(entries.stop - entries.start))

    @property
    def tolerance(self) -> Tolerance:
        if self._requested:
            return self._requested
        # Longer times average more slices into a draw, which is no reason to be stricter.
        reads = [
            self.ensembles[level].read(self.entries) for level in (self._first_level, self.level)
        ]
        enough = max(
            max(_DEFAULT_SHARE * read.spread.max(), 4 * read.floor.max()) for read in reads
        )
        return Tolerance(_DEFAULT_SHARE, enough)

    def run(self) -> Reading:
        while True:
            value, noise = self._read(0, 0)
            if self._too_large(self._settling()[1], value, noise) or self._too_early(value):
                self.level = self.level.shifted(0, 1)
                continue
            reading = self.reading = self._combine()
            if self._too_large(reading.step, reading.value, reading.noise):
                self.level = self.level.shifted(1, 0)
            elif reading.error.max() > self.tolerance.at(reading.value):
                self._cut_noise(reading, self.tolerance)
            else:
                return reading

    def _read(self, finer: int, longer: int) -> tuple[np.ndarray, np.ndarray]:
        return self.ensembles[self.level.shifted(finer, longer)].read(self.entries)[:2]

    def _too_large(self, bias: Bias, value: np.ndarray, noise: np.ndarray) -> bool:
        allowed = _SYSTEMATIC_SHARE * self.tolerance.at(np.abs(value) + 2 * noise)
        return bool(bias.significant.max() > allowed)

    def _too_early(self, value: np.ndarray) -> bool:
        """Whether a weak term could still change the value, too slowly to have shown yet."""
        # A term moves the energy by its own size at most, but can move anything else at will.
        unresolved = self.ensembles.unresolved(self.level)
        if self._is_energy:
            return unresolved > _SYSTEMATIC_SHARE * self.tolerance.at(value)
        return unresolved > 0 or self.ensembles.is_patchy(self.level)

    def _settling(self) -> tuple[np.ndarray, Bias]:
        """The factor on the last change that is added to the value, and the error that is left.

        If changes shrink by a constant ratio, the rest is a geometric series. A gap makes them
        shrink faster than that, so half of the series is added and the other half is the error.
        """
        (early, early_noise), (middle, middle_noise), (late, late_noise) = (
            self._read(0, longer) for longer in (-2, -1, 0)
        )
        before, doubt_before = np.abs(middle - early), np.hypot(early_noise, middle_noise)
        change, doubt = np.abs(late - middle), np.hypot(middle_noise, late_noise)
        certain = change > (self._chance + 1) * doubt
        # Where noise hides the ratio, the energy is trusted to settle fast, being variational.
        # Other values can have long tails, as they do with disorder.
        hidden, slack = (
            (0, (self._chance - 1) * doubt_before) if self._is_energy else (doubt / 2, 0)
        )
        with np.errstate(over="ignore"):
            ratio = (change + hidden * ~certain) / (before + slack + np.finfo(float).tiny)
        ratio = np.clip(ratio, _FASTEST_DECAY, np.where(certain, _SLOWEST_DECAY, _NOISY_DECAY))
        factor = ratio / (1 - ratio) / 2
        significant = factor * change * (change > self._chance * doubt)
        # Changes that still grow say nothing of how far they will go.
        return factor, Bias(factor * change, np.where(ratio < _SLOWEST_DECAY, significant, np.inf))

    def _combine(self) -> Reading:
        factor, time = self._settling()
        weights = {shift: w + 0 * factor for shift, w in zip(_STEPS, _EXTRAPOLATED, strict=True)}
        weights[0, 0] += factor
        weights[0, -1] = -factor
        reads = {shift: self._read(*shift) for shift in weights}
        values, noises = np.array([reads[shift] for shift in _STEPS]).swapaxes(0, 1)
        corrections, doubts = np.abs(_CORRECTIONS @ values), np.sqrt(_CORRECTIONS**2 @ noises**2)
        left = corrections * (_REMAINDERS / _REMAINDER_DECAYS**self.level.fineness)[:, None]
        return Reading(
            np.sum([weight * reads[shift][0] for shift, weight in weights.items()], axis=0),
            np.sqrt(sum((weight * reads[shift][1]) ** 2 for shift, weight in weights.items())),
            {self.level.shifted(*shift): weight for shift, weight in weights.items()},
            time,
            Bias(left.max(axis=0), (left * (corrections > self._chance * doubts)).max(axis=0)),
        )

    def _cut_noise(self, reading: Reading, tolerance: Tolerance) -> None:
        """Lengthen the runs in the proportions that cut the worst entry's error most cheaply."""
        worst = int(reading.error.argmax())
        # The noise of each run also enters the estimates of the systematic errors.
        weights = {level: abs(weight[worst]) for level, weight in reading.weights.items()}
        settling = weights[self.level.shifted(0, -1)]
        weights[self.level.shifted(0, -1)] *= math.sqrt(2)
        weights[self.level] = math.hypot(weights[self.level], settling)
        weights[self.level.shifted(0, -2)] = settling / 2
        ensembles = [self.ensembles[level] for level in weights]
        kept = np.array([ensemble.run.summary().draws for ensemble in ensembles])
        costs = np.array([ensemble.run.updates_per_draw for ensemble in ensembles], float)
        noises = np.array([ensemble.read(self.entries).error[worst] for ensemble in ensembles])
        spreads = np.array(list(weights.values())) * noises * np.sqrt(kept)

        def extra_draws(allowed: float) -> np.ndarray:
            systematic = reading.time.size[worst] ** 2 + reading.step.size[worst] ** 2
            variance = max(0.9 * allowed**2 - systematic, 0.3 * allowed**2, 1e-300)
            ideal = spreads / np.sqrt(costs) * (spreads @ np.sqrt(costs)) / variance
            return np.maximum(ideal - kept, 0)

        hopeful = tolerance.at(np.abs(reading.value) + 2 * reading.error)
        self.ensembles.runner.reserve(
            extra_draws(hopeful) @ costs,
            f"cutting the error from {reading.error[worst]:.2g} to {hopeful:.2g}",
        )
        extra = np.minimum(extra_draws(tolerance.at(reading.value)), (_MOST_GROWTH - 1) * kept)
        if extra @ costs < 0.1 * kept @ costs:
            extra = np.maximum(extra, 0.15 * kept)
        for ensemble, draws in zip(ensembles, np.ceil(extra), strict=True):
            self.ensembles.runner.reserve(draws * ensemble.run.updates_per_draw, "the next draws")
            ensemble.run.extend(int(draws))
