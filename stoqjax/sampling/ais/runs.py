"""Batches of annealing runs on one target, with states in the order of its nodes.

One path may be unable to reach every mode. So the states of a layered machine can be split into
sectors, each with a base distribution of its own; a run counts only if it ends in its sector.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int8

from stoqjax.machines.finite import FORBIDDEN
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.random import Seed, fork, generator, random_bits
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.ais.annealing import Annealing, LayeredPath, ScaledPath, Schedule, ends
from stoqjax.sampling.ais.rounding import narrowed, unrounding
from stoqjax.sampling.energies import energies
from stoqjax.sampling.kernels.choosing import KernelChoice
from stoqjax.sampling.kernels.dense import DenseGibbs
from stoqjax.sampling.targets import Target

MAX_SECTORS = 8
_FEWEST_RUNS_PER_CASE = 8
# A base distribution gives either value of a node at least this probability.
_BASE_FLOOR = 0.005
# Of a sweep with weights in bfloat16, relative to one in float32.
_NARROW_COST = 0.6


class Batch(NamedTuple):
    """States at the target, the gains in log-weight, and each run's estimate."""

    bits: Int8[np.ndarray, "nodes chains"]
    gains: Float[np.ndarray, "pieces chains"]
    log_z: Float[np.ndarray, "cases runs"]


class Batches:
    """Column k of `bases` holds the log-odds that sector k starts from.

    A state lies in the sector whose `marks`, also log-odds, suit it best.
    """

    def __init__(
        self, target: Target, seed: Seed, runner: Runner, kernel: KernelChoice | None = None
    ) -> None:
        self.target, self.seed, self.runner = target, seed, runner
        self.rng, self._runs = generator(fork(seed, 0)), 0
        self.cases = target.values.shape[1]
        needed = 128 if target.cost("gibbs") < 4000 else 64
        self._billed = self.cases * max(-(-needed // self.cases), _FEWEST_RUNS_PER_CASE)
        self.chains = hardware().chains(self._billed, target.n_nodes)
        self.layers = None if len(target.clamped) or kernel is not None else target.layers
        self.bases, self.marks = np.zeros((2, target.n_nodes, 1))
        self._rounded = narrowed(self.rng, self.layers) if self.layers else None
        self.kernel: KernelChoice = "gibbs" if kernel is None else kernel
        self.sectors = np.zeros(self.chains, int)

    @property
    def step_cost(self) -> float:
        if self.layers:
            sweep = self.target.cost("gibbs") * (_NARROW_COST if self._rounded else 1)
            return self._billed * (sweep + self.target.n_nodes)
        return self._billed * (self.target.cost(self.kernel) + 0.7 * self.target.cost("gibbs"))

    def bind(self, kernel: KernelChoice, hardness: float) -> None:
        self.kernel, self.hardness = kernel, hardness
        self._path: LayeredPath | ScaledPath
        if self.layers:
            machine, self._offset = self.layers, float(self.layers.offset)
            weights = self._rounded or [np.asarray(matrix) for matrix in machine.weights]
            layers = DenseGibbs.stacked(weights, machine.biases)
            self._path = LayeredPath(layers, tuple(machine.sizes))
        else:
            bound = self.target.bind(kernel, hardness)
            self._path, self._offset = ScaledPath(bound.kernel, bound.energy), bound.offset
        self._placed = jax.device_put(self._path)

    def add_sector(self, means: np.ndarray, reached: np.ndarray, log_masses: np.ndarray) -> None:
        """Split off the states near `means`, from those that a batch of forward runs `reached`.

        Half of the chains are then shared evenly, and half by the sectors' estimated log Z.
        """
        if len(log_masses) == 2:
            self.marks = base_near(reached.mean(axis=1, keepdims=True))
        column = base_near(means)[:, None]
        self.bases, self.marks = np.hstack([self.bases, column]), np.hstack([self.marks, column])
        shares = np.exp(log_masses - np.logaddexp.reduce(log_masses)) + 1 / len(log_masses)
        bounds = np.cumsum(shares) / 2 * self.chains
        self.sectors = np.searchsorted(bounds, np.arange(self.chains) + 0.5)

    def forward(self, schedule: Schedule, bases: np.ndarray | None = None) -> Batch:
        """Run from fresh draws of the sectors' bases, or of the given one for each chain."""
        shape = self.target.n_nodes, self.chains
        scale: np.ndarray | float = 0.0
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
        self._runs += 1
        run = self.runner.start(
            Annealing(self._placed, schedule),
            self._path.start(bits, 0.0 if bases is None else bases),
            fork(self.seed, self._runs),
            cost=self.step_cost,
        )
        run.advance(steps or schedule.steps)
        bits, gains = run.finish(Partial(ends, self._placed))
        return bits, gains.astype(float)

    def allowed(self, bits: np.ndarray) -> np.ndarray:
        target = self.target
        totals = energies(target.hbm, bits) if target.has_zeros else np.zeros(self.chains)
        return (totals < FORBIDDEN / 2).reshape(self.cases, -1)

    def at_home(self, reached: np.ndarray) -> np.ndarray:
        """Which forward runs have ended in their own sector."""
        return (likeliest(self.marks, reached) == self.sectors).reshape(self.cases, -1)

    def _bases_of(self, sectors: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Each chain's base, and the logarithm of the inverse of its sector's share of chains."""
        if self.bases.shape[1] == 1:
            return self.bases, 0.0
        return self.bases[:, sectors], np.log(self.chains / np.bincount(self.sectors))[sectors]

    def _unrounding(self, bits: np.ndarray) -> np.ndarray | float:
        return unrounding(self.layers, self._rounded, bits) if self.layers and self._rounded else 0

    def _log_z(self, gains: np.ndarray, bases: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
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
