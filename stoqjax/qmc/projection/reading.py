"""The energy and each part of its error, from the batches of independent islands."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.qmc.projection.walkers import N_ISLANDS
from stoqjax.stats.chains import Summary, summarise_draws

N_BLOCKS = 4
# Ratios of variances that chance exceeds in under one run of a hundred.
_ISLANDS_APART, _HALVES_APART = 4.0, 9.0


class Reading(NamedTuple):
    """Of `size` walkers over a `time`. `value` is `raw` less the bias of a finite population.

    `bias` is the error of that correction, and `lag` what more time could still change. The islands
    are `mixed` if they agree with each other and with their own past, within the noise.
    """

    value: float
    raw: float
    noise: float
    bias: float
    lag: float
    mixed: bool
    time: float
    size: int
    summary: Summary

    def doubted(self, unmixed: "Reading | None", smallest: "Reading | None") -> "Reading":
        """With what the latest reading whose islands disagreed, and one of fewer walkers, show.

        A disagreement fades into the noise before it is gone. And if rare events rule the weights,
        the scatter of islands understates the bias, which then falls as slowly as a square root.
        """
        lag, bias = self.lag, self.bias
        if unmixed:
            lag = max(lag, unmixed.lag * (unmixed.time / self.time) ** 2)
        if smallest:
            fall = smallest.raw - self.raw - math.hypot(smallest.noise, self.noise)
            bias = max(bias, fall / (math.sqrt(self.size / smallest.size) - 1))
        return self._replace(lag=lag, bias=bias)


def read(
    energies: Float[np.ndarray, "batches islands"], time: float, size: int, rounding: float
) -> Reading:
    """`time` is that of all the batches. Each half of a population's islands shares a start."""
    n_islands = energies.shape[1]
    blocks = energies.reshape(N_BLOCKS, -1, n_islands).mean(axis=1)
    means = blocks.mean(axis=0)
    starts = means.reshape(-1, N_ISLANDS // 2)
    # The variance of an island's mean: precisely from its own blocks, and with no assumption on
    # correlations from the few islands that share its start, which need Student's factor.
    within = blocks.var(axis=0, ddof=1).mean() / N_BLOCKS
    between, freedom = starts.var(axis=1, ddof=1).mean(), n_islands - len(starts)
    variance = max(within, between * freedom / (freedom - 2))
    # An island's weight is unbiased, so its logarithm lies low by half its own variance.
    correction = max(within, between) * time / 2

    # A two-way analysis of variance, by island and by time.
    early, late = blocks.reshape(2, -1).mean(axis=1)
    residuals = blocks - blocks.mean(axis=1, keepdims=True)
    chance = residuals.var(axis=0, ddof=1).sum() / (n_islands - 1) / N_BLOCKS + rounding**2
    is_level = (early - late) ** 2 <= _HALVES_APART * 4 * chance / n_islands
    mixed = bool(is_level and means.var(ddof=1) <= _ISLANDS_APART * chance)
    excess = starts.mean(axis=1).var() - (len(starts) - 1) * variance / n_islands
    return Reading(
        value=means.mean() - correction,
        raw=means.mean(),
        noise=math.sqrt(variance / n_islands),
        bias=variance * time / 2,
        lag=math.sqrt(max(excess, 0)) if mixed else max(np.ptp(means), abs(early - late)),
        mixed=mixed,
        time=time,
        size=size,
        summary=summarise_draws(energies),
    )
