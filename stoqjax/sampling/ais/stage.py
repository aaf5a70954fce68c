"""What is known from the annealing runs of one length."""

import math

import numpy as np

from stoqjax.sampling.ais import mode_search
from stoqjax.sampling.ais.annealing import SEGMENTS, Schedule
from stoqjax.sampling.ais.bounds import LogWeights, Scouts

# The largest error that is taken for noise.
_NOISY = 0.3


class Stage:
    """The batches of runs that share a schedule and a set of known states."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.batches = schedule, 0
        self.variances, self.allowed, self.lowest = np.zeros(SEGMENTS), 0.0, -math.inf
        self.scouts: Scouts | None = None
        # The state from which the heaviest reverse run started.
        self.heaviest: np.ndarray | None = None
        self.missed, self.travel = mode_search.Missed(np.zeros(0)), 0.0

    def add(self, runs: LogWeights, variances: np.ndarray, allowed: float) -> None:
        self.runs: LogWeights = self.runs.joined(runs) if self.batches else runs
        self.batches += 1
        self.variances += (variances - self.variances) / self.batches
        self.allowed += (allowed - self.allowed) / self.batches
        # The variance of the reverse log-weights, from quantiles since light modes give outliers.
        low, high = np.quantile(self.runs.reverse, [0.1, 0.9], axis=(1, 2))
        self.spread = float(np.mean((high - low) ** 2)) / 2.563**2

    def steps_needed(self, error: float, atol: float) -> float:
        """A large error is a bias, which falls in step with the work. Noise falls as its root."""
        return 2 * self.schedule.steps * self.batches * error * min(error, _NOISY) / atol**2
