"""Estimating the error of a circuit too large for a state vector, from small patches of it.

Time steps and sweeps of projectors share the method. A patch and its core, the sites grown first,
show how the work grows with size. That is extrapolated to the system, but never past what a
critical one of its length would need. Squared errors add over a system. None of this is a bound.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.ground.overlaps import is_narrow, refine_by_overlaps
from stoqjax.ground.step_search import fewest_sweeps
from stoqjax.machines import Machine
from stoqjax.qmc.trial_states import roughness
from stoqjax.quantum import Hamiltonian, frustration, statevector
from stoqjax.quantum.imaginary_time import Schedule, Splitting, split
from stoqjax.quantum.projectors import GroundSpaces, Sweeps
from stoqjax.quantum.scales import bottlenecks, coupling_matrix, site_scales, symmetry_breaking
from stoqjax.quantum.terms import Terms

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PATCHES = 4
# The sites of a patch for time steps, whose core is half of it; and of both for projectors.
_STEP_SITES = 14
_SWEEP_SITES, _SWEEP_CORE = 16, 10
_SAFETY, _SWEEP_SAFETY = 1.2, 1.25
# A critical frustration-free system needs about its length to this power of sweeps.
_CRITICAL_POWER = 2.2
# Longer steps, times the largest frequency, leave the range where the error grows as their square.
_LONGEST_STEP = 1.5
_MAX_PATCH_STEPS = 500
# A patch is ordered if its odd level lies below this share of its even gap; a critical one has 1/4.
_ORDERED_GAP = 0.1

Lowest = Callable[[Hamiltonian], statevector.Spectrum]


class _Patch:
    """Up to `size` sites in the order of their growth from a seed, strongest coupling first."""

    def __init__(self, couplings: "csr_array", seed: list[int], size: int) -> None:
        sites, pull = list(seed), couplings[seed].sum(axis=0)
        while len(sites) < size:
            pull[sites] = -np.inf
            if pull.max() <= 0:
                break
            sites.append(int(pull.argmax()))
            # The discount prefers the neighbours of early sites, which keeps the patch round.
            pull += couplings[[sites[-1]]].toarray()[0] * (1 - 1e-3 * len(sites))
        self.couplings, self.sites, self.is_whole = couplings, sites, len(sites) < size

    def share(self, error: float) -> float:
        """Its part of the whole system's error."""
        return error * math.sqrt(len(self.sites) / self.couplings.shape[0])

    def stretch(self) -> tuple[float, float]:
        """The length and the volume of the strongly joined sites around it, over its own."""
        from scipy.sparse import csgraph

        sites = self.sites
        strong = self.couplings >= 0.1 * self.couplings[sites].max()
        near = csgraph.dijkstra(strong, unweighted=True, indices=sites[0])
        near[np.isinf(near)] = 0
        far = csgraph.dijkstra(strong, unweighted=True, indices=int(near.argmax()))
        inner = csgraph.dijkstra(strong[sites][:, sites], unweighted=True)
        length = (1 + far[np.isfinite(far)].max()) / (1 + inner[np.isfinite(inner)].max())
        return max(length, 1), max(np.isfinite(far).sum() / len(sites), 1)


class _Study(NamedTuple):
    """`trotter` is the 2-norm error over step squared; `slowdown` is its gap over the system's."""

    patch: _Patch
    spectrum: statevector.Spectrum
    trotter: float
    commutators: float
    slowdown: float


def estimate_sweeps(sweeps: Splitting, spaces: list[GroundSpaces], epsilon: float) -> Schedule:
    """The sweeps of projectors for an estimated 2-norm error of `epsilon`."""
    if sweeps.commutes:
        return Schedule(math.inf, 1 if spaces else 0, 0.0)
    # A projector acts in full, however weak its term.
    couplings, most = frustration.joined_sites(sweeps.n_sites, spaces).astype(float), 0.0
    for seed in frustration.telling_sites(spaces, _PATCHES):
        patch = _Patch(couplings, [seed], _SWEEP_SITES)
        count: float = _sweeps_needed(spaces, patch.sites, patch.share(epsilon))
        if not patch.is_whole:
            in_core = _sweeps_needed(spaces, patch.sites[:_SWEEP_CORE], patch.share(epsilon))
            power = _SWEEP_SAFETY * math.log(max(count / in_core, 1), _SWEEP_SITES / _SWEEP_CORE)
            length, volume = patch.stretch()
            count *= min(volume**power, length**_CRITICAL_POWER)
        most = max(most, count)
    return Schedule(math.inf, math.ceil(_SWEEP_SAFETY * most), epsilon)


def _sweeps_needed(spaces: list[GroundSpaces], sites: list[int], epsilon: float) -> int:
    inside = frustration.within(spaces, np.array(sites))
    classes = frustration.classes(len(sites), inside)
    if not classes.dimension:
        raise InvalidInput("projectors need a frustration-free Hamiltonian; leave it unset")
    target = statevector.Target(classes.state, "l2")
    return max(fewest_sweeps(Sweeps.of(len(sites), inside), target, epsilon).n_steps, 1)


