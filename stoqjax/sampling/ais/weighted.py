"""Annealing for a weighted mean of the cases' log Z."""

import math

import numpy as np
from jaxtyping import Float

from stoqjax.runtime.random import Seed
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.ais.annealer import Annealer
from stoqjax.sampling.ais.bounds import LogWeights, Scouts, _bennett, _log_difference, _log_mean
from stoqjax.sampling.ais.stage import Stage
from stoqjax.sampling.targets import Target
from stoqjax.stats import Estimate

Shares = Float[np.ndarray, " cases"]


class WeightedAnnealer(Annealer):
    """For two or more cases, whose `shares` are positive and sum to 1."""

    def __init__(self, target: Target, seed: Seed, runner: Runner, shares: Shares) -> None:
        super().__init__(target, seed, runner)
        self.shares = shares

    def _bracket(self, stage: Stage) -> Estimate:
        plain = super()._bracket(stage)
        if not math.isfinite(plain.value):
            return plain
        found = weighted_bracket(stage.runs, stage.scouts, self.shares)
        rounding = np.finfo(stage.schedule.knots.dtype).eps / 2 * stage.travel
        found = Estimate(found.value, math.hypot(found.error, rounding))
        if self.best is plain:
            self.best = found
        return found


def weighted_bracket(runs: LogWeights, scouts: Scouts | None, shares: Shares) -> Estimate:
    """As `bounds.bracket`. The cases' biases add by share, and their noise by its square."""
    forward = runs.forward.reshape(len(shares), -1)
    heaviest, low = forward.max(axis=1, keepdims=True), _log_mean(forward)
    ends = [shares @ low, shares @ (2 * _bennett(runs) - low)]
    if scouts is not None:
        excess = _log_difference(np.maximum(scouts.reverse, heaviest), heaviest)
        missed = np.minimum(excess - math.log(runs.size), scouts.ceilings)
        ends.append(shares @ np.logaddexp(low, missed.max(axis=1)))
    noise = shares**2 @ np.exp(forward - low[:, None]).var(axis=1, ddof=1) / runs.size
    return Estimate(float(min(ends) + max(ends)) / 2, math.sqrt(noise + np.ptp(ends) ** 2 / 4))
