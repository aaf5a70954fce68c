"""Independent samples: a boundary state proposes, and exact weights accept or reject.

The bound on the weights is taken from those seen, with a margin. When it rises, earlier samples are
judged again, so that all meet the same one (Caffo, Booth and Davison, 2002).
"""

import math

import numpy as np
from jaxtyping import Int8

from stoqjax.exact.plan import MAX_WORK
from stoqjax.mps.boundary.draws import batch_size, draw_work
from stoqjax.runtime.random import Seed
from stoqjax.sampling.boundary.ladder import BONDS, Ladder
from stoqjax.sampling.targets import Target

# How closely two sweeps must agree on log Z before the first try.
_AGREEMENT = 0.05
_FEWEST_PROPOSALS, _LEAST_ACCEPTANCE = 256, 0.3


class Rejection:
    """`bits` holds the `n` samples of the first `n_shown` nodes, once `finishes` has said so."""

    def __init__(self, target: Target, seed: Seed, n: int, n_shown: int, limit: float) -> None:
        self.ladder = Ladder(target, seed, MAX_WORK if limit == math.inf else limit)
        self.bits: Int8[np.ndarray, "n shown"] | None = None
        self._n, self._n_shown, self._limit, self._atol = n, n_shown, limit, _AGREEMENT

    @property
    def spent(self) -> float:
        return self.ladder.spent

    def finishes(self, work: float) -> bool:
        """Draw the samples, if that seems to take no more than this work in all."""
        ladder, work = self.ladder, min(work, self._limit)
        while self.bits is None:
            if ladder.network is None:
                return False
            stack, count = ladder.network.stack, max(self._n, _FEWEST_PROPOSALS)
            if not ladder.reaches(self._atol, work - draw_work(stack, BONDS[1], count)):
                return False
            if ladder.spent + draw_work(stack, ladder.forward.bond, count) > work:
                return False
            self.bits = self._drawn(batch_size(stack, ladder.forward.bond))
            if self.bits is None and ladder.estimate:
                self._atol = ladder.estimate.error / 2
        return True

    def _drawn(self, batch: int) -> Int8[np.ndarray, "n shown"] | None:
        """None if the weights scatter too much, which calls for a larger bond."""
        ladder, n = self.ladder, self._n
        shown = ladder.free[ladder.free < self._n_shown]
        first = ladder.target.with_clamps(np.zeros((ladder.target.n_nodes, 1), np.int8))
        rows = np.repeat(first[: self._n_shown].T, n, axis=0)
        # A sample stands while the bound stays below its level.
        levels, filled, proposed, accepted = np.empty(n), 0, 0, 0
        bound = -math.inf
        while filled < n or proposed < _FEWEST_PROPOSALS:
            needed = math.ceil(1.05 * (n - filled) * (proposed + 1) / (accepted + 1))
            bits, log_weights = ladder.propose(min(max(needed, _FEWEST_PROPOSALS), batch))
            if not len(allowed := log_weights[np.isfinite(log_weights)]):
                return None
            bound = max(bound, 2 * allowed.max() - np.median(allowed))
            standing = np.flatnonzero(levels[:filled] >= bound)
            if len(standing) < filled:
                accepted, filled = accepted - filled + len(standing), len(standing)
                rows[:filled], levels[:filled] = rows[standing], levels[standing]
            new_levels = log_weights + ladder.rng.exponential(size=len(log_weights))
            good = np.flatnonzero(new_levels >= bound)
            proposed, accepted = proposed + len(log_weights), accepted + len(good)
            if accepted < _LEAST_ACCEPTANCE * proposed:
                return None
            good = good[: n - filled]
            at = slice(filled, filled + len(good))
            rows[at, shown], levels[at] = bits[: len(shown), good].T, new_levels[good]
            filled = at.stop
        return rows
