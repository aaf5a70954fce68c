"""Chains of glued replicas on the hosts' cores. A draw is a sweep of every rung."""

import math

import numpy as np
from jaxtyping import Int

from stoqjax.qmc.world_lines.host.ladders import doubled, total_times
from stoqjax.qmc.world_lines.host.sweeps import Ladder
from stoqjax.qmc.world_lines.host.teams import Team, team_size
from stoqjax.qmc.world_lines.host.worms import HISTORY, LEASH
from stoqjax.qmc.world_lines.plan import UPDATES_PER_EVENT
from stoqjax.qmc.world_lines.replicas.moves import GluedMoves
from stoqjax.qmc.world_lines.replicas.plan import Replicas, chances
from stoqjax.qmc.world_lines.replicas.sweeps import Schedule, sweep
from stoqjax.runtime.random import generator
from stoqjax.runtime.runner import Runner


class ReplicaChains:
    """Quantities are pairs: of tallies, and then of a probe on two rungs."""

    device = "cpu"

    def __init__(
        self,
        replicas: Replicas,
        region: Int[np.ndarray, " region"],
        is_ordered: bool,
        needed: int,
        runner: Runner,
    ) -> None:
        plan, self._chances, self.n_tallies = replicas.plan, chances(len(region)), 2 * len(region)
        self._plan, self._needed, self.n_chains = plan, needed, team_size(needed)
        n_states = 2 * len(self._chances) * self.n_chains
        self._model = replicas.whole.model
        self._moves = GluedMoves(replicas, region, is_ordered, n_states)
        # How often the paths are yet to be doubled, or None once they suit the time and the ladder.
        self._doublings: int | None = None
        self._time, self._steps, self._is_tempered = math.inf, 0, False
        bits = replicas.whole.straight_lines(self._moves.trial, self.n_chains)
        # Each region takes numbers of its own, so that the entropies' errors are independent.
        rng = generator(plan.seed, 6, is_ordered, *region.tolist())
        log = runner.log(plan.seed, self._moves.at(1.0), self._moves.tables, bits)
        self._team = Team(bits, rng, runner, log)

    @property
    def moves(self) -> tuple[str, ...]:
        return self._moves.single.names + ("tempering",) * self._is_tempered

    def updates(self, time: float) -> float:
        rhythm = self._moves.at(time)
        hot = self._moves.hot_events(self._hot_times(rhythm.time)) if self._is_tempered else 0
        return UPDATES_PER_EVENT * self._needed * (len(self._chances) * rhythm.events + hot)

    def set_time(self, time: float) -> None:
        self._time, self._doublings = time, int(math.log2(max(time / self._time, 1)))

    def rungs(self) -> int:
        if self._is_tempered or self._plan.has_labels:
            return 1
        return 1 + len(self._hot_times(self._moves.at(self._time).time))

    def temper(self) -> None:
        self._is_tempered = True

    def advance(self, sweeps: int) -> None:
        self._run(1, sweeps, is_warm_up=True)

    def observe(self, bins: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        self._run(bins, size, is_warm_up=False)
        means = self._team.totals().transpose(1, 2, 0) / size
        variances = np.maximum(1 - means * means, 0)
        variances[:, : self.n_tallies] = 0
        return means, variances

    def _hot_times(self, time: float) -> np.ndarray:
        return total_times(self._model, time)[:0:-1]

    def _run(self, bins: int, size: int, is_warm_up: bool) -> None:
        time, stages, window, repeats, _ = self._moves.at(self._time)
        hot = self._hot_times(time) if self._is_tempered else np.empty(0)
        times = np.append(hot, np.full(len(self._chances), time))
        padded = np.pad(self._chances, (len(hot), 0), "edge")
        fixed = repeats, self._plan.has_labels, len(hot), padded, times

        def work(ladder: Ladder, totals: np.ndarray, first: int, count: int) -> Ladder:
            if self._doublings is not None and not first:
                ladder = _restarted(ladder, self._doublings, len(self._chances), len(hot))
            schedule = Schedule(self._steps + first, count, size, first, *fixed)
            ladder = sweep(ladder, schedule, stages, window, *self._moves.tables, totals)
            if is_warm_up and first + count == size:  # Its trapped worms are forgotten.
                ladder.worm_history[:, LEASH] = 1
            return ladder

        nothing = np.zeros((bins, self.n_tallies + 2 * self._plan.n_probes))
        self._team.run(work, bins * size, self.updates(self._time), nothing, size, times)
        self._steps, self._doublings = self._steps + bins * size, None


def _restarted(ladder: Ladder, doublings: int, n_kept: int, n_hot: int) -> Ladder:
    """The last rungs, after copies of the first of them. Worms keep a history for each stage."""
    rungs = np.pad(np.arange(len(ladder.bits))[-n_kept:], (n_hot, 0), "edge")
    times, groups = zip(*(doubled(ladder, rung, doublings) for rung in rungs), strict=True)
    return ladder._replace(
        bits=ladder.bits[rungs],
        starts=np.cumsum([0, *map(len, times)]),
        times=np.concatenate(times),
        groups=np.concatenate(groups),
        worm_history=np.ones((2 * len(times), HISTORY)),
    )
