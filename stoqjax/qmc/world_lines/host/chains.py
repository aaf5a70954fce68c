"""Chains that the hosts' cores sweep, and what is read from them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int8

from stoqjax.arrays import Array
from stoqjax.errors import NotConverged
from stoqjax.qmc.world_lines.derivatives import Integrated
from stoqjax.qmc.world_lines.ends import straight_lines
from stoqjax.qmc.world_lines.estimators import N_NOISES, Snapshots, has_cluster_form
from stoqjax.qmc.world_lines.host.ladders import restarted, total_times
from stoqjax.qmc.world_lines.host.moves import Moves
from stoqjax.qmc.world_lines.host.sweeps import Ladder, Schedule, sweep
from stoqjax.qmc.world_lines.host.tallies import Tallies
from stoqjax.qmc.world_lines.host.teams import Team, team_size
from stoqjax.qmc.world_lines.host.worms import FULL_LEASH, LEASH
from stoqjax.qmc.world_lines.plan import UPDATES_PER_EVENT, Plan
from stoqjax.quantum.observables import Function, evaluate_compiled
from stoqjax.runtime.random import generator
from stoqjax.runtime.runner import Runner
from stoqjax.runtime.sequential import words

# Values that estimators work on at once, which should stay in the cache.
_BATCH_VALUES = 1 << 17
# A leash must leave worms the time for so many hops.
_FEWEST_HOPS = 3


class HostChains:
    """At least `needed` chains, and one for each core. The budget counts the needed ones."""

    device = "cpu"

    def __init__(self, plan: Plan, is_ordered: bool, needed: int, runner: Runner) -> None:
        self._plan, self._needed, self.n_chains = plan, needed, team_size(needed)
        trial = plan.trial(is_ordered, self.n_chains)
        self._moves, self._functions = Moves.of(plan, trial), _compiled(plan)
        self._time, self._is_tempered, self._steps = math.inf, False, 0
        # How often the paths are yet to be doubled, or None once they suit the time and the ladder.
        self._doublings: int | None = None
        bits = straight_lines(trial, plan.model.n_sites)
        log = runner.log(plan.identity if runner.checkpoint else None, self._moves, bits)
        self._team = Team(bits[:, None], generator(plan.seed, 4, is_ordered), runner, log)

    @property
    def moves(self) -> tuple[str, ...]:
        return self._moves.names + ("tempering",) * self._is_tempered

    def updates(self, time: float) -> float:
        events = sum(
            map(
                self._moves.events,
                total_times(self._plan.model, time) if self._is_tempered else [time],
            )
        )
        return UPDATES_PER_EVENT * self._needed * events

    def set_time(self, time: float) -> None:
        doublings = int(math.log2(max(time / self._time, 1))) * (self._plan.beta is None)
        self._time, self._doublings = time, (self._doublings or 0) + doublings

    def rungs(self) -> int:
        return (
            1
            if self._is_tempered or self._plan.has_labels
            else len(total_times(self._plan.model, self._time))
        )

    def temper(self) -> None:
        self._is_tempered, self._doublings = True, self._doublings or 0

    def advance(self, sweeps: int) -> None:
        self._run(sweeps, 1, None, np.empty(0))

    def observe(self, bins: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        plan, functions = self._plan, self._functions
        window, covariances = plan.window(self._time), plan.responses.covariances
        count = plan.n_quantities - N_NOISES - covariances.size

        def add(
            totals: np.ndarray, first: int, records: Snapshots, turns: np.ndarray, integrated: Any
        ) -> None:
            with np.errstate(all="ignore"):  # The caller names what is not finite.
                means, variances = plan.estimators(records, window, turns, functions)
                owners = (first + np.arange(len(turns))) // size
                starts = np.flatnonzero(np.diff(owners, prepend=-1))
                filled = totals[owners[0] : owners[-1] + 1]
                for column, values in enumerate((means, variances + means * means)):
                    sums = np.add.reduceat(values, starts, axis=1).T
                    filled[:, column, :count] += sums[:, :count]
                    filled[:, column, -N_NOISES:] += sums[:, count:]
                for member, own in covariances.members.values():
                    sums = member.totals(integrated, starts, self._time, functions)
                    filled[:, 0, count:][:, own] += sums
                    watched = member.n_watched
                    filled[:, 1, count:][:, own][:, :watched] += sums[:, watched : 2 * watched]

        totals = self._run(bins * size, 1, add, np.zeros((bins, 2, plan.n_quantities))) / size
        if plan.readout.sightings:
            self._check_leashes()
        means, squares = totals.transpose(2, 1, 3, 0)
        with np.errstate(all="ignore"):
            return means, np.maximum(squares - means * means, 0)

    def shots(self, count: int, stride: int) -> Int8[np.ndarray, "count chains sites"]:
        def add(
            totals: np.ndarray, first: int, records: Snapshots, turns: np.ndarray, _: Any
        ) -> None:
            totals[first : first + len(turns)] = records.bits[:, 0]

        nothing = np.zeros((count, self._plan.model.n_sites), np.int8)
        return self._run(count, stride, add, nothing, np.array([0.5])).swapaxes(0, 1)

    def _check_leashes(self) -> None:
        """On a leash of a few hops' time, a worm misses some of what it should sight."""
        leash = FULL_LEASH * self._team.least(lambda ladder: ladder.worm_history[0, LEASH])
        bonds = self._plan.model.bonds
        hops = leash * self._time * np.median(bonds.amplitudes[bonds.flips].max(axis=1))
        if leash < 1.5 and hops < _FEWEST_HOPS:
            raise NotConverged(
                "worms are trapped by other numbers of ones, as where phases separate, and cannot "
                "measure hops beyond the Hamiltonian's own; drop those observables, or ones="
            )

    def _run(
        self,
        draws: int,
        stride: int,
        add: Callable[[np.ndarray, int, Snapshots, np.ndarray, Integrated | None], None] | None,
        nothing: np.ndarray,
        slice_times: np.ndarray | None = None,
    ) -> np.ndarray:
        """Take draws, which `add` folds into each chain's totals. Those come back stacked."""
        plan, time, updates = self._plan, self._time, stride * self.updates(self._time)
        times = total_times(self._plan.model, time) if self._is_tempered else np.array([time])
        events, period = self._moves.events(time), self._moves.cluster_period(time)
        if slice_times is None:
            slice_times = plan.slice_times(time, events)
        probes = plan.responses.probes(slice_times, time, plan.margin, events)
        tallies, slice_times = Tallies.of(plan, probes), probes.times
        setting = self._moves.setting._replace(slice_times=slice_times)
        covariances = plan.responses.covariances
        width = nothing[:1].size + (covariances.width - 2 * covariances.size) * bool(add)
        batch = max(_BATCH_VALUES // (len(slice_times) * plan.slice_work + width), 1)

        def work(ladder: Ladder, totals: np.ndarray, first: int, count: int) -> Ladder:
            if self._doublings is not None and not first:
                ladder = restarted(ladder, self._doublings, len(times))
            for start in range(first, first + count, batch if add else count):
                size = min(batch if add else count, first + count - start)
                # A stride past the last sweep records nothing.
                sweeps, skip = size * stride, stride if add else size * stride + 1
                schedule = Schedule(self._steps + start * stride, sweeps, skip, period, times)
                records = self._moves.records(size if add else 1, len(slice_times))
                room = covariances.room(size if add else 1, time)
                ladder = sweep(
                    ladder, schedule, setting, *self._moves.tables, tallies, records, room
                )
                if add and len(probes.pairs):
                    bits, labels = (part[:, probes.shown[: part.shape[1]]] for part in records[:2])
                    records = records._replace(bits=bits, labels=labels)
                if add:
                    turns = (words(ladder.rng, size) >> 34).astype(np.int32)
                    add(totals, start, records, turns, room)
            if add is None and first + count == draws:  # A warm-up's trapped worms are forgotten.
                ladder.worm_history[:, LEASH] = 1
            return ladder

        self._team.run(work, draws, updates, nothing, stride, times)
        self._steps, self._doublings = self._steps + draws * stride, None
        return nothing if add is None else self._team.totals()


def _compiled(plan: Plan) -> Callable[[tuple[Function, ...], Array], Array]:
    """The user's functions at one width, compiled now since JAX's settings are a thread's."""
    width = int(np.clip(_BATCH_VALUES // plan.slice_work, 1, 256))
    like, programs = np.zeros((plan.model.n_sites, width), np.int8), {}
    for function in (*plan.estimators.functions, *plan.responses.covariances.functions):
        if not has_cluster_form(function):
            jitted = evaluate_compiled.jitted((function,), like)
            programs[id(function)] = jitted.lower((function,), like).compile()

    def evaluated(functions: tuple[Function, ...], bits: Array) -> Array:
        count, program = bits.shape[1], programs[id(functions[0])]
        padded = np.pad(bits, ((0, 0), (0, -count % width)), "edge")
        parts = [program(padded[:, start : start + width]) for start in range(0, count, width)]
        return np.concatenate(jax.device_get(parts), axis=1)[:, :count]

    return evaluated
