"""Judging each job before its reads are accepted, so that a sampler which breaks down is noticed.

A real device is always a little off, and `compare` measures that. This looks for gross faults only:
reads far too hot or too cold, spins that have stopped flipping, and chains that suddenly break. The
latest jobs are pooled and set against those before them, so a fault shows in small jobs too, and
its start is found.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from stoqjax.dwave.reads.energies import Bits, idle_nodes
from stoqjax.dwave.reads.flips import flip_costs
from stoqjax.errors import NotConverged
from stoqjax.machines import Ising
from stoqjax.stats.autocorrelation import autocorrelation_time

# The temperature may be off by this factor.
_DRIFT = 1.5
_SIGMAS, _WINDOW = 5.0, 32
# Costs are clipped, so that a few misread spins do not pass for heat.
_LARGEST_COST = 3.0
# A score may be off by so much, by this share of its deviation, and by this share of wrong spins.
_HARMLESS, _STRAY_FIELDS, _MISREAD = 0.03, 0.2, 0.005
# The shares of its former rate below which a spin is stuck, and chains have failed.
_STUCK, _BROKEN = 0.02, 1 / 3
_WATCHED_BITS, _WATCHED_READS = 1 << 14, (128, 1024)


class Fault(NamedTuple):
    """Of the latest so many `jobs`. With `is_original`, no job has ever been good."""

    jobs: int
    reason: str
    is_original: bool

    def error(self, sampler: str, latest_job: int) -> NotConverged:
        return NotConverged(
            f"the reads of {sampler} went wrong at job {latest_job + 1 - self.jobs}, and are "
            f"dropped from there on: {self.reason}; check the solver, and try again"
        )


class _Tally(NamedTuple):
    """Sums over the reads of a job. Stacked, each field gains a first axis.

    The two `scores` have a positive mean only if reads are too hot, or too cold. `events` count
    each spin's flips, the changes of the whole read, and the reads with no broken chain. `least`
    is how many of them the model itself demands.
    """

    reads: Float[np.ndarray, "... 1"]
    squared_reads: Float[np.ndarray, "... 1"]
    scores: Float[np.ndarray, "... 2"]
    variances: Float[np.ndarray, "... 2"]
    sizes: Float[np.ndarray, "... 1"]
    events: Float[np.ndarray, "... nodes+2"]
    trials: Float[np.ndarray, "... nodes+2"]
    least: Float[np.ndarray, "... nodes+2"]

    @classmethod
    def of(cls, ising: Ising, bits: Bits, intact: Bool[np.ndarray, "copies reads"]) -> "_Tally":
        most = int(np.clip(_WATCHED_BITS // ising.n_nodes, *_WATCHED_READS))
        bits = bits[:: max(1, -(-len(bits) // most))]
        costs = np.hstack(list(flip_costs(ising, bits))).astype(np.float32)
        weights = costs.clip(-_LARGEST_COST, _LARGEST_COST)
        scores, variances = np.zeros((2, len(bits))), np.zeros(2)
        for side, (sign, beta) in enumerate([(-1, 1 / _DRIFT), (1, _DRIFT)]):
            # The pseudo-likelihood's score, which has mean 0 at beta for any odd weights.
            chances = expit(-beta * costs)
            scores[side] = sign * np.einsum("ij,ij->j", weights, chances)
            flips = 2 * chances * (1 - chances)
            variances[side] = np.einsum("ij,ij,ij", weights, weights, flips)
        # Colder spins flip least, so the last `flips` bound those of independent reads.
        least = np.where(idle := idle_nodes(ising), 0, flips[:, 1:].sum(axis=1))
        changes, worth = (bits[1:] != bits[:-1]) & ~idle, 1.0
        if len(bits):
            variances = np.maximum(variances, len(bits) * scores.var(axis=1))
            worth = 1 / autocorrelation_time(scores[0])
        return cls(
            np.array([worth * len(bits)]),
            np.array([worth * len(bits)]) ** 2,
            worth * scores.sum(axis=1),
            worth * variances,
            np.array([worth * np.abs(weights).sum()]),
            np.append(changes.sum(axis=0), [changes.any(axis=1).sum(), intact.sum()]),
            np.append(np.full(len(least) + 1, len(changes)), intact.size),
            np.append(least, [least.max(), 0]),
        )


class Screen:
    """Takes reads that should be at the model's own temperature, job after job.

    Unless that temperature `is_measured`, it may be wrong throughout.
    """

    def __init__(self, *, is_measured: bool, is_for_one_machine: bool) -> None:
        self._is_measured, self._is_for_one_machine = is_measured, is_for_one_machine
        self._tallies: deque[_Tally] = deque(maxlen=_WINDOW)
        self._trusts_first = False

    def trust(self, ising: Ising, bits: Bits, intact: Bool[np.ndarray, "copies reads"]) -> None:
        """Begin with a job that has been judged already."""
        self._tallies.append(_Tally.of(ising, bits, intact))
        self._trusts_first = True

    def judge(
        self, ising: Ising, bits: Bits, intact: Bool[np.ndarray, "copies reads"]
    ) -> Fault | None:
        """Jobs that are at fault are forgotten."""
        self._trusts_first |= len(self._tallies) == _WINDOW
        self._tallies.append(_Tally.of(ising, bits, intact))
        # Row k holds the last k + 1 jobs, and those before them.
        sums = [np.cumsum(part[::-1], axis=0) for part in zip(*self._tallies, strict=True)]
        suspects = len(self._tallies) - self._trusts_first
        late = _Tally(*(part[:suspects] for part in sums))
        early = _Tally(*(part[-1] - part[:suspects] for part in sums))
        heat, lull = _heat(late, early), self._lull(late, early)
        for reason, sigmas in (
            ("nearly all have a broken chain", lull[:, -1]),
            ("they are stuck in one state", lull[:, -2]),
            ("they are far too hot, as random ones are", heat[:, 0]),
            ("some of their spins are stuck", lull[:, :-2].max(axis=1)),
            ("they are far too cold, as an optimiser's are", heat[:, 1]),
        ):
            if sigmas.max() > _SIGMAS:
                jobs = int(sigmas.argmax()) + 1
                for _ in range(jobs):
                    self._tallies.pop()
                return Fault(jobs, reason, not self._tallies)
        return None

    def _lull(self, late: _Tally, early: _Tally) -> Float[np.ndarray, "suspects nodes+2"]:
        """How far the root of each count of events has fallen, where it has fallen steeply."""
        before = np.maximum(np.sqrt(early.events) - 3, 0) ** 2 / np.maximum(early.trials, 1)
        expected, least = before * late.trials, late.least[:, :-1]
        flips = expected[:, :-1]
        if not self._is_for_one_machine:
            flips = np.minimum(flips, least)
        is_known = self._is_measured | (early.trials[:, :-1] == 0)
        expected[:, :-1] = np.maximum(flips, is_known * least)
        shares = np.append(np.full(least.shape[1], _STUCK), _BROKEN)
        return (np.sqrt(expected) - np.sqrt(late.events)) * (late.events <= shares * expected)


def _heat(late: _Tally, early: _Tally) -> Float[np.ndarray, "suspects 2"]:
    """In standard errors, how far each score exceeds both 0 and its former mean, past tolerance."""
    count, earlier = np.maximum(late.reads, 1), np.maximum(early.reads, 1)
    # Stray fields differ from job to job, so they average out.
    jobs = count**2 / np.maximum(late.squared_reads, 1)
    tolerance = _HARMLESS + _STRAY_FIELDS * np.sqrt(late.variances / count / jobs)
    tolerance += _MISREAD * late.sizes / count
    excess = late.scores / count - np.maximum(early.scores / earlier, 0) - tolerance
    # One more wrong spin keeps a rare excitation from counting for more than it is.
    noise = (late.variances + _LARGEST_COST**2) / count**2 + np.abs(early.variances) / earlier**2
    return excess / np.sqrt(noise)
