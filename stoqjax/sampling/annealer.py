"""Annealing runs, made longer or more numerous until log Z is known well enough."""

import math

import numpy as np

from stoqjax.arrays import Array
from stoqjax.errors import NotConverged
from stoqjax.sampling import scouts
from stoqjax.sampling.annealing import SEGMENTS, Schedule, segment_variances
from stoqjax.sampling.brackets import Runs, Scouts, bracket, one_way
from stoqjax.sampling.choice import Contraction
from stoqjax.sampling.driver import Budget
from stoqjax.sampling.peaks import Known, Peaks
from stoqjax.sampling.phases import Phase
from stoqjax.sampling.starts import farthest_apart
from stoqjax.sampling.targets import COMPILE_COST, MAX_HARDNESS, NO_STATE, Target
from stoqjax.sampling.walks import MAX_SECTORS, Walks, base_from, base_near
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
    """Estimates the mean log Z of a target's cases. `rows` are visible states of high weight."""

    def __init__(
        self, target: Target, seed: Array, budget: Budget, rows: np.ndarray | None = None
    ) -> None:
        self.target, self.budget, self.rows, self._spent_before = target, budget, rows, budget.spent
        self.walks = Walks(target, seed, budget)
        self.peaks, self.known = Peaks(target, self.walks.layers), Known()
        self.best: Estimate | None = None
        # The columns and states of the last scouts that widened the error past the tolerance.
        self._suspects = np.zeros(0, int), np.zeros((target.n_nodes, 0), np.int8)
        self._is_scouted = False

    @property
    def spent(self) -> float:
        return self.budget.spent - self._spent_before

    def estimate(self, atol: float, contraction: Contraction) -> Estimate | None:
        """An estimate within `atol`, or None as soon as contraction is the cheaper way."""
        self.atol, self.contraction = atol, contraction
        try:
            self._reserve(shortest := (_PILOTS + 4) * _PILOT_STEPS)
            if shortest * self.walks.step_cost > _DEAR_PILOT:
                # Even independent draws need the squared length of the path, over atol squared.
                self._reserve((self.target.length / atol) ** 2 / (2 * self.walks.chains))
            self.target.check_room(self.walks.chains)
            return self._refine(self._pilot())
        except _ContractionWins:
            return None
        except NotConverged as error:
            reached = f" The estimate so far is {self.best}." if self.best else ""
            if self.best and not self._is_scouted:
                reached += " No search for missed modes has gone into that error."
            if self.best and self.best.value == -math.inf:
                reached = NO_STATE
            raise NotConverged(f"{error}.{reached}", self.best) from None

    def _reserve(self, steps: float) -> None:
        cost = steps * self.walks.step_cost
        if self.contraction.beats(COMPILE_COST + self.spent + cost):
            raise _ContractionWins
        self.budget.reserve(cost, f"an error of {self.atol:.2g}")

    def _pilot(self) -> Schedule:
        target, walks = self.target, self.walks
        # Under hard constraints, single nodes may be stuck at every temperature that matters.
        walks.bind("cluster" if target.has_zeros else target.local_kernel, 1.0)
        given, ends = np.zeros(0) if self.rows is None else self.rows.mean(axis=0), []
        if walks.layers:
            walks.bases[: len(given), 0] = base_near(given)
        schedule = Schedule.of(np.linspace(0, 1, SEGMENTS + 1) ** 2, _PILOT_STEPS)
        for _ in range(_PILOTS):
            self._reserve(_PILOT_STEPS)
            batch = walks.forward(schedule)
            variances = segment_variances(batch.gains)
            schedule = schedule.retuned(variances, _PILOT_STEPS)
            if walks.layers:
                # From uniform bits, runs may reach the main modes in very wrong proportions.
                ends.append(batch.bits[len(given) :])
                walks.bases[len(given) :, 0] = base_from(np.hstack(ends))
        return Schedule.of(schedule.knots, _PILOT_STEPS * np.clip(variances.sum(), 1, 4))

    def _refine(self, schedule: Schedule) -> Estimate:
        atol, walks, phase = self.atol, self.walks, Phase(schedule)
        spread_before, patience = math.inf, _BATCHES_PER_LENGTH
        while True:
            ends = self._batch(phase)
            estimate = self._bracket(phase)
            is_due = not phase.batches & (phase.batches - 1)
            if estimate.error <= atol and (self.spent > _NEGLIGIBLE or phase.batches > 2):
                if phase.scouts is None:
                    ends, is_due = np.hstack([ends, self._scout(phase)]), True
                    estimate = self._bracket(phase)
                if estimate.error <= atol:
                    return estimate
            elif self._is_split_in_two(phase, spread_before):
                ends = np.hstack([ends, self._scout(phase, phase.heaviest)])
                estimate = self._bracket(phase)
            if estimate.error <= atol or (estimate.error < 1.3 * atol and phase.batches == 1):
                continue

            variance, steps = phase.variances.sum(), phase.schedule.steps
            of_one_run = estimate.error**2 * phase.runs.size
            ahead = 2 * steps * walks.step_cost * phase.batches * (estimate.error / atol) ** 2
            is_uneven = variance < _MAX_VARIANCE and of_one_run > _UNEVEN and ahead > _COLLECTING
            is_collected = is_due and is_uneven and self._collect(ends, phase)
            if is_collected or self._split(ends[:, : walks.chains], phase):
                phase = Phase(phase.schedule)
                continue
            # Mode weights scatter however slow the run, and only more runs average them.
            may_help = phase.spread < 0.7 * spread_before or phase.batches >= patience
            is_soft = phase.allowed < 0.5
            if is_soft and walks.hardness < MAX_HARDNESS:
                walks.bind(walks.kernel, 2 * walks.hardness)
            least = variance * steps / (2 * walks.chains * atol**2)
            if self.spent > max(_DEAR_PILOT, _TRIAL_SHARE * self.budget.limit):
                least = max(least, _OPTIMISM * phase.steps_needed(estimate.error, atol))
            self._reserve(max(least - steps * phase.batches, 0))
            if is_soft or variance > _MAX_VARIANCE or (phase.spread > _MAX_VARIANCE and may_help):
                growth = np.clip(max(variance, min(phase.spread, 1.2)) / _GOOD_VARIANCE, 2, 6)
                spread_before, patience = phase.spread, max(patience, 2 * phase.batches)
                phase = Phase(phase.schedule.retuned(phase.variances, steps * growth))

    def _is_split_in_two(self, phase: Phase, spread_before: float) -> bool:
        """Whether longer runs have come upon a mode that they reach far too seldom."""
        may_split = self.walks.layers and phase.scouts is None and self.spent > _DEAR_PILOT
        return bool(may_split and phase.spread > max(spread_before, _WIDE_SPREAD))

    def _batch(self, phase: Phase) -> np.ndarray:
        """Add runs forward and in reverse to the phase, and return where the forward ones end."""
        walks = self.walks
        self._reserve(2 * phase.schedule.steps)
        bits, gains, every = walks.forward(phase.schedule)
        allowed = walks.allowed(bits)
        forward = np.where(allowed & walks.at_home(bits) & self._unknown(bits), every, -np.inf)
        weights = np.where(np.isfinite(forward).any(axis=1, keepdims=True), forward, every)
        weights = np.exp(weights - weights.max(axis=1, keepdims=True))
        # Systematic resampling, of all cases at once.
        along = np.cumsum(weights / weights.mean(axis=1, keepdims=True))
        chosen = np.searchsorted(along, np.arange(walks.chains) + walks.rng.uniform(0.001, 0.999))
        back = walks.reverse(phase.schedule, bits[:, chosen])
        both = np.stack([gains, back.gains], axis=1).reshape(len(gains), 2, walks.cases, -1)
        runs = Runs(forward[:, None], back.log_z[:, None])
        phase.add(runs, segment_variances(both).mean(axis=(1, 2)), allowed.mean())
        if back.log_z.max() >= phase.runs.reverse.max():
            phase.heaviest = bits[:, chosen[back.log_z.argmax()]]
        phase.travel = abs(gains.sum(axis=0).mean())
        return bits

    def _scout(self, phase: Phase, suspect: np.ndarray | None = None) -> np.ndarray:
        """Add reverse runs from many different modes to the phase, and return their starts."""
        walks, steps = self.walks, phase.schedule.steps
        self._reserve(steps * (9 + walks.bases.any()) / 8)
        bits = scouts.settled(walks, steps / 8, self.rows)
        if suspect is not None:
            bits[:, ::_SUSPECT_STRIDE] = suspect[:, None]
        # A mode that was once found must not be lost to a less lucky search.
        columns, states = self._suspects
        is_open = self.known.lacks(self.peaks.keys(states))
        bits[:, columns[is_open]] = states[:, is_open]
        batch = walks.reverse(phase.schedule, bits)
        back = np.where(walks.allowed(bits) & self._unknown(bits), batch.log_z, -np.inf)
        phase.scouts, columns = Scouts(back, np.full(back.shape, np.inf)), columns[:0]
        if self._bracket(phase).error > self.atol:
            self._reserve(2 * steps)
            batch, seen = batch._replace(log_z=back), phase.runs.forward.max(axis=(1, 2))[:, None]
            phase.missed = scouts.weigh(walks, self.peaks, self.known, batch, seen, phase.schedule)
            phase.scouts = Scouts(back, phase.missed.ceilings.reshape(back.shape))
            columns = np.flatnonzero(phase.missed.ceilings > -np.inf)
            ranks, most = -phase.missed.ceilings[columns], int(_RETURNING * walks.chains)
            columns = columns[farthest_apart(bits[:, columns], ranks, most)]
        self._suspects = columns, bits[:, columns]
        return bits

    def _split(self, ends: np.ndarray, phase: Phase) -> bool:
        """Give the modes that the scouts have weighed a sector of their own, if there are any."""
        walks, (ceilings, means, log_z) = self.walks, phase.missed
        count = walks.bases.shape[1]
        if means is None or count == MAX_SECTORS:
            return False
        # A split starts the runs afresh, so a mode that fits within the error is left in it.
        if ceilings.max() < phase.lowest + math.log(math.expm1(min(1.4 * self.atol, 1))):
            return False
        masses = np.full(count, -np.inf)
        np.logaddexp.at(masses, walks.sectors, np.logaddexp.reduce(phase.runs.forward[0]))
        walks.add_sector(means, ends, np.append(masses - math.log(phase.runs.size), log_z))
        return True

    def _collect(self, ends: np.ndarray, phase: Phase) -> bool:
        """Look for heavy states. True if they are to be summed exactly from now on."""
        if self.walks.cases > 1:
            return False
        if phase.scouts is None:
            ends = np.hstack([ends, scouts.settled(self.walks, _PILOT_STEPS, self.rows)])
        allowance = min(max(self.spent, _COLLECTING), (self.budget.limit - self.budget.spent) / 2)
        self.budget.spend(int(self.peaks.grow(ends, phase.lowest, allowance)))
        found = self.peaks.known()
        noticeable = max(phase.lowest, found.log_sum) + math.log(min(self.atol, 0.1) / 2)
        is_better = found.log_sum > np.logaddexp(self.known.log_sum, noticeable)
        if is_adopted := bool(is_better and found.log_edge < noticeable):
            self.known = found
        return is_adopted

    def _bracket(self, phase: Phase) -> Estimate:
        _, known, edge = self.known
        estimate, doubt = bracket(phase.runs, phase.scouts, known), 0.0
        if math.isfinite(value := estimate.value):
            # States next to the known ones, or as likely as one run, may be beyond the runs' reach.
            doubt = math.exp(edge - value) + math.exp(known - value) / phase.runs.size
            rounding = np.finfo(phase.schedule.knots.dtype).eps / 2
            doubt += rounding * phase.travel
            phase.lowest = value - estimate.error
        estimate = Estimate(value, math.hypot(estimate.error, doubt))
        # Until its own scouts have run, a phase knows nothing of modes that earlier ones found.
        if phase.scouts is not None or not len(self._suspects[0]):
            self.best, self._is_scouted = estimate, phase.scouts is not None
            self.one_way = one_way(phase.runs, known)
        return estimate

    def _unknown(self, bits: np.ndarray) -> np.ndarray:
        return self.known.lacks(self.peaks.keys(bits)).reshape(self.walks.cases, -1)
