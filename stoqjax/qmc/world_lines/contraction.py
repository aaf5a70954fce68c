"""Tensor contraction for large systems whose machines stay narrow however long the time is.

That is so when the sites that can flip form small groups: in classical models, for example.
"""

import math

import jax
import numpy as np
from jaxtyping import Int

from stoqjax import exact, graphs
from stoqjax.arrays import Array
from stoqjax.errors import NotConverged
from stoqjax.machines import HBM
from stoqjax.qmc.world_lines.chains import Draws
from stoqjax.qmc.world_lines.estimators import Estimators
from stoqjax.quantum.imaginary_time import Schedule, Splitting
from stoqjax.runtime.programs import Program
from stoqjax.runtime.random import Seed, fork, key_of
from stoqjax.runtime.runner import Runner
from stoqjax.stats.chains import Moments

_WIDEST = 20
_LARGEST_GROUP = 8
# Contraction work that takes about as long as the shortest run of chains.
_MOST_WORK = 1e9
_TRIAL_STEPS = 24
_MOST_REFINEMENTS = 16
_BITS_PER_CALL = 1 << 26


def is_narrow(splitting: Splitting) -> bool:
    flippable = np.zeros(splitting.n_sites, bool)
    for bank in splitting.generators:
        flippable[bank.sites[:, : bank.n_flipped]] = True
    edges = graphs.clique_edges([bank.sites for bank in splitting.generators])
    groups = graphs.components(splitting.n_sites, edges[flippable[edges].all(axis=1)])
    if np.bincount(groups).max() > _LARGEST_GROUP:
        return False
    trial = splitting.circuit(1.0, 1 if splitting.commutes else _TRIAL_STEPS).to_hbm()
    cost = exact.cost(trial, max_width=_WIDEST)
    return cost.width <= _WIDEST and cost.work <= _MOST_WORK


def refine_by_overlaps(splitting: Splitting, guess: Schedule, epsilon: float) -> Schedule:
    """Lengthen and refine a circuit until it is close to a much longer and finer one."""

    def wavefunction(time: float, n_steps: int) -> HBM:
        n_steps = 1 if splitting.commutes else n_steps
        return splitting.circuit(time / n_steps, n_steps).to_hbm()

    n_steps = max(guess.n_steps, 1)
    time = guess.step * n_steps
    for _ in range(_MOST_REFINEMENTS):
        # A single layer costs the same at any time, so its reference can be far longer.
        stretch = 1000 if splitting.commutes else 3
        ours, reference = wavefunction(time, n_steps), wavefunction(stretch * time, 9 * n_steps)
        log_cosine = (
            _overlap(ours, reference) - (_overlap(ours, ours) + _overlap(reference, reference)) / 2
        )
        # The reference keeps a ninth of the Trotter error.
        error = 9 / 8 * math.sqrt(max(-2 * math.expm1(log_cosine), 0))
        if error <= epsilon:
            return Schedule(time / n_steps, n_steps, error)
        time, n_steps = (2 * time, 1) if splitting.commutes else (1.5 * time, 2 * n_steps)
    raise NotConverged(
        f"the error is still {error:.1e} at imaginary time {time:.3g}; raise epsilon"
    )


def _overlap(first: HBM, second: HBM) -> float:
    """The logarithm of the inner product of two wavefunctions."""
    shifted = [
        (nodes + first.n_hidden * (nodes >= first.n_visible), tables)
        for nodes, tables in second.groups
    ]
    joined = HBM.from_groups(
        first.n_visible, first.n_hidden + second.n_hidden, first.groups + shifted
    )
    with jax.enable_x64(True):
        return float(exact.log_z(joined))


class IndependentDraws(Draws):
    """Stands in for a run of chains, with exact samples."""

    def __init__(
        self, machine: HBM, estimators: Estimators, seed: Seed, n_chains: int, runner: Runner
    ) -> None:
        super().__init__(runner, n_chains, n_chains * machine.n_nodes)
        self.machine, self.estimators, self.seed = machine, jax.device_put(estimators), seed

    def _batches(self, wanted: int) -> list[Moments]:
        # One size for all calls, so that each machine compiles once.
        size = int(np.clip(_BITS_PER_CALL // self.updates_per_draw, 2, 32)) // 2 * 2
        key = key_of(fork(self.seed, self.draws))
        rows = exact.sample(key, self.machine, size * self.n_chains, hidden=True)
        values = np.asarray(_observe(self.estimators, rows), float)
        self.runner.spend(size * self.updates_per_draw)
        halves = np.split(values.reshape(-1, size, self.n_chains), 2, axis=1)
        return [Moments(size // 2, h.mean(axis=1), h.var(axis=1) * size / 2) for h in halves]


@Program
def _observe(estimators: Estimators, rows: Int[Array, "draws nodes"]) -> Array:
    return estimators(rows.T)
