"""How many sweeps of projectors a frustration-free ground state needs, when no gap is given."""

import math
from collections.abc import Callable
from itertools import islice

import numpy as np

from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.quantum import frustration, statevector
from stoqjax.quantum.imaginary_time import Schedule, Splitting
from stoqjax.quantum.projectors import GroundSpaces, Sweeps

_MAX_SWEEPS = 50_000
_SMALL_PATCH, _LARGE_PATCH, _PATCHES = 10, 16, 4
_SAFETY = 1.25
# A critical frustration-free system needs about its length to this power of sweeps.
_CRITICAL_POWER = 2.2


def verified(
    sweeps: Splitting,
    error: Callable[[np.ndarray], float],
    epsilon: float,
    start: np.ndarray | None = None,
) -> Schedule:
    """The fewest sweeps whose state vector has an `error` of at most `epsilon`."""
    if (reached := error(statevector.or_plus(start, sweeps.n_sites))) <= epsilon:
        return Schedule(math.inf, 0, reached)
    for count, state in enumerate(
        islice(statevector.trajectory(sweeps, 1.0, start), _MAX_SWEEPS), 1
    ):
        before, reached = reached, error(state)
        if reached <= epsilon:
            return Schedule(math.inf, count, reached)
        if count > 1000 and abs(before - reached) * _MAX_SWEEPS < (reached - epsilon) / 10:
            break
    raise NotConverged(
        f"the error is still {reached:.1e} after {count:,} sweeps of projectors, as the gap is "
        "tiny; raise epsilon"
    )


def estimated(sweeps: Splitting, spaces: list[GroundSpaces], epsilon: float) -> Schedule:
    """Extrapolates, as a power of the size, what patches of two sizes need. It is not a bound."""
    if sweeps.commutes:
        return Schedule(math.inf, 1 if spaces else 0, 0.0)
    n_sites, most = sweeps.n_sites, 0.0
    for order, distances in frustration.surroundings(n_sites, spaces, _PATCHES):
        # Squared errors add over a system.
        share = epsilon * math.sqrt(min(len(order), _LARGE_PATCH) / n_sites)
        count: float = _needed(spaces, order[:_LARGE_PATCH], share)
        if len(order) > _LARGE_PATCH:
            growth = max(count / _needed(spaces, order[:_SMALL_PATCH], share), 1)
            power = _SAFETY * math.log(growth, _LARGE_PATCH / _SMALL_PATCH)
            stretch = distances[-1] / distances[_LARGE_PATCH - 1]
            count *= min((len(order) / _LARGE_PATCH) ** power, stretch**_CRITICAL_POWER)
        most = max(most, count)
    return Schedule(math.inf, math.ceil(_SAFETY * most), epsilon)


def _needed(spaces: list[GroundSpaces], sites: np.ndarray, epsilon: float) -> int:
    inside = frustration.within(spaces, sites)
    classes = frustration.classes(len(sites), inside)
    if not classes.dimension:
        raise InvalidInput("projectors need a frustration-free Hamiltonian; leave it unset")
    truth, sweeps = classes.state, Sweeps.of(len(sites), inside)
    return max(verified(sweeps, lambda s: float(np.linalg.norm(s - truth)), epsilon).n_steps, 1)
