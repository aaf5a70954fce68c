"""Batches of annealing runs on one target, with states in the order of its nodes.

One path may be unable to reach every mode. So the states of a layered machine can be split into
sectors, each with a base distribution of its own; a run counts only if it ends in its sector.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import Array
from stoqjax.sampling.annealing import (
    LayeredPath,
    ScaledPath,
    Schedule,
    Walkers,
    anneal,
    summed_parity,
)
from stoqjax.sampling.driver import Budget, run_steps
from stoqjax.sampling.layers import DenseLayers, join_layers, narrowed
from stoqjax.sampling.random import fork
from stoqjax.sampling.starts import generator, random_bits
from stoqjax.sampling.targets import Target, energies
from stoqjax.sampling.tiles import FORBIDDEN, on_cpu

MAX_SECTORS = 8
_FEWEST_RUNS_PER_CASE = 8
# A base distribution gives either value of a node at least this probability.
_BASE_FLOOR = 0.005
# Of a sweep with weights in bfloat16, relative to one in float32.
_NARROW_COST = 0.6


class Batch(NamedTuple):
    """States (nodes, chains) at the target, gains (pieces, chains), and estimates (cases, runs)."""

    bits: np.ndarray
    gains: np.ndarray
    log_z: np.ndarray


class Walks:
    """Column k of `bases` holds the log-odds that sector k starts from.

    A state lies in the sector whose `marks`, also log-odds, suit it best.
    """

    def __init__(self, target: Target, seed: Array, budget: Budget) -> None:
        self.target, self.seed, self.budget = target, seed, budget
        self.rng, self._runs = generator(fork(seed, 0)), 0
        self.cases = target.values.shape[1]
        chains = (128 if target.cost("gibbs") < 4000 else 64) if on_cpu() else 1024
        self.chains = self.cases * max(-(-chains // self.cases), _FEWEST_RUNS_PER_CASE)
        self.layers = None if len(target.clamped) else target.layers
        self.bases, self.marks = np.zeros((2, target.n_nodes, 1))
        self._rounded = self.layers and narrowed(self.rng, self.layers)
        self.kernel, self.sectors = "gibbs", np.zeros(self.chains, int)

    @property
    def step_cost(self) -> float:
        if self.layers:
            sweep = self.target.cost("gibbs") * (_NARROW_COST if self._rounded else 1)
            return self.chains * (sweep + self.target.n_nodes)
        return self.chains * (self.target.cost(self.kernel) + 0.7 * self.target.cost("gibbs"))

    def bind(self, kernel: str, hardness: float) -> None:
        self.kernel, self.hardness = kernel, hardness
        self._path: LayeredPath | ScaledPath
        if self.layers:
            machine, self._offset = self.layers, float(self.layers.offset)
            layers = DenseLayers.of(self._rounded or machine.weights, machine.biases)
            self._path = LayeredPath(layers, summed_parity(machine.sizes))
        else:
            self._bound = bound = self.target.bind(kernel, hardness)
            self._path, self._offset = ScaledPath(bound.kernel, bound.energy), float(bound.offset)

    def add_sector(self, means: np.ndarray, ends: np.ndarray, log_masses: np.ndarray) -> None:
        """Split off the states near `means`, from the `ends` of a batch of forward runs.

        Half of the chains are then shared evenly, and half by the sectors' estimated log Z.
        """
        if len(log_masses) == 2:
            self.marks = base_near(ends.mean(axis=1, keepdims=True))
        column = base_near(means)[:, None]
        self.bases, self.marks = np.hstack([self.bases, column]), np.hstack([self.marks, column])
        shares = np.exp(log_masses - np.logaddexp.reduce(log_masses)) + 1 / len(log_masses)
        bounds = np.cumsum(shares) / 2 * self.chains
        self.sectors = np.searchsorted(bounds, np.arange(self.chains) + 0.5)

    def forward(self, schedule: Schedule, bases: np.ndarray | None = None) -> Batch:
        """Run from fresh draws of the sectors' bases, or of the given one for each chain."""
        shape, scale = (self.target.n_nodes, self.chains), 0.0
        if bases is None:
            bases, scale = self._bases_of(self.sectors)
        if bases.any():
            bits = (self.rng.logistic(size=shape) < bases).astype(np.int8)
        else:
            bits = self.target.with_clamps(random_bits(self.rng, *shape))
        bits, gains = self.run(schedule, bits, bases=bases)
        return Batch(bits, gains, self._log_z(gains, bases, scale + self._unrounding(bits)))

    def reverse(self, schedule: Schedule, bits: np.ndarray) -> Batch:
        """Run from the target to the base, with the gains laid out like those of forward runs."""
        bases, scale = self._bases_of(likeliest(self.marks, bits))
        gains = -self.run(schedule.reversed(), bits, bases=bases)[1][::-1]
        return Batch(bits, gains, self._log_z(gains, bases, scale + self._unrounding(bits)))

    def run(
        self, schedule: Schedule, bits: np.ndarray, steps: int = 0, bases: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The last bits (nodes, chains) and the gains in log-weight (pieces, chains)."""
        if self.layers:
            start = Walkers.layered(bits, 0.0 if bases is None else bases, self.layers.sizes)
        else:
            start = Walkers.of(self._bound.in_slots(bits))
        self._runs, steps = self._runs + 1, steps or schedule.steps
        shared, seed = (self._path, schedule), fork(self.seed, self._runs)
        end = run_steps(anneal, shared, seed, start, steps, self.step_cost, self.budget)
        if self.layers:
            return join_layers(end.bits, self.layers.sizes), end.gains.astype(float)
        return end.bits[self._bound.slots], end.gains.astype(float)

    def allowed(self, bits: np.ndarray) -> np.ndarray:
        target = self.target
        totals = energies(target.hbm, bits) if target.has_zeros else np.zeros(self.chains)
        return (totals < FORBIDDEN / 2).reshape(self.cases, -1)

    def at_home(self, ends: np.ndarray) -> np.ndarray:
        """Which forward runs have ended in their own sector."""
        return (likeliest(self.marks, ends) == self.sectors).reshape(self.cases, -1)

    def _bases_of(self, sectors: np.ndarray) -> tuple[np.ndarray, Array]:
        """Each chain's base, and the logarithm of the inverse of its sector's share of chains."""
        if self.bases.shape[1] == 1:
            return self.bases, 0.0
        return self.bases[:, sectors], np.log(self.chains / np.bincount(self.sectors))[sectors]

    def _unrounding(self, bits: np.ndarray) -> Array:
        """The gain of one more step, from the rounded weights to the true ones: it undoes bias."""
        if not (self.layers and self._rounded):
            return 0.0
        layers = np.split(bits.astype(float), list(accumulate(self.layers.sizes[:-1])))
        parts = zip(self.layers.weights, self._rounded, layers, layers[1:], strict=False)
        return sum(
            ((np.asarray(true) - used.astype(float)) @ upper * lower).sum(axis=0)
            for true, used, lower, upper in parts
        )

    def _log_z(self, gains: np.ndarray, bases: np.ndarray, scale: Array) -> np.ndarray:
        entropies = np.logaddexp(0, bases).sum(axis=0) - len(self.target.clamped) * math.log(2)
        return (gains.sum(axis=0) + entropies - self._offset + scale).reshape(self.cases, -1)


def base_near(means: np.ndarray) -> np.ndarray:
    """Log-odds with nearly these means."""
    shares = means * (1 - 2 * _BASE_FLOOR) + _BASE_FLOOR
    return np.log(shares / (1 - shares))


def base_from(bits: np.ndarray) -> np.ndarray:
    """Log-odds like those of states (nodes, count), and 0 for a node that may well be fair."""
    means = bits.mean(axis=1)
    # Chance alone must not tilt the base away from one of two mirrored modes.
    return np.where(np.abs(2 * means - 1) * math.sqrt(bits.shape[1]) > 4, base_near(means), 0)


def likeliest(log_odds: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """For each state, the column of `log_odds` under which it is most probable."""
    if log_odds.shape[1] == 1:
        return np.zeros(bits.shape[1], int)
    return (log_odds.T @ bits - np.logaddexp(0, log_odds).sum(axis=0)[:, None]).argmax(axis=0)
