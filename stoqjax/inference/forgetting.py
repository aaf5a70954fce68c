"""Several chains for each row, run until they have forgotten where they started.

Each round is as long as all before it. If a chain's means in one round predict those in the next,
compared with the other chains of its row, it has not forgotten. Averaging hides the quick noise, so
this shows slow modes even where they hold little of the variance.
"""

import math

import numpy as np

from stoqjax.arrays import Array
from stoqjax.inference.pinned import LayeredChains, PinnedChains, run_pinned
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.random import fork, generator, random_bits
from stoqjax.runtime.runner import Runner

FIRST_SWEEPS = 8
# Limits on the correlation between rounds, over all rows and in one row.
_POOLED, _SINGLE = 0.25, 0.5
# The correlation of one slow mode is mostly noise, so a row also passes if the covariance is this
# share of its bits' variance.
_NEGLIGIBLE = 0.02
# A bit that is frozen at both values has a covariance of 1/4 or more.
_FROZEN = 0.2
# Chains also agree by luck, so no row passes while more than this share of the rows fail.
_STRAGGLERS = 0.03


class Ensemble:
    """`states` has shape (rows, copies, nodes). The first copy starts at 0 and the second at 1."""

    def __init__(
        self,
        chains: LayeredChains | PinnedChains,
        seed: Array,
        bits: np.ndarray,
        missing: np.ndarray,
        copies: int,
        runner: Runner,
    ) -> None:
        self.chains, self.seed, self.missing, self.runner = chains, seed, missing, runner
        self.sweeps, self._runs, self._n_rows = 0, 0, len(bits)
        n_nodes = chains.pins.machine.n_nodes
        self.width = tile_width(chains.sweep_cost, copies * len(bits))
        states = random_bits(generator(fork(seed, 0)), len(bits) * copies, n_nodes)
        self.states = states.reshape(len(bits), copies, n_nodes)
        self.states[:, 0], self.states[:, 1:2] = 0, 1
        np.copyto(self.states[..., : bits.shape[1]], bits[:, None], where=~missing[:, None])
        self._deviations: np.ndarray | None = None
        self._has_passed = False

    @property
    def visible(self) -> np.ndarray:
        return self.states[:, 0, : self.missing.shape[1]]

    def round_cost(self) -> float:
        chains = math.prod(self.states.shape[:2])
        sweeps = max(self.sweeps, 4 * FIRST_SWEEPS)
        return (chains + -chains % self.width) * sweeps * self.chains.sweep_cost

    def keep(self, rows: np.ndarray) -> None:
        self.states, self.missing = self.states[rows], self.missing[rows]
        self._deviations = None if self._deviations is None else self._deviations[rows]
        if self.round_cost() > hardware().compile_cost:
            self.width = tile_width(self.chains.sweep_cost, math.prod(self.states.shape[:2]))

    def run_round(self) -> tuple[np.ndarray, np.ndarray]:
        """The mask of the rows that have passed, and their visible bits."""
        if not self.sweeps:
            self.advance(FIRST_SWEEPS)
            self._deviations = self.advance(FIRST_SWEEPS)[0]
        before: Array = self._deviations
        now, of_bits, allowed = self.advance(self.sweeps)
        self._deviations, scale = now, 1 / (now.shape[1] - 1)
        of_nodes = scale * np.einsum("rcn,rcn->rn", before, now)
        covariance = of_nodes.sum(axis=1)
        variance = scale * sum(np.einsum("rcn,rcn->r", part, part) for part in (before, now)) / 2
        passed = covariance <= np.maximum(_SINGLE * variance, _NEGLIGIBLE * (1 + of_bits))
        passed &= (of_nodes.max(axis=1) < _FROZEN) & allowed.all(axis=1)
        is_quick = covariance[passed].sum() <= _POOLED * variance[passed].sum()
        self._has_passed |= is_quick and np.sum(~passed) <= _STRAGGLERS * self._n_rows
        passed &= self._has_passed
        # The states that were judged are a biased choice, so the draws come later.
        last = self._run(self.states[passed, :1], self.missing[passed], self.sweeps // 2)[0]
        return passed, last[:, 0, : self.missing.shape[1]]

    def advance(self, sweeps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each chain's means less its row's, the rows' summed variances, and the allowed chains."""
        self.states, means, allowed = self._run(self.states, self.missing, sweeps)
        self.sweeps += sweeps
        centres = means.mean(axis=1)
        means -= centres[:, None]
        return means, np.einsum("rn,rn->r", centres, 1 - centres), allowed

    def _run(self, states: np.ndarray, missing: np.ndarray, sweeps: int) -> list[np.ndarray]:
        shape, flat = states.shape, states.reshape(-1, states.shape[2])
        results = np.empty_like(flat), np.empty(flat.shape, np.float32), np.empty(len(flat), bool)
        for start in range(0, len(flat), self.width):
            chosen, self._runs = np.arange(start, start + self.width) % len(flat), self._runs + 1
            seed, masks = fork(self.seed, self._runs), missing[chosen // shape[1]]
            tile = run_pinned(self.chains, seed, flat[chosen], masks, sweeps, self.runner)
            for result, part in zip(results, tile, strict=True):
                result[start : start + self.width] = part[: len(flat) - start]
        return [result.reshape(*shape[:2], *result.shape[1:]) for result in results]


def tile_width(sweep_cost: float, chains: int) -> int:
    """Chains that run at once: one of few numbers, since each compiles."""
    widest = (128 if sweep_cost > 4000 else 512) if hardware().is_cpu else 4096
    return widest if chains > widest // 2 else 32 if chains <= 32 else widest // 2
