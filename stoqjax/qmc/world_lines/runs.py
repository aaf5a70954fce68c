"""Runs of chains on the machines of one Hamiltonian, over a grid of time steps and total times."""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.machines import Machine
from stoqjax.qmc import STOPPING
from stoqjax.qmc.world_lines.chains import Draws, WatchedChains, Welford
from stoqjax.qmc.world_lines.contraction import IndependentDraws
from stoqjax.qmc.world_lines.ergodicity import check_moves
from stoqjax.qmc.world_lines.estimators import Bound, bind_estimators
from stoqjax.qmc.world_lines.shape_padding import Room
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.circuit import attach, world_lines
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.observables import Observables
from stoqjax.quantum.scales import bottlenecks, coupling_matrix, site_scales, symmetry_breaking
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import pad_rows
from stoqjax.runtime.random import Seed, fork, generator, key_of
from stoqjax.runtime.runner import Runner
from stoqjax.sampling import sample
from stoqjax.sampling.kernels.paths import Paths
from stoqjax.sampling.kernels.planning import Plan
from stoqjax.sampling.kernels.sweep import Sweep

MAX_R_HAT = 1.1
# The time step at fineness 0, times the largest local frequency; and the steps at length 0.
_BASE_STEP = 1.3
_BASE_STEPS = 12
# The shortest total time, times the smallest local frequency.
_SHORTEST_TIME = 6.0
# Watched world lines: some spread evenly, and those at the ends of the weakest bonds.
_SPREAD_PROBES = 8
_WATCHED_BONDS = 16
# The memory above which a spin keeps its value.
_ORDERED = 0.25
# Ordered regions couple at high order, so they get this time, times the typical frequency.
_PATCHY_TIME = 400.0
# Sweeps per cluster move, unless more frequent ones pay.
_RELAXED_PERIOD = 4
# Cluster moves that have not mixed the chains in this many draws are not worth their cost.
_CLUSTER_PATIENCE = 400
# After this many draws, chains have failed if agreeing would take this share of the budget.
_MIXING_DRAWS = 1500
_MIXING_SHARE = 0.02
_CHAINS = 32
# A bit of the state needs this many bytes, with its working memory.
_BYTES_PER_BIT = 30
_SINGLE_PRECISION = 2e-7


class Level(NamedTuple):
    """Each unit of `fineness` halves the time step, and each unit of `length` doubles the time."""

    fineness: int
    length: int

    def shifted(self, finer: int, longer: int) -> "Level":
        return Level(self.fineness + finer, self.length + longer)


class Read(NamedTuple):
    """`spread` is that of single draws. `floor` is the error from rounding and unseen events."""

    mean: np.ndarray
    error: np.ndarray
    spread: np.ndarray
    floor: np.ndarray


class Ensemble(NamedTuple):
    run: Draws
    bound: Bound

    def read(self, entries: slice) -> Read:
        summary, size = self.run.summary(), len(self.bound.units)
        units = np.append(self.bound.units, np.ones(len(summary.mean) - size))
        constants, jumps = (
            pad_rows(a, len(units)) for a in (self.bound.constants, self.bound.jumps)
        )
        floor = jumps / (summary.draws * summary.chains) + _SINGLE_PRECISION * np.abs(summary.mean)
        widths = (
            np.hypot(STOPPING * summary.error, floor),
            summary.error * np.sqrt(summary.ess),
            floor,
        )
        mean = constants + units * summary.mean
        return Read(mean[entries], *((units * width)[entries] for width in widths))


