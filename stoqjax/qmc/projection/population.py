"""A population of walkers: each leg moves them all, then copies the heavy and drops the light."""

import math
from typing import NamedTuple

import jax
import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.qmc.projection.walkers import Arrival, Leg, walk
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy, Rates
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import Seed, fork, generator
from stoqjax.runtime.runner import Runner
from stoqjax.runtime.sharding import Spread

LEAST_WALKERS = 256
_INSTANT = 1e-30
# A walker's spin needs this many bytes, with its working memory.
_BYTES_PER_SPIN = 118


class Report(NamedTuple):
    """Of one leg: the energy that the growth of the weights implies, and two rates a walker.

    `noise` is the variance of the log-weights per unit of time. `order` holds each site's mean
    overlap with the first walker's first state, and its covariance with the total overlap.
    `samples` holds the spins, their diagonal energies and the rates of their moves, in training.
    """

    energy: float
    noise: float
    jump_rate: float
    order: np.ndarray
    samples: tuple[np.ndarray, ...]


def first_size(local: LocalEnergy, n_sites: int) -> int:
    """The walkers of the smallest population: `LEAST_WALKERS`, or as many as fill a card."""
    n_moves = sum(terms.sites.shape[1] for terms in local.moves)
    return hardware().chains(LEAST_WALKERS, n_sites + n_moves)


def jump_cost(local: LocalEnergy, n_sites: int, n_units: int) -> float:
    """The node updates that take as long as one jump."""
    n_moves = sum(terms.sites.shape[1] for terms in local.moves)
    looked_up = sum(terms.sites.size for terms in local.moves + local.diagonal)
    return (n_moves + looked_up / 5) / 2 + n_sites**2 / 500 + n_moves * n_units / 20


class Population:
    """Of its `size` walkers, only those that a CPU would run are `billed`.

    Sizes are multiples of the first, so that one program serves them all.
    """

    def __init__(
        self, local: LocalEnergy, guide: Amplitude, spins: np.ndarray, seed: Seed, runner: Runner
    ) -> None:
        self.local, self.guide, self.spins = jax.device_put(local), guide, spins
        self.seed, self.runner, self.size, self._origin = seed, runner, spins.shape[1], spins[:, :1]
        self._least, self.billed = self.size, LEAST_WALKERS
        self.cost = jump_cost(local, len(spins), 0 if guide.weights is None else len(guide.weights))
        self._reference, self._replay = 0.0, runner.log(seed, local, guide, spins).replay

    def resize(self, wanted: float) -> None:
        self.billed = LEAST_WALKERS * max(1, math.ceil(wanted / LEAST_WALKERS))
        if self.billed > max(LEAST_WALKERS, self._most):
            raise NotConverged(f"{self.billed:.1e} walkers would not fit in memory; loosen rtol")
        self.size = self._least * math.ceil(self.billed / self._least)

    def double(self) -> None:
        spare = 2 * self.size
        self.resize(2 * self.billed)
        if spare <= self._most:
            self.size = max(self.size, spare)

    @property
    def _most(self) -> float:
        return hardware().memory / _BYTES_PER_SPIN / len(self.spins)

    def advance(self, time: float, *, training: bool = False, mutation: float = 0.0) -> Report:
        """With `training`, selection is mild and samples are kept.

        `mutation` is the rate at which a walker has a site flipped, to try other conserved sectors.
        """
        result, spins = self._replay(
            (time, self.size),
            lambda leg: self._move(fork(self.seed, leg), time, training, mutation),
        )
        report = Report(*result)
        self.spins = self.spins if spins is None else spins
        self._reference = float(np.float32(report.energy))  # As the program will see it.
        self.runner.spend(int(self.updates(report, time)))
        return report

    def updates(self, report: Report, time: float) -> float:
        return self.billed * (report.jump_rate * time + 1) * self.cost

    def rates(self, spins: np.ndarray) -> Rates:
        """Of any states, from a leg too short for a jump, which needs no program of its own."""
        return self._walk(spins, self.seed, _INSTANT).rates

    def _walk(self, starts: np.ndarray, seed: Seed, time: float) -> Arrival:
        # Two halves keep two cores busy.
        spread = Spread(starts.shape[1], widest=self._least // (2 if hardware().is_cpu else 1))
        guide, length, reference = jax.tree.map(
            working_precision, (self.guide, np.float64(time), np.float64(self._reference))
        )
        leg = Leg(self.local, guide, seed, length, reference)
        shares = spread.numbers(), spread.scatter(working_precision(starts))
        return spread.gather(spread.map(walk, leg, *shares))

    def _move(
        self, seed: Seed, time: float, training: bool, mutation: float
    ) -> tuple[tuple, np.ndarray]:
        rng = generator(seed)
        arrival = self._walk(self.spins[:, np.arange(self.size) % self.spins.shape[1]], seed, time)
        logs, spins = arrival.log_weights.astype(float), np.asarray(arrival.spins, np.int8)
        if arrival.time_left.any() or not np.isfinite(logs).all():
            raise NotConverged("the guide gives some moves enormous rates; use a smoother start")

        strength = 1 / max(1.0, logs.std()) if training else 1.0
        weights = np.exp(strength * (logs - logs.max()))
        growth = logs.max() + np.log(weights.mean()) / strength
        overlaps = spins * self._origin
        totals = overlaps.sum(axis=0)
        report = Report(
            self._reference - float(growth) / time,
            float(logs.var()) / time,
            float(arrival.jumps.mean()) / time,
            np.stack([overlaps.mean(axis=1), overlaps @ (totals - totals.mean()) / self.size]),
            (spins, *map(np.asarray, arrival.rates)) if training else (),
        )
        # One uniform number places all the copies, which adds the least noise.
        places = (rng.random() + np.arange(self.size)) / self.size * weights.sum()
        spins = spins[:, np.searchsorted(np.cumsum(weights)[:-1], places)]
        mutants = np.flatnonzero(rng.random(self.size) < mutation * time)
        spins[rng.integers(len(spins), size=len(mutants)), mutants] *= -1
        return tuple(report), spins