def estimate_steps(
    stoquastic: Hamiltonian, splitting: Splitting, epsilon: float, start: Machine | None
) -> Schedule:
    """The fewest steps with an estimated 2-norm error, and so total variation, of `epsilon`."""
    scales = site_scales(stoquastic)
    active = np.flatnonzero(scales.frequency)
    if not len(active):
        return Schedule(1.0, 0, 0.0)
    couplings = coupling_matrix(stoquastic)
    spread = active[((np.arange(_PATCHES) + 0.5) * len(active) / _PATCHES).astype(int)]
    # The slowest site sets the time, and the fastest the step.
    extremes = active[[scales.frequency[active].argmin(), scales.frequency[active].argmax()]]
    seeds = [[seed] for seed in np.unique([*spread, *extremes]).tolist()]
    # A weak bond between two ordered regions sets the gap, so one patch lies across the weakest.
    seeds += bottlenecks(couplings)[0][:1].tolist()
    hops = any(bank.n_flipped > 1 for bank in splitting.generators)
    lowest: Lowest = statevector.lowest
    if start is not None:
        energy_spread, odd = roughness(start, stoquastic)
        may_order = not symmetry_breaking(stoquastic)
        lowest = partial(_all_levels, may_order and odd < epsilon / 10, may_order)
    found = [
        _study(stoquastic, _Patch(couplings, seed, _STEP_SITES), hops, lowest) for seed in seeds
    ]

    def time_to(error: float) -> float:
        if start is None:
            return max(s.slowdown * s.spectrum.time_to(s.patch.share(error)) for s in found)
        # Excited levels that cause this spread of energy have amplitudes below spread / gap.
        gap = min(study.spectrum.gap / study.slowdown for study in found)
        return math.log(max(_SAFETY * energy_spread / gap / error, 1)) / gap

    sampled = sum(study.commutators for study in found)
    share = _commutators(stoquastic) / sampled if sampled else 0.0
    trotter = _SAFETY * math.sqrt(share * sum(study.trotter**2 for study in found))

    def schedule(trotter_error: float) -> Schedule:
        time = time_to(epsilon - trotter_error)
        longest = time if splitting.commutes else _LONGEST_STEP / scales.frequency.max()
        step = min(longest, math.sqrt(trotter_error / trotter) if trotter else math.inf)
        n_steps = math.ceil(time / step) if time else 0
        return Schedule(time / n_steps if n_steps else 1.0, n_steps, epsilon)

    best = min((schedule(part * epsilon) for part in (0.1, 0.7, 0.8, 0.9)), key=lambda s: s.n_steps)
    can_check = start is None and is_narrow(splitting)
    return refine_by_overlaps(splitting, best, epsilon) if can_check else best


def _all_levels(only_even: bool, may_order: bool, patch: Hamiltonian) -> statevector.Spectrum:
    """The spectrum from a vector with no symmetry, except perhaps under flipping all sites."""
    vector = np.random.default_rng(0).uniform(size=1 << patch.n_sites)
    vector = vector + only_even * vector[::-1]
    spectrum = statevector.lowest(patch, vector / np.linalg.norm(vector))
    if may_order and not only_even and spectrum.gap < _ORDERED_GAP * statevector.lowest(patch).gap:
        raise NotConverged(
            "the start favours one of two ordered states, which take too long to even out; use a "
            "start that is symmetric under flipping all sites, or none"
        )
    return spectrum


def _commutators(hamiltonian: Hamiltonian) -> float:
    """Proportional to the squared Trotter error, for terms of like shape."""
    scales = site_scales(hamiltonian)
    return float(np.sum(scales.rate**2 * (scales.swing_squares + scales.rate**2 / 4)))


def _study(stoquastic: Hamiltonian, patch: _Patch, hops: bool, lowest: Lowest) -> _Study:
    inside = _restrict(stoquastic, patch.sites)
    spectrum = lowest(inside)

    step = 0.5 / max(site_scales(inside).frequency.max(), np.finfo(float).tiny)
    splitting, trotter = split(inside), 0.0
    if not splitting.commutes and spectrum.gap < math.inf:
        n_steps = min(math.ceil(4 / spectrum.gap / step), _MAX_PATCH_STEPS)
        # Comparing with half the step, not with the true state, cancels the finite-time error.
        coarse, fine = (statevector.evolve(splitting, step / k, k * n_steps) for k in (1, 2))
        trotter = float(np.linalg.norm(coarse - fine)) / (0.75 * step**2)

    whole = patch.is_whole or spectrum.gap == math.inf
    slowdown = 1.0 if whole else _slowdown(stoquastic, patch, spectrum.gap, hops, lowest)
    return _Study(patch, spectrum, trotter, _commutators(inside), slowdown)


def _slowdown(
    stoquastic: Hamiltonian, patch: _Patch, gap: float, hops: bool, lowest: Lowest
) -> float:
    """Spin waves have a squared gap linear in the top eigenvalue of the couplings.

    Where that line nears zero the system may be critical, and its gap falls as 1 / length. With
    hopping, a tower of states can make it fall as 1 / volume.
    """
    couplings, sites = patch.couplings, patch.sites
    half = sites[: len(sites) // 2]
    small, large = (np.linalg.eigvalsh(couplings[s][:, s].toarray())[-1] for s in (half, sites))
    bulk = max(large, couplings[sites].sum(axis=1).max())
    half_gap = min(lowest(_restrict(stoquastic, half)).gap, 4 * gap)
    slope = max(half_gap**2 - gap**2, 0) / max(large - small, 1e-9 * large)
    extrapolated = math.sqrt(max(gap**2 - _SAFETY * slope * (bulk - large), 0))
    stretch = patch.stretch()[0]
    if hops:
        stretch = max(stretch, stoquastic.n_sites / len(sites))
    return _SAFETY * gap / max(extrapolated, gap / stretch)


def _restrict(hamiltonian: Hamiltonian, sites: list[int]) -> Hamiltonian:
    """The terms that lie within `sites`."""
    ordered, batches = np.sort(sites), []
    for batch in hamiltonian.batches():
        inside = np.isin(batch.sites, ordered).all(axis=1)
        renumbered = np.searchsorted(ordered, batch.sites[inside]).astype(np.int32)
        batches.append(Terms(renumbered, batch.matrices[inside], batch.signs[inside]))
    return Hamiltonian.from_batches(batches, len(sites))
