"""`ground_state`: the cheapest imaginary-time circuit that meets a stated error."""

import math
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from flax import struct

from stoqjax.arrays import positive_number
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.ground import patches
from stoqjax.machines import HBM, square
from stoqjax.quantum import Circuit, Hamiltonian, statevector
from stoqjax.quantum.imaginary_time import Schedule, Splitting, split
from stoqjax.quantum.scales import site_scales
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.storage import storable

VERIFIED_SITES = 24
_MAX_VERIFIED_STEPS = 200_000
_SMALLEST_EPSILON = 1e-8


@storable
class StateError(NamedTuple):
    """`kind` is "exact" if `value` was computed from state vectors, else "estimated"."""

    value: float
    kind: str
    norm: str


@storable
@struct.dataclass
class GroundState:
    """A circuit of `n_steps` steps of length `step`, and its machines.

    Amplitudes are those after conjugating the sites `signs` by Z. Probabilities are unaffected.
    """

    circuit: Circuit
    signs: np.ndarray
    error: StateError = struct.field(pytree_node=False)
    step: float = struct.field(pytree_node=False)
    n_steps: int = struct.field(pytree_node=False)

    @property
    def wavefunction(self) -> HBM:
        """The machine whose output is proportional to the amplitude."""
        return self.circuit.to_hbm()

    @property
    def distribution(self) -> HBM:
        """The machine whose output is proportional to the probability."""
        return square(self.circuit)


def ground_state(
    hamiltonian: Hamiltonian,
    epsilon: float = 1e-2,
    norm: str = "tv",
    *,
    verified_sites: int = VERIFIED_SITES,
) -> GroundState:
    """The ground state as a circuit and as machines, to within `epsilon`.

    `norm` is "tv", the total variation of the distribution, or "l2", the 2-norm of the
    wavefunction. A degenerate ground space gives the projection of |+>. Up to `verified_sites`
    sites the error is computed from state vectors; beyond, it is estimated.
    """
    epsilon = positive_number(epsilon, "epsilon")
    if norm not in ("tv", "l2"):
        raise InvalidInput(f"norm must be 'tv' or 'l2', not {norm!r}")
    if epsilon < _SMALLEST_EPSILON:
        raise InvalidInput(f"epsilon must be at least {_SMALLEST_EPSILON:g}, not {epsilon:g}")
    stoquastic, signs = stoquastic_form(hamiltonian)
    splitting = split(stoquastic)
    if stoquastic.n_sites <= verified_sites:
        schedule, kind = _Search(stoquastic, splitting, epsilon, norm).cheapest(), "exact"
    else:
        schedule, kind = patches.estimate(stoquastic, splitting, epsilon), "estimated"
    try:
        circuit = splitting.circuit(schedule.step, schedule.n_steps)
    except TooLarge as error:
        raise TooLarge(f"{error}; raise epsilon, or use measure for observables") from None
    reached = StateError(schedule.error, kind, norm)
    return GroundState(circuit, signs, reached, schedule.step, schedule.n_steps)


class _Search:
    """Tries time steps against the true state, for the fewest steps that come close enough."""

    def __init__(
        self, stoquastic: Hamiltonian, splitting: Splitting, epsilon: float, norm: str
    ) -> None:
        self.splitting, self.epsilon, self.norm = splitting, epsilon, norm
        self.frequency = site_scales(stoquastic).frequency.max()
        self.spectrum = statevector.lowest(stoquastic)
        self.longest_time = self.spectrum.time_to(epsilon / 5)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.spectrum.state**2

    def error(self, state: np.ndarray) -> float:
        if self.norm == "l2":
            return float(np.linalg.norm(state - self.spectrum.state))
        return float(np.abs(state**2 - self.probabilities).sum() / 2)

    def attempt(self, step: float, most: float = math.inf) -> Schedule:
        """The first number of steps that is close enough, or else the closest."""
        count = int(min(most, 2 + 1.2 * self.longest_time / step))
        if count > _MAX_VERIFIED_STEPS:
            raise NotConverged(
                f"epsilon={self.epsilon:g} needs more than {_MAX_VERIFIED_STEPS:,} steps, as the "
                f"gap is {self.spectrum.gap:.1e} and the step {step:.1e}; raise epsilon"
            )
        closest = Schedule(step, 0, math.inf)
        states = statevector.trajectory(self.splitting, step)
        for n_steps, state in enumerate(islice(states, count), 1):
            if (error := self.error(state)) < closest.error:
                closest = Schedule(step, n_steps, error)
            if error <= self.epsilon:
                break
        return closest

    def cheapest(self) -> Schedule:
        size = len(self.spectrum.state)
        if (error := self.error(np.full(size, size**-0.5))) <= self.epsilon:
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
