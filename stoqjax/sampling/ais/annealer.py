"""Annealing runs, made longer or more numerous until log Z is known well enough."""

import math

import numpy as np

from stoqjax.errors import Unfinished
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.random import Seed
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.ais import mode_search
from stoqjax.sampling.ais.annealing import SEGMENTS, Schedule, segment_variances
from stoqjax.sampling.ais.bounds import LogWeights, Scouts, bracket, one_way
from stoqjax.sampling.ais.heavy_states import HeavyStates, Known
from stoqjax.sampling.ais.runs import MAX_SECTORS, Batches, base_from, base_near
from stoqjax.sampling.ais.stage import Stage
from stoqjax.sampling.choice import Contraction
from stoqjax.sampling.kernels.choosing import KernelChoice
from stoqjax.sampling.starts import farthest_apart
from stoqjax.sampling.targets import MAX_HARDNESS, NO_STATE, Target
from stoqjax.stats import Estimate

_PILOT_STEPS = 2 * SEGMENTS
_PILOTS = 3
# Past this much work for the shortest run, a hopeless call is refused on a guess instead.
_DEAR_PILOT = 1e10
# The variance of the log-weights above which longer runs beat more runs, and the one aimed at.
_MAX_VARIANCE, _GOOD_VARIANCE = 0.8, 0.4
_BATCHES_PER_LENGTH = 4
# The squared error of one run above which heavy states are sought, and the work first allowed.
_UNEVEN, _COLLECTING = 4.0, 5e8
# Work that nobody notices is always spent, on two more batches.
_NEGLIGIBLE = 1e8
# The share of the scouts that may return to modes that earlier scouts showed to be missed.
_RETURNING = 1 / 4
# After this share of the budget, a call is refused if even this share of its forecast overruns.
_TRIAL_SHARE, _OPTIMISM = 1 / 32, 1 / 4
# A variance of the reverse log-weights that calls for scouts at once; one in so many checks it.
_WIDE_SPREAD, _SUSPECT_STRIDE = 8.0, 16


class _ContractionWins(Exception):
    pass


