"""What each way of measuring a circuit's error is given."""

import math
from dataclasses import dataclass

from stoqjax.errors import NotConverged
from stoqjax.machines import Machine
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.projectors import Sweeps
from stoqjax.quantum.scales import site_scales
from stoqjax.runtime.runner import Runner

# Longer steps, times the largest frequency, leave the range where the error grows as their square.
_LONGEST_STEP = 1.5
# A term this many times the largest rate of flips only forbids states, and needs no short step.
_FORBIDDING = 20


class TooSlow(NotConverged):
    """The state has been seen to settle too slowly, so no other way need be tried."""


@dataclass(frozen=True)
class Task:
    """Find the steps of `splitting` that take `start` within `epsilon` in the 2-norm."""

    stoquastic: Hamiltonian
    splitting: Splitting
    start: Machine | None
    epsilon: float
    runner: Runner

    @property
    def has_projectors(self) -> bool:
        return isinstance(self.splitting, Sweeps)

    @property
    def coarse_step(self) -> float:
        """A sweep of projectors counts as one unit of time."""
        if self.has_projectors:
            return 1.0
        scales = site_scales(self.stoquastic)
        frequency = min(scales.frequency.max(), _FORBIDDING * scales.rate.max() or math.inf)
        return _LONGEST_STEP / float(frequency)

    def describe(self, time: float) -> str:
        return f"{time:.0f} sweeps" if self.has_projectors else f"an imaginary time of {time:.3g}"
