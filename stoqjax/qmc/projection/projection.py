"""The ground energy from guided walkers, with its error."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.machines import BoltzmannMachine, Machine, to_hbm
from stoqjax.qmc.projection.guides import Family, amplitude_of, pair_machine
from stoqjax.qmc.projection.landscape import Landscape
from stoqjax.qmc.projection.population import LEAST_WALKERS, Population, first_size, jump_cost
from stoqjax.qmc.projection.run import Run, expected_time
from stoqjax.qmc.trial_states import only_count
from stoqjax.quantum import Hamiltonian, statevector
from stoqjax.quantum.local_energy import Amplitude, scaled
from stoqjax.quantum.observables import Tolerance
from stoqjax.quantum.scales import (
    Scales,
    flips_freely,
    rough_energy,
    site_scales,
    symmetry_breaking,
)
from stoqjax.runtime.random import Seed, fork, generator
from stoqjax.runtime.runner import Runner
from stoqjax.variational.sectors import keeps_count

MAX_SITES = 2048
# Fields whose sum is below this, in local frequencies, leave the guide symmetric.
_WEAK_FIELD = 0.1
# Error bars by which two populations may differ.
_CHANCE = 3.5


class Projected(NamedTuple):
    """In the user's units. `bias` joins the errors of finite time and of a finite population."""

    value: float
    noise: float
    bias: float
    time: float
    r_hat: float
    ess: float
    guide: BoltzmannMachine

    @property
    def error(self) -> float:
        return math.hypot(self.noise, self.bias)


class Projection:
    """`latest` is the best result so far, while the populations agree."""

    def __init__(
        self, stoquastic: Hamiltonian, tolerance: Tolerance, start: Machine | None, seed: Seed
    ) -> None:
        self.stoquastic, self.tolerance = stoquastic, tolerance
        self.latest: Projected | None = None
        self.seed, self.machine = fork(seed, 0, 0), start
        self.local, self.constant, self.unit, self.classical = scaled(stoquastic)

    @property
    def is_possible(self) -> bool:
        """Walkers would ignore the zeros of a start, unless those fix the one conserved number."""
        if not self.local.moves or self.stoquastic.n_sites > MAX_SITES:
            return False
        landscape = self.landscape
        return not self._has_zeros or (landscape.ones is not None and landscape.n_conserved == 1)

    @cached_property
    def _has_zeros(self) -> bool:
        return self.machine is not None and any(
            np.isinf(t).any() for t in to_hbm(self.machine).tables
        )

    @cached_property
    def landscape(self) -> Landscape:
        scales = Scales(*(part / self.unit for part in site_scales(self.stoquastic)))
        landscape = Landscape(self.local, self.classical, scales, flips_freely(self.stoquastic))
        if keeps_count(self.stoquastic):
            if self.machine is not None and self._has_zeros:
                landscape.ones = only_count(self.machine)
            elif landscape.is_easy_plane and not symmetry_breaking(self.stoquastic):
                landscape.ones = self.stoquastic.n_sites // 2
        return landscape

    @cached_property
    def start(self) -> Amplitude | None:
        return None if self.machine is None else amplitude_of(self.machine)

    def allowed(self, energy: float) -> float:
        """In the units of `local`, like `energy`."""
        return max(
            self.tolerance.at(np.array(self.constant + self.unit * energy)) / self.unit, 1e-30
        )

    def expected_updates(self) -> float:
        """What a run would cost if its guide turns out to be good."""
        n_units = 0 if self.start is None or self.start.weights is None else len(self.start.weights)
        cost = jump_cost(self.local, self.stoquastic.n_sites, n_units)
        energy = -rough_energy(self.stoquastic)[1] / self.unit
        time = expected_time(self.allowed(energy), self.landscape)
        unguided_rate = sum(float(terms.tables.mean(axis=0).sum()) for terms in self.local.moves)
        n_walkers = LEAST_WALKERS * (1 if self.landscape.has_one_basin else 2)
        return n_walkers * time * unguided_rate * cost

    @statevector.one_thread()
    def run(self, runner: Runner) -> Projected:
        """Unless the model has one basin, an ordered and a random population must agree."""
        if not self.is_possible:
            raise InvalidInput(
                f"guided walkers need an off-diagonal term, at most {MAX_SITES:,} sites, and a "
                "start that forbids no state or only fixes a count; leave guided unset"
            )
        family, beginnings = self._beginnings()

        def begin(number: int, given: Amplitude | None) -> Run:
            spins, guide = beginnings[number]
            seed = fork(self.seed, number)
            population = Population(self.local, given or guide, spins, seed, runner)
            return Run(population, family, self.landscape, self.allowed, given is not None)

        # The start guides only the last population, so that it cannot lead both the same way.
        runs = [begin(number, None) for number in range(len(beginnings) - 1)]
        try:
            runs.append(begin(len(runs), self.start))
        except NotConverged:
            if self.start is None:
                raise
            runs.append(begin(len(runs), None))

        while True:
            found = [run.reading() for run in runs]
            values, noises, biases = np.array([reading[:3] for reading in found]).T
            if np.ptp(values) > _CHANCE * np.linalg.norm([noises, biases]):
                self.latest = None
                low, high = np.sort(self.constant + self.unit * values)
                raise NotConverged(
                    f"guided walkers reach {low:.7g} or {high:.7g}, depending on where they begin, "
                    "as in a glass or at a first-order transition"
                )
            value, noise = values.mean(), float(np.linalg.norm(noises)) / len(runs)
            bias = math.sqrt(biases.mean() ** 2 + max(np.ptp(values) ** 2 / 4 - noise**2, 0))
            self.latest = Projected(
                float(self.constant + self.unit * value),
                float(self.unit * noise),
                float(self.unit * bias),
                runs[0].time / self.unit,
                max(float(reading.halves.r_hat[0]) for reading in found),
                sum(float(reading.halves.ess[0]) for reading in found),
                pair_machine(runs[-1].population.guide),
            )
            if math.hypot(noise, bias) <= (allowed := self.allowed(value)):
                return self.latest
            growth = noise**2 / max(0.9 * allowed**2 - bias**2, 0.3 * allowed**2, 1e-300)
            for run in runs:
                run.extend(max(growth, 1.25), widen=bias > 0.6 * allowed)

    def _beginnings(self) -> tuple[Family, list[tuple[np.ndarray, Amplitude]]]:
        """The first spins and the first guide of each population."""
        landscape, rng = self.landscape, generator(self.seed)
        size = first_size(self.local, self.stoquastic.n_sites)
        # Biases fitted in one of two nearly equal basins would hide the other.
        is_even = symmetry_breaking(self.stoquastic) < _WEAK_FIELD * self.unit
        family = Family(landscape, is_even and landscape.is_pairwise, keeps_count(self.stoquastic))
        ordered, cold = landscape.ordered_spins(rng, size), family.mean_field
        flat = Amplitude(0 * cold.biases, 0 * np.asarray(cold.pairs))
        if not landscape.is_pairwise:
            cold = Amplitude(landscape.pinning(ordered), flat.pairs)
        beginnings = [(ordered, cold)]
        if not landscape.has_one_basin:
            random = rng.choice(np.array([-1, 1], np.int8), ordered.shape)
            beginnings.append((random, flat))
        return family, [(landscape.in_sector(rng, spins), guide) for spins, guide in beginnings]