class Annealer:
    """Estimates the mean log Z of a target's cases, which may have unequal `shares`.

    `rows` are visible states of high weight.
    """

    def __init__(
        self,
        target: Target,
        seed: Seed,
        runner: Runner,
        rows: np.ndarray | None = None,
        kernel: KernelChoice | None = None,
        shares: np.ndarray | None = None,
    ) -> None:
        self.shares = shares
        self.target, self.runner, self.rows, self._spent_before = target, runner, rows, runner.spent
        self.batches, self._is_chosen = Batches(target, seed, runner, kernel), kernel is not None
        self.heavy, self.known = HeavyStates(target, self.batches.layers), Known()
        self.best: Estimate | None = None
        # The columns and states of the last scouts that widened the error past the tolerance.
        self._suspects = np.zeros(0, int), np.zeros((target.n_nodes, 0), np.int8)
        self._is_scouted = False

    @property
    def spent(self) -> float:
        return self.runner.spent - self._spent_before

    def estimate(self, atol: float, contraction: Contraction) -> Estimate | None:
        """An estimate within `atol`, or None as soon as contraction is the cheaper way."""
        self.atol, self.contraction = atol, contraction
        try:
            self._reserve(shortest := (_PILOTS + 4) * _PILOT_STEPS)
            if shortest * self.batches.step_cost > _DEAR_PILOT:
                # Even independent draws need the squared length of the path, over atol squared.
                self._reserve((self.target.length / atol) ** 2 / (2 * self.batches.chains))
            self.target.check_room(self.batches.chains)
            return self._refine(self._pilot())
        except _ContractionWins:
            return None
        except Unfinished as error:
            reached = f" The estimate so far is {self.best}." if self.best else ""
            if self.best and not self._is_scouted:
                reached += " No search for missed modes has gone into that error."
            if self.best and self.best.value == -math.inf:
                reached = NO_STATE
            raise type(error)(f"{error}.{reached}", self.best) from None

    def _reserve(self, steps: float) -> None:
        cost = steps * self.batches.step_cost
        if self.contraction.beats(hardware().compile_cost + self.spent + cost):
            raise _ContractionWins
        self.runner.reserve(cost, f"an error of {self.atol:.2g}")

    def _pilot(self) -> Schedule:
        target, batches = self.target, self.batches
        if self._is_chosen:
            batches.bind(batches.kernel, 1.0)
        else:
            # Under hard constraints, single nodes may be stuck at every temperature that matters.
            batches.bind("cluster" if target.has_zeros else target.local_kernel, 1.0)
        given, ends = np.zeros(0) if self.rows is None else self.rows.mean(axis=0), []
        if batches.layers:
            batches.bases[: len(given), 0] = base_near(given)
        schedule = Schedule.of(np.linspace(0, 1, SEGMENTS + 1) ** 2, _PILOT_STEPS)
        for _ in range(_PILOTS):
            self._reserve(_PILOT_STEPS)
            batch = batches.forward(schedule)
            variances = segment_variances(batch.gains)
            schedule = schedule.retuned(variances, _PILOT_STEPS)
            if batches.layers:
                # From uniform bits, runs may reach the main modes in very wrong proportions.
                ends.append(batch.bits[len(given) :])
                batches.bases[len(given) :, 0] = base_from(np.hstack(ends))
        return Schedule.of(schedule.knots, _PILOT_STEPS * np.clip(variances.sum(), 1, 4))

    def _refine(self, schedule: Schedule) -> Estimate:
        atol, batches, stage = self.atol, self.batches, Stage(schedule)
        spread_before, patience = math.inf, _BATCHES_PER_LENGTH
        while True:
            ends = self._batch(stage)
            estimate = self._bracket(stage)
            is_due = not stage.batches & (stage.batches - 1)
            if estimate.error <= atol and (self.spent > _NEGLIGIBLE or stage.batches > 2):
                if stage.scouts is None:
                    ends, is_due = np.hstack([ends, self._scout(stage)]), True
                    estimate = self._bracket(stage)
                if estimate.error <= atol:
                    return estimate
            elif self._is_split_in_two(stage, spread_before):
                ends = np.hstack([ends, self._scout(stage, stage.heaviest)])
                estimate = self._bracket(stage)
            if estimate.error <= atol or (estimate.error < 1.3 * atol and stage.batches == 1):
                continue

            variance, steps = stage.variances.sum(), stage.schedule.steps
            of_one_run = estimate.error**2 * stage.runs.size
            ahead = 2 * steps * batches.step_cost * stage.batches * (estimate.error / atol) ** 2
            is_uneven = variance < _MAX_VARIANCE and of_one_run > _UNEVEN and ahead > _COLLECTING
            is_collected = is_due and is_uneven and self._collect(ends, stage)
            if is_collected or self._split(ends[:, : batches.chains], stage):
                stage = Stage(stage.schedule)
                continue
            # Mode weights scatter however slow the run, and only more runs average them.
            may_help = stage.spread < 0.7 * spread_before or stage.batches >= patience
            is_soft = stage.allowed < 0.5
            if is_soft and batches.hardness < MAX_HARDNESS:
                batches.bind(batches.kernel, 2 * batches.hardness)
            least = variance * steps / (2 * batches.chains * atol**2)
            if self.spent > max(_DEAR_PILOT, _TRIAL_SHARE * self.runner.limit):
                least = max(least, _OPTIMISM * stage.steps_needed(estimate.error, atol))
            self._reserve(max(least - steps * stage.batches, 0))
            if is_soft or variance > _MAX_VARIANCE or (stage.spread > _MAX_VARIANCE and may_help):
                growth = np.clip(max(variance, min(stage.spread, 1.2)) / _GOOD_VARIANCE, 2, 6)
                spread_before, patience = stage.spread, max(patience, 2 * stage.batches)
                stage = Stage(stage.schedule.retuned(stage.variances, steps * growth))

    def _is_split_in_two(self, stage: Stage, spread_before: float) -> bool:
        """Whether longer runs have come upon a mode that they reach far too seldom."""
        may_split = self.batches.layers and stage.scouts is None and self.spent > _DEAR_PILOT
        return bool(may_split and stage.spread > max(spread_before, _WIDE_SPREAD))

    def _batch(self, stage: Stage) -> np.ndarray:
        """Add runs forward and in reverse to the stage, and return where the forward ones end."""
        batches = self.batches
        self._reserve(2 * stage.schedule.steps)
        bits, gains, every = batches.forward(stage.schedule)
        allowed = batches.allowed(bits)
        forward = np.where(allowed & batches.at_home(bits) & self._unknown(bits), every, -np.inf)
        weights = np.where(np.isfinite(forward).any(axis=1, keepdims=True), forward, every)
        weights = np.exp(weights - weights.max(axis=1, keepdims=True))
        # Systematic resampling, of all cases at once.
        along = np.cumsum(weights / weights.mean(axis=1, keepdims=True))
        chosen = np.searchsorted(
            along, np.arange(batches.chains) + batches.rng.uniform(0.001, 0.999)
        )
        back = batches.reverse(stage.schedule, bits[:, chosen])
        both = np.stack([gains, back.gains], axis=1).reshape(len(gains), 2, batches.cases, -1)
        runs = LogWeights(forward[:, None], back.log_z[:, None])
        stage.add(runs, segment_variances(both).mean(axis=(1, 2)), allowed.mean())
        if back.log_z.max() >= stage.runs.reverse.max():
            stage.heaviest = bits[:, chosen[back.log_z.argmax()]]
        stage.travel = abs(gains.sum(axis=0).mean())
        return bits

    def _scout(self, stage: Stage, suspect: np.ndarray | None = None) -> np.ndarray:
        """Add reverse runs from many different modes to the stage, and return their starts."""
        batches, steps = self.batches, stage.schedule.steps
        self._reserve(steps * (9 + batches.bases.any()) / 8)
        bits = mode_search.settled(batches, steps / 8, self.rows)
        if suspect is not None:
            bits[:, ::_SUSPECT_STRIDE] = suspect[:, None]
        # A mode that was once found must not be lost to a less lucky search.
        columns, states = self._suspects
        is_open = self.known.lacks(self.heavy.keys(states))
        bits[:, columns[is_open]] = states[:, is_open]
        batch = batches.reverse(stage.schedule, bits)
        back = np.where(batches.allowed(bits) & self._unknown(bits), batch.log_z, -np.inf)
        stage.scouts, columns = Scouts(back, np.full(back.shape, np.inf)), columns[:0]
        if self._bracket(stage).error > self.atol:
            self._reserve(2 * steps)
            batch, seen = batch._replace(log_z=back), stage.runs.forward.max(axis=(1, 2))[:, None]
            stage.missed = mode_search.weigh(
                batches, self.heavy, self.known, batch, seen, stage.schedule
            )
            stage.scouts = Scouts(back, stage.missed.ceilings.reshape(back.shape))
            columns = np.flatnonzero(stage.missed.ceilings > -np.inf)
            ranks, most = -stage.missed.ceilings[columns], int(_RETURNING * batches.chains)
            columns = columns[farthest_apart(bits[:, columns], ranks, most)]
        self._suspects = columns, bits[:, columns]
        return bits

    def _split(self, ends: np.ndarray, stage: Stage) -> bool:
        """Give the modes that the scouts have weighed a sector of their own, if there are any."""
        batches, (ceilings, means, log_z) = self.batches, stage.missed
        count = batches.bases.shape[1]
        if means is None or count == MAX_SECTORS:
            return False
        # A split starts the runs afresh, so a mode that fits within the error is left in it.
        if ceilings.max() < stage.lowest + math.log(math.expm1(min(1.4 * self.atol, 1))):
            return False
        masses = np.full(count, -np.inf)
        np.logaddexp.at(masses, batches.sectors, np.logaddexp.reduce(stage.runs.forward[0]))
        batches.add_sector(means, ends, np.append(masses - math.log(stage.runs.size), log_z))
        return True

    def _collect(self, ends: np.ndarray, stage: Stage) -> bool:
        """Look for heavy states. True if they are to be summed exactly from now on."""
        if self.batches.cases > 1:
            return False
        if stage.scouts is None:
            ends = np.hstack([ends, mode_search.settled(self.batches, _PILOT_STEPS, self.rows)])
        allowance = min(max(self.spent, _COLLECTING), (self.runner.limit - self.runner.spent) / 2)
        self.runner.spend(int(self.heavy.grow(ends, stage.lowest, allowance)))
        found = self.heavy.known()
        noticeable = max(stage.lowest, found.log_sum) + math.log(min(self.atol, 0.1) / 2)
        is_better = found.log_sum > np.logaddexp(self.known.log_sum, noticeable)
        if is_adopted := bool(is_better and found.log_edge < noticeable):
            self.known = found
        return is_adopted

    def _bracket(self, stage: Stage) -> Estimate:
        _, known, edge = self.known
        estimate, doubt = bracket(stage.runs, stage.scouts, known, self.shares), 0.0
        if math.isfinite(value := estimate.value):
            # States next to the known ones, or as likely as one run, may be beyond the runs' reach.
            doubt = math.exp(edge - value) + math.exp(known - value) / stage.runs.size
            rounding = np.finfo(stage.schedule.knots.dtype).eps / 2
            doubt += rounding * stage.travel
            stage.lowest = value - estimate.error
        estimate = Estimate(value, math.hypot(estimate.error, doubt))
        # Until its own scouts have run, a stage knows nothing of modes that earlier ones found.
        if stage.scouts is not None or not len(self._suspects[0]):
            self.best, self._is_scouted = estimate, stage.scouts is not None
            self.one_way = one_way(stage.runs, known)
        return estimate

    def _unknown(self, bits: np.ndarray) -> np.ndarray:
        return self.known.lacks(self.heavy.keys(bits)).reshape(self.batches.cases, -1)
