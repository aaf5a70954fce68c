"""One population, from fitting its guide to reading its energy.

Times and energies are in the Hamiltonian's typical local frequency. A level at a distance D above
the ground state adds at most about D exp(-D t) <= 1 / (e t) to the energy after a time t, whatever
D is. Times are therefore multiples of the inverse tolerance, and no gap has to be known. Many slow
levels add more. Two populations show that by differing, and a single one by still losing its order.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.qmc import STOPPING
from stoqjax.qmc.projection.guides import Family
from stoqjax.qmc.projection.landscape import Landscape
from stoqjax.qmc.projection.population import Population, Report
from stoqjax.stats.chains import Summary, summarise_draws

_TRAINING_LEG, _TRAINING_ROUNDS, _TRAINING_SAMPLES = 2.5, 12, (512, 4096)
# The warm-up and the search among sectors, times the tolerance; and the error that each leaves,
# times its length.
_WARM_UP, _SEARCH = 0.3, 2.0
_WARM_UP_ERROR, _SEARCH_ERROR = 0.1, 0.7
_SHORTEST_WARM_UP, _TOWER = 25.0, 0.8
# The error over the rate at which clusters turn. Chains built to be slow reach twice this.
_TURNING_ERROR = 0.3
# Walkers, in units of their noise over the tolerance. A finite population's bias is then small.
# Hopping has soft modes, whose noise adds up over more time than one leg shows.
_WALKERS, _HOPPING_WALKERS = 4.0, 64.0
# Their bias that batches miss, in noise over walkers; measured on the 10x10 Heisenberg model.
_HOPPING_BIAS = 30.0
_LEG_VARIANCE, _LEG_JUMPS, _BATCHES = 0.5, 2000, 12
_LASTING = 0.7
_SINGLE_PRECISION = 3e-7
# The noise a site past which the walkers' own guides do better.
_POOR_NOISE = 0.005


class Reading(NamedTuple):
    value: float
    noise: float
    bias: float
    halves: Summary


def expected_time(allowed: float, landscape: Landscape) -> float:
    """The imaginary time of a run whose noise gives no trouble."""
    search = _search_plan(allowed, landscape)[0] if landscape.needs_search else 0
    return 20 * _TRAINING_LEG + search + 3 * _warm_up(allowed, landscape)


def _warm_up(allowed: float, landscape: Landscape) -> float:
    """Hopping has a tower of levels spaced by 1 / sites, and a search leaves mutants to drop."""
    tower = 0 if landscape.is_connected else _TOWER * landscape.classical.n_nodes
    mutants = _search_plan(allowed, landscape)[0] / 3 if landscape.needs_search else 0
    return max(_SHORTEST_WARM_UP, _WARM_UP / allowed, tower, mutants)


def _search_plan(allowed: float, landscape: Landscape) -> tuple[float, float]:
    """The time of a search among sectors, and the error that it leaves.

    Selection misses gains below 1 / time. Each conserved number may keep one, and so may about
    sites / time particles, whose gains are evenly spaced.
    """
    n_numbers, n_sites = landscape.n_conserved, landscape.classical.n_nodes
    lengths = _SEARCH * n_numbers / allowed, math.sqrt(_SEARCH * n_sites / allowed)
    time = max(*lengths, _SHORTEST_WARM_UP)
    return time, _SEARCH_ERROR * max(n_numbers, n_sites / time) / time


class Run:
    """`allowed_at` gives the error that is allowed at an energy.

    `is_given` marks a guide from the user, which raises `NotConverged` unless it fits well.
    """

    def __init__(
        self,
        population: Population,
        family: Family,
        landscape: Landscape,
        allowed_at: Callable[[float], float],
        is_given: bool = False,
    ):
        self.population, self.runner, self.family = population, population.runner, family
        self.allowed_at, self.is_alone = allowed_at, landscape.has_one_basin
        self.hops = not landscape.is_connected
        self.crowd = _HOPPING_WALKERS if self.hops else _WALKERS
        ordered, self.search_error = population.spins, 0.0
        report = self._train()
        if is_given and self._is_poor(report, landscape):
            raise NotConverged("the start is a poor guide")
        if landscape.is_frozen(report.samples[0]):
            raise NotConverged(
                "guided walkers freeze into a pattern, and frustration may hide a better one"
            )
        if self.is_alone:
            population.spins = ordered  # The first guides may have let domains form.
        if allowed_at(report.energy) < 2 * _SINGLE_PRECISION * abs(report.energy):
            raise NotConverged("rounding keeps guided walkers from that accuracy; loosen rtol")
        if landscape.needs_search:
            report = self._search(report, landscape)
        allowed = allowed_at(report.energy)
        self.report, self.warm_up = report, _warm_up(allowed, landscape)
        self.population.resize(self.crowd * report.noise / allowed)
        self.leg = min(self._longest_leg(report), self.warm_up / _BATCHES)
        self.reports: list[Report] = []
        self._take(3 * self.warm_up)

    @property
    def time(self) -> float:
        return self.leg * len(self.reports)

    def extend(self, growth: float, widen: bool) -> None:
        kept = self.time - self.warm_up
        self.runner.reserve(
            self.population.updates(self.report, (growth - 1) * kept), "the walkers"
        )
        if widen:
            self.population.double()
            self.warm_up = self.time
        self._take(kept * (1 if widen else min(growth, 4) - 1))

    def reading(self) -> Reading:
        """The value, its noise and its bias. The warm-up grows until the energy stops drifting."""
        while True:
            kept = self.reports[math.ceil(self.warm_up / self.leg) :]
            count = len(kept) // _BATCHES
            legs = np.array([report[:2] for report in kept[-_BATCHES * count :]])
            energies, time = legs[:, 0].reshape(_BATCHES, count), len(legs) * self.leg
            means = energies.mean(axis=1)
            # The walkers' own scatter gives a lower bound on the noise, which few batches may miss.
            least = math.sqrt(legs[:, 1].mean() / self.population.size / time)
            rounding = _SINGLE_PRECISION * abs(means.mean())
            late = max(
                _batched(energies[4:], 8).error[0] * math.sqrt(8 / _BATCHES), least, rounding
            )
            drift = means[:4].mean() - means[4:].mean()
            slow = _TURNING_ERROR * _turning_rate(kept, self.leg) if self.is_alone else 0
            is_level = drift <= 2.5 * late * math.sqrt(3 + 1.5)
            if is_level and slow <= 0.6 * self.allowed_at(means.mean()):
                break
            self.warm_up = self.time / 2
            self._take(self.time / 2)
        # Slow clusters correlate neighbouring batches, which longer ones show.
        scatter = max(_batched(energies, n).error[0] for n in (_BATCHES, 6, 3))
        noise = STOPPING * max(scatter, least)
        if self.is_alone:  # Clusters that outlast the run drift with the population, unseen.
            noise *= 1 + _LASTING * abs(np.mean([report.order[0] for report in kept]))
        # The mean of a logarithm lies below the logarithm of the mean by half its variance.
        finite = noise**2 * time / 2
        unsettled = _WARM_UP_ERROR / self.warm_up
        unseen = self.hops * _HOPPING_BIAS * legs[:, 1].mean() / self.population.size
        bias = math.hypot(finite / 2, unseen, unsettled, slow, self.search_error, rounding)
        return Reading(means.mean() - finite, noise, bias, _batched(energies, 2))

    def _train(self) -> Report:
        population, best = self.population, None
        n_samples = np.clip(4 * self.family.n_local, *_TRAINING_SAMPLES)
        for turn in range(_TRAINING_ROUNDS):
            # Early steps are large, and need few samples.
            n_legs = 1 if turn < 2 else math.ceil(n_samples / population.size)
            reports = [population.advance(_TRAINING_LEG, training=True) for _ in range(n_legs)]
            energy, noise, jump_rate = np.mean([r[:3] for r in reports], axis=0).tolist()
            parts = zip(*(r.samples for r in reports), strict=True)
            report = Report(
                energy, noise, jump_rate, reports[-1].order, tuple(map(np.hstack, parts))
            )
            self.runner.reserve(population.updates(report, _TRAINING_LEG), "fitting a guide")
            is_done = best is not None and turn > 3 and report.noise > 0.9 * best[0].noise
            if turn > 1 and (best is None or report.noise <= best[0].noise):
                best = report, population.guide
            if is_done:
                break
            population.guide = self.family.improved(
                population.guide, report.samples, population.rates
            )
        assert best
        report, population.guide = best
        return report

    def _is_poor(self, report: Report, landscape: Landscape) -> bool:
        """Whether the guide is noisy, silences moves, or leads out of the basin of the fields."""
        spins, _, rates = report.samples
        is_astray = self.is_alone and landscape.ising.h.any() and report.order[0].mean() < 0
        is_starving = self.family.starved_energy(rates) > 0.01 * self.allowed_at(report.energy)
        return bool(is_astray or is_starving or report.noise > _POOR_NOISE * len(spins))

    def _longest_leg(self, report: Report) -> float:
        return 1 / max(report.noise / _LEG_VARIANCE, report.jump_rate / _LEG_JUMPS, 1e-30)

    def _search(self, report: Report, landscape: Landscape) -> Report:
        """Flips single sites, often at first, until selection no longer finds lower sectors."""
        flips = _SEARCH * landscape.n_conserved
        time = _search_plan(self.allowed_at(report.energy), landscape)[0]
        self.runner.reserve(self.population.updates(report, time), "the search among sectors")
        self._mutate(report, time / 4, 4 * flips / time)
        while True:
            report = self._train()
            time, self.search_error = _search_plan(self.allowed_at(report.energy), landscape)
            self.population.resize(self.crowd * report.noise / self.allowed_at(report.energy))
            early, late = (self._mutate(report, time * 3 / 8, flips / time) for _ in range(2))
            if early.energy - late.energy <= self.search_error:
                return late._replace(energy=report.energy)

    def _mutate(self, report: Report, time: float, rate: float) -> Report:
        """The mean energy and the median noise of a stretch of the search."""
        self.runner.reserve(self.population.updates(report, time), "the search among sectors")
        legs, left = [], 0.99 * time
        while left > 0:
            length = min(self._longest_leg(report), time / 8)
            report, left = self.population.advance(length, mutation=rate), left - length
            legs.append((length, report.energy, report.noise))
        lengths, energies, noises = np.array(legs).T
        energy = float(np.average(energies, weights=lengths))
        return report._replace(energy=energy, noise=float(np.median(noises)))

    def _take(self, time: float) -> None:
        self.runner.reserve(self.population.updates(self.report, time), "the walkers")
        for _ in range(math.ceil(time / self.leg) + 1):
            self.reports.append(self.population.advance(self.leg))


def _batched(energies: np.ndarray, n_batches: int) -> Summary:
    """Of one series, whose consecutive batches stand in for chains."""
    return summarise_draws(energies.reshape(n_batches, -1).T)


def _turning_rate(reports: list[Report], leg: float) -> float:
    """Clusters a unit of time that turn away from the ordered state in which the walkers began.

    A cluster that tunnels at some rate has about that much energy left to settle. Its turning shows
    long before the energy drifts, which is of second order in the rate.
    """
    order, half = np.array([report.order for report in reports]), len(reports) // 2
    overlaps, covariances = order.mean(axis=0)
    sizes = np.maximum(covariances / np.maximum(1 - overlaps**2, 1e-3), 1)
    turned = (order[:half, 0].mean(axis=0) - order[-half:, 0].mean(axis=0)) / 2
    return max(float(np.sum(turned / sizes)), 0) / (half * leg)
