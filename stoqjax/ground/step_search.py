"""The shortest circuit that comes close enough to a ground state known as a vector."""

import math
from itertools import islice

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.quantum import Circuit, Hamiltonian, statevector
from stoqjax.quantum.imaginary_time import Schedule, Splitting
from stoqjax.quantum.scales import site_scales
from stoqjax.quantum.statevector import Target
from stoqjax.variational.steps import MAX_STEPS, tune_steps

_MAX_VERIFIED_STEPS = 200_000
_MAX_SWEEPS = 50_000


class Search:
    """Tries time steps against the true state, for the fewest steps that come close enough."""

    def __init__(
        self,
        stoquastic: Hamiltonian,
        splitting: Splitting,
        epsilon: float,
        norm: str,
        start: np.ndarray | None,
    ) -> None:
        self.splitting, self.epsilon = splitting, epsilon
        self.stoquastic, self.start = stoquastic, start
        self.frequency = site_scales(stoquastic).frequency.max()
        self.spectrum = statevector.lowest(stoquastic, start)
        self.longest_time = self.spectrum.time_to(epsilon / 5)
        self.target = Target(self.spectrum.state, norm)

    def attempt(self, step: float, most: float = math.inf) -> Schedule:
        """The first number of steps that is close enough, or else the closest."""
        count = int(min(most, 2 + 1.2 * self.longest_time / step))
        if count > _MAX_VERIFIED_STEPS:
            raise NotConverged(
                f"epsilon={self.epsilon:g} needs more than {_MAX_VERIFIED_STEPS:,} steps, as the "
                f"gap is {self.spectrum.gap:.1e} and the step {step:.1e}; raise epsilon"
            )
        closest = Schedule(step, 0, math.inf)
        states = statevector.trajectory(self.splitting, step, self.start)
        for n_steps, error in enumerate(self.target.distances(islice(states, count)), 1):
            if error < closest.error:
                closest = Schedule(step, n_steps, error)
            if error <= self.epsilon:
                break
        return closest

    def cheapest(self) -> Schedule:
        size = len(self.spectrum.state)
        first = statevector.or_plus(self.start, self.splitting.n_sites)
        if (error := self.target.distance(first)) <= self.epsilon:
            return Schedule(1.0, 0, error)
        # One long step is exact when all terms commute.
        best = self.attempt(self.longest_time, 1) if self.splitting.commutes else None
        # A few huge terms that only forbid states need no short step.
        step = max(1 / self.frequency, self.longest_time / 1000)
        while best is None or best.error > self.epsilon:
            best = self.attempt(step)
            step *= np.clip(math.sqrt(0.6 * self.epsilon / max(best.error, 1e-300)), 0.1, 0.8)
        ratio, finest = 1.4, 1.01 if size <= 1 << 16 else 1.1
        while ratio > finest and best.n_steps > 1:
            # A step that only ties is taken if it is longer, to cross the plateaus in n_steps.
            longer = self.attempt(best.step * ratio, best.n_steps)
            if longer.error <= self.epsilon:
                best = longer
            elif (
                shorter := self.attempt(best.step / ratio, best.n_steps - 1)
            ).error <= self.epsilon:
                best = shorter
            else:
                ratio = math.sqrt(ratio)
        return best

    def tuned(self, plain_steps: int) -> tuple[Circuit, Schedule] | None:
        """A shorter circuit with tuned times, if one is found. Its step is a mean."""
        n_steps = 1
        while n_steps < min(plain_steps, MAX_STEPS):
            circuit, times, _ = tune_steps(self.stoquastic, n_steps)
            if (error := self.target.distance(next(statevector.repeated(circuit)))) <= self.epsilon:
                step = times.sum() / self.splitting.pattern(n_steps)[1].sum()
                return circuit, Schedule(float(step), n_steps, error)
            n_steps += 1 + n_steps // 3
        return None


def fewest_sweeps(
    sweeps: Splitting, target: Target, epsilon: float, start: np.ndarray | None = None
) -> Schedule:
    """The fewest sweeps of projectors that come within `epsilon` of the target."""
    if (reached := target.distance(statevector.or_plus(start, sweeps.n_sites))) <= epsilon:
        return Schedule(math.inf, 0, reached)
    states = islice(statevector.trajectory(sweeps, 1.0, start), _MAX_SWEEPS)
    for count, error in enumerate(target.distances(states), 1):
        before, reached = reached, error
        if reached <= epsilon:
            return Schedule(math.inf, count, reached)
        if count > 1000 and abs(before - reached) * _MAX_SWEEPS < (reached - epsilon) / 10:
            break
    raise NotConverged(
        f"the error is still {reached:.1e} after {count:,} sweeps of projectors, as the gap is "
        "tiny; raise epsilon"
    )