class Ensembles:
    """Builds each level's run when it is first needed, and hands it out converged."""

    def __init__(
        self,
        seed: Seed,
        stoquastic: Hamiltonian,
        splitting: Splitting,
        observables: Observables,
        runner: Runner,
        contracts: bool,
        start: Machine | None,
    ) -> None:
        self.seed, self.observables, self.runner, self.start = seed, observables, runner, start
        self.splitting, self.contracts = splitting, contracts
        frequencies = site_scales(stoquastic).frequency
        frequencies = frequencies[frequencies > 0] if frequencies.any() else np.ones(1)
        self.base_step = _BASE_STEP / frequencies.max()
        shortest = _SHORTEST_TIME / frequencies.min() / (_BASE_STEPS * self.base_step)
        self.patchy_time = _PATCHY_TIME / np.median(frequencies)
        self.shortest_length = max(0, int(np.ceil(np.log2(shortest))))

        pairs, self.bonds = bottlenecks(coupling_matrix(stoquastic))
        self.field = symmetry_breaking(stoquastic)
        self.n_watched = min(
            _WATCHED_BONDS, np.count_nonzero(self.bonds * self.time(Level(0, 1)) < 1)
        )
        spread = np.linspace(0, stoquastic.n_sites - 1, _SPREAD_PROBES)
        self.probes = np.append(spread, pairs[: self.n_watched]).astype(np.int32)

        one_step = self.splitting.circuit(self.base_step, 1)
        if not self.contracts:
            check_moves(one_step)
        hops = any(np.isinf(energies).any() for energies in one_step.energies)
        # Whether every sweep has a cluster move; None until chains first prove slow.
        self.eager: bool | None = None
        # With hopping alone, a world line could only flip whole, which loops do as well.
        flips_one = any(part.n_flipped == 1 for part in stoquastic.flips())
        self.lines_move = not hops or flips_one or start is not None
        self.n_chains = hardware().chains(_CHAINS, 16 * _BASE_STEPS * stoquastic.n_sites)
        self.tile = 512 if hardware().is_cpu else None
        self.built: dict[Level, Ensemble] = {}
        self.failure: NotConverged | None = None
        self._room = Room()

    def time(self, level: Level) -> float:
        return _BASE_STEPS * self.base_step * 2.0**level.length

    def n_steps(self, level: Level) -> int:
        return 3 if self.splitting.commutes else int(_BASE_STEPS * 2.0 ** sum(level))

    def unresolved(self, level: Level) -> float:
        """The summed strength of the weak bonds and fields that may not have acted by this time.

        They act slowly only on world lines that keep their value for long, as in an ordered phase.
        """
        memory = self._memory(level)
        # Where a term's own sites are not watched, the slowest site stands in for them.
        scales = np.append(self.bonds, self.field)
        memories = np.full(len(scales), memory.max())
        memories[: self.n_watched] = np.sqrt(memory[_SPREAD_PROBES:].reshape(-1, 2).prod(axis=1))
        return float(scales[(scales * self.time(level) < 1) & (memories > _ORDERED)].sum())

    def is_patchy(self, level: Level) -> bool:
        """Whether ordered regions lie among fluctuating sites, and may yet align."""
        memory = self._memory(level)
        mixed = memory.max() > max(_ORDERED, 2 * memory.min())
        return bool(mixed and self.time(level) < self.patchy_time)

    def _memory(self, level: Level) -> np.ndarray:
        """For each watched spin, the variance of its average over the middle third of the time."""
        return 4 * self[level].read(slice(-len(self.probes), None)).spread ** 2

    def __getitem__(self, level: Level) -> Ensemble:
        if level not in self.built:
            self.built[level] = self._build(level)
        run = self.built[level].run
        if isinstance(run, WatchedChains):
            self._converge(run, level)
        elif not run.draws:
            run.extend(32)
        return self.built[level]

    def _build(self, level: Level) -> Ensemble:
        n_steps = self.n_steps(level)
        step = self.time(level) / n_steps
        flips = sum(bank.sites[:, : bank.n_flipped].size for bank in self.splitting.generators)
        if flips * n_steps * _CHAINS * _BYTES_PER_BIT > hardware().memory:
            raise NotConverged(
                f"{n_steps:,} time steps of {step:.2g} are needed, and their chains would not fit "
                "in memory; loosen rtol, or narrow the range of the terms' sizes"
            )
        circuit = self.splitting.circuit(step, n_steps, keep_slices=True)
        machine, seed = circuit.to_hbm(), fork(self.seed, level.fineness + 1, level.length + 2)

        def estimators(slots: np.ndarray) -> Bound:
            arguments = self.splitting, step, circuit, n_steps, slots, self.observables
            return bind_estimators(*arguments, self.probes, self.tile)

        if self.contracts:
            bound = estimators(np.arange(machine.n_nodes, dtype=np.int32))
            draws = IndependentDraws(machine, bound.estimators, seed, _CHAINS, self.runner)
            return Ensemble(draws, bound)
        lines = world_lines(circuit.wiring)
        for ends in (lines.starts[:-1], lines.starts[1:] - 1):
            machine = attach(machine, self.start, lines.nodes[ends])
        units = np.arange(len(lines.nodes), machine.n_nodes, dtype=np.int32)
        lengths = np.append(np.diff(lines.starts), np.ones_like(units)).astype(np.int32)
        paths = Paths(np.append(lines.nodes, units), lengths)
        plan = Plan(machine.topology, paths, np.empty(0, np.int32), None, True)
        bound, n_slots = estimators(plan.sweep.slots), plan.sweep.n_slots
        kernel = plan.bind_in_slots(machine, self.tile)
        assert isinstance(kernel, Sweep)
        if not self.lines_move:
            kernel = dataclasses.replace(kernel, tapes=())
        estimates = bound.estimators
        if hardware().is_cpu:
            kernel, estimates = self._room.fit((kernel, estimates), n_slots)
        # Long world lines fill a card by themselves, and further chains might not fit.
        n_chains = min(self.n_chains, hardware().chains(_CHAINS, n_slots))
        # Straight world lines are never forbidden.
        if self.start is None:
            values = generator(seed).integers(2, size=(circuit.n_sites, n_chains))
        else:
            values = self._draws_of_start[:, :n_chains]
        bits = np.zeros((n_slots, n_chains), np.int8)
        bits[plan.sweep.slots[paths.nodes]] = np.repeat(values.astype(np.int8), lengths, axis=0)
        observer = Welford(estimates, self.observables.size + 1 + len(self.probes))
        return Ensemble(WatchedChains(kernel, observer, seed, bits, _CHAINS, self.runner), bound)

    @cached_property
    def _draws_of_start(self) -> np.ndarray:
        """States that the start allows: its sites, then its hidden nodes for either end."""
        assert self.start is not None
        drawn = sample(key_of(self.seed), self.start, self.n_chains, hidden=True)
        return np.concatenate([drawn.visible, drawn.hidden, drawn.hidden], axis=1).T

    def _converge(self, run: WatchedChains, level: Level) -> None:
        def converges(max_draws: float) -> bool:
            run.set_cluster_period(1 if self.eager or not self.lines_move else _RELAXED_PERIOD)
            return run.converge(MAX_R_HAT, max_draws)

        # A short run understates the autocorrelation, so it is judged at each visit.
        converges(1)
        if self.eager is None and run.summary().autocorrelation > 2.5 * _RELAXED_PERIOD:
            self.eager = True
        if self.eager and not converges(_CLUSTER_PATIENCE):
            self.eager = False
        affordable = _MIXING_SHARE * self.runner.limit / run.updates_per_draw
        while not converges(max(_MIXING_DRAWS, 1.5 * run.draws)):
            r_hat = run.summary().r_hat.max()
            if run.draws * (r_hat**2 - 1) / (MAX_R_HAT**2 - 1) > affordable:
                raise NotConverged(
                    f"world-line and cluster moves do not mix at time {self.time(level):.3g}: "
                    f"R-hat is {r_hat:.2f} after {run.draws:,} sweeps, as in a glass, a large "
                    "crystal, or hopping in a strong field; raise max_updates, loosen rtol, or use "
                    "a smaller system"
                )
