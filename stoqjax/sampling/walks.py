"""Batches of annealing runs on one target, with states in the order of its nodes."""

import math

import numpy as np

from stoqjax.arrays import Array
from stoqjax.sampling.annealing import LayeredPath, ScaledPath, Schedule, Walkers, anneal
from stoqjax.sampling.driver import Budget, run_steps
from stoqjax.sampling.random import fork
from stoqjax.sampling.starts import generator, random_bits
from stoqjax.sampling.targets import Target, energies
from stoqjax.sampling.tiles import FORBIDDEN, on_cpu

_FEWEST_RUNS_PER_CASE = 8
# A base distribution gives either value of a node at least this probability.
_BASE_FLOOR = 0.005


class Walks:
    """`base` holds the log-odds (nodes, 1) of the first states; only layered paths change it."""

    def __init__(self, target: Target, seed: Array, budget: Budget) -> None:
        self.target, self.seed, self.budget = target, seed, budget
        self.rng, self._runs = generator(fork(seed, 0)), 0
        self.cases = target.values.shape[1]
        chains = (128 if target.cost("gibbs") < 4000 else 64) if on_cpu() else 1024
        self.chains = self.cases * max(-(-chains // self.cases), _FEWEST_RUNS_PER_CASE)
        self.layers = None if len(target.clamped) else target.layers
        self.kernel, self.base = "gibbs", np.zeros((target.n_nodes, 1))

    @property
    def step_cost(self) -> float:
        weighing = self.target.cost("gibbs") * (0.3 if self.layers else 0.7)
        return self.chains * (self.target.cost(self.kernel) + weighing)

    def bind(self, kernel: str, hardness: float) -> None:
        self.kernel, self.hardness = kernel, hardness
        self._path: LayeredPath | ScaledPath
        if self.layers:
            self._path, self._offset = LayeredPath.of(self.layers), float(self.layers.offset)
        else:
            self._bound = bound = self.target.bind(kernel, hardness)
            self._path, self._offset = ScaledPath(bound.kernel, bound.energy), float(bound.offset)

    def forward(
        self, schedule: Schedule, base: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run from fresh draws of the base distribution, or of one for each chain."""
        base, shape = self.base if base is None else base, (self.target.n_nodes, self.chains)
        if base.any():
            bits = (self.rng.logistic(size=shape) < base).astype(np.int8)
        else:
            bits = self.target.with_clamps(random_bits(self.rng, *shape))
        return self.run(schedule, bits, base=base)

    def reverse(self, schedule: Schedule, bits: np.ndarray) -> np.ndarray:
        """The gains of runs from the target to the base, laid out like those of forward runs."""
        return -self.run(schedule.reversed(), bits)[1][::-1]

    def run(
        self, schedule: Schedule, bits: np.ndarray, steps: int = 0, base: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The last bits (nodes, chains) and the gains in log-weight (pieces, chains)."""
        if self.layers:
            start = Walkers.of(bits, self.base if base is None else base)
        else:
            start = Walkers.of(self._bound.in_slots(bits))
        self._runs, steps = self._runs + 1, steps or schedule.steps
        shared, seed = (self._path, schedule), fork(self.seed, self._runs)
        end = run_steps(anneal, shared, seed, start, steps, self.step_cost, self.budget)
        return end.bits if self.layers else end.bits[self._bound.slots], end.gains.astype(float)

    def log_weights(self, gains: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
        """Each run's estimate of log Z, shape (cases, runs)."""
        return (gains.sum(axis=0) + self.log_z_of_base(base)).reshape(self.cases, -1)

    def log_z_of_base(self, base: np.ndarray | None = None) -> np.ndarray:
        entropies = np.logaddexp(0, self.base if base is None else base).sum(axis=0)
        return entropies - len(self.target.clamped) * math.log(2) - self._offset

    def allowed(self, bits: np.ndarray) -> np.ndarray:
        target = self.target
        totals = energies(target.hbm, bits) if target.has_zeros else np.zeros(self.chains)
        return (totals < FORBIDDEN / 2).reshape(self.cases, -1)


def base_near(means: np.ndarray) -> np.ndarray:
    """Log-odds with nearly these means."""
    shares = means * (1 - 2 * _BASE_FLOOR) + _BASE_FLOOR
    return np.log(shares / (1 - shares))
