"""One population, from fitting its guide to reading its energy.

Times and energies are in the Hamiltonian's typical local frequency. A level at a distance D above
the ground state adds at most about D exp(-D t) <= 1 / (e t) to the energy after a time t, whatever
D is. Times are therefore multiples of the inverse tolerance, and no gap has to be known.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.ground.guided.guides import Family
from stoqjax.ground.guided.landscape import Landscape
from stoqjax.ground.guided.population import Population, Report, share_width
from stoqjax.sampling.replay import summarise_draws
from stoqjax.stats import Summary

_TRAINING_LEG, _TRAINING_ROUNDS, _TRAINING_SAMPLES = 2.5, 12, (512, 4096)
# The warm-up and the search among sectors, times the tolerance; and the error that each leaves,
# times its length.
_WARM_UP, _SEARCH = 0.3, 2.0
_WARM_UP_ERROR, _SEARCH_ERROR = 0.1, 0.7
_SHORTEST_WARM_UP = 25.0
# Walkers, in units of their noise over the tolerance. A finite population's bias is then small.
_WALKERS, _MOST_WALKER_BITS = 4.0, 1 << 27
_LEG_VARIANCE, _LEG_JUMPS, _BATCHES = 0.5, 2000, 12
# Runs stop when their scatter looks small enough, which favours understated scatters.
_STOPPING = 1.1
_SINGLE_PRECISION = 3e-7


class Reading(NamedTuple):
    value: float
    noise: float
    bias: float
    halves: Summary


def expected_time(allowed: float, is_connected: bool) -> float:
    """The imaginary time of a run whose noise gives no trouble."""
    lengths = 3 * _WARM_UP + (0 if is_connected else _SEARCH)
    return 20 * _TRAINING_LEG + max(3 * _SHORTEST_WARM_UP, lengths / allowed)


class Run:
    """`allowed_at` gives the error that is allowed at an energy."""

    def __init__(
        self,
        population: Population,
        family: Family,
        landscape: Landscape,
        allowed_at: Callable[[float], float],
    ):
        self.population, self.budget, self.family = population, population.budget, family
        ordered, self.search_error = population.spins, 0.0
        report = self._train()
        if landscape.is_frozen(report.samples[0]):
            raise NotConverged(
                "guided walkers freeze into a pattern, and frustration may hide a better one"
            )
        if landscape.has_one_basin:
            population.spins = ordered  # The first guides may have let domains form.
        allowed = allowed_at(report.energy)
        if not landscape.is_connected:
            search = max(_SEARCH / allowed, _SHORTEST_WARM_UP)
            self._search(report, search / 4, mutation=4 * _SEARCH / search)
            report = self._train()
            allowed = allowed_at(report.energy)
            self._resize(_WALKERS * report.noise / allowed)
            report = self._search(report, search * 3 / 4, mutation=_SEARCH / search)
            self.search_error = _SEARCH_ERROR / search
        self.report, self.warm_up = report, max(_WARM_UP / allowed, _SHORTEST_WARM_UP)
        self._resize(_WALKERS * report.noise / allowed)
        self.leg = min(self._longest_leg(report), self.warm_up / _BATCHES)
        self.reports: list[Report] = []
        self._take(3 * self.warm_up)

    @property
    def time(self) -> float:
        return self.leg * len(self.reports)

    def extend(self, growth: float, widen: bool) -> None:
        kept = self.time - self.warm_up
        self.budget.reserve(
            self.population.updates(self.report, (growth - 1) * kept), "the walkers"
        )
        if widen:
            self._resize(2 * self.population.size)
            self.warm_up, self.search_error = self.time, self.search_error / 2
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
            late = max(means[4:].std(ddof=1) / math.sqrt(_BATCHES), least, rounding)
            if means[:4].mean() - means[4:].mean() <= 2.5 * late * math.sqrt(3 + 1.5):
                break
            self.warm_up = self.time / 2
            self._take(self.time / 2)
        noise = _STOPPING * max(means.std(ddof=1) / math.sqrt(_BATCHES), least)
        # The mean of a logarithm lies below the logarithm of the mean by half its variance.
        finite = noise**2 * time / 2
        unsettled = _WARM_UP_ERROR / self.warm_up
        bias = math.hypot(finite / 2, unsettled, self.search_error, rounding)
        return Reading(
            means.mean() - finite, noise, bias, summarise_draws(energies.reshape(2, -1).T)
        )

    def _train(self) -> Report:
        population, best = self.population, None
        n_samples = np.clip(4 * self.family.n_local, *_TRAINING_SAMPLES)
        for turn in range(_TRAINING_ROUNDS):
            # Early steps are large, and need few samples.
            n_legs = 1 if turn < 2 else math.ceil(n_samples / population.size)
            reports = [population.advance(_TRAINING_LEG, training=True) for _ in range(n_legs)]
            energy, noise, jump_rate = np.mean([r[:3] for r in reports], axis=0).tolist()
            parts = zip(*(r.samples for r in reports), strict=True)
            report = Report(energy, noise, jump_rate, tuple(np.hstack(part) for part in parts))
            self.budget.reserve(population.updates(report, _TRAINING_LEG), "fitting a guide")
            is_done = best is not None and turn > 3 and report.noise > 0.9 * best[0].noise
            if turn > 1 and (best is None or report.noise <= best[0].noise):
                best = report, population.guide
            if is_done:
                break
            population.guide = self.family.improved(population.guide, *report.samples)
        assert best
        report, population.guide = best
        return report

    def _resize(self, wanted: float) -> None:
        least = 2 * share_width()
        size = least * max(1, math.ceil(wanted / least))
        if size > max(least, _MOST_WALKER_BITS // len(self.population.spins)):
            raise NotConverged(f"{size:.1e} walkers would not fit in memory; loosen rtol")
        self.population.size = size

    def _longest_leg(self, report: Report) -> float:
        return 1 / max(report.noise / _LEG_VARIANCE, report.jump_rate / _LEG_JUMPS, 1e-30)

    def _search(self, report: Report, time: float, mutation: float) -> Report:
        self.budget.reserve(self.population.updates(report, time), "the search among sectors")
        end, noises = time / 16, []
        while time > 0:
            leg = min(self._longest_leg(report), end)
            report, time = self.population.advance(leg, mutation=mutation), time - leg
            noises.append(report.noise)
        return report._replace(noise=float(np.median(noises)))

    def _take(self, time: float) -> None:
        self.budget.reserve(self.population.updates(self.report, time), "the walkers")
        for _ in range(math.ceil(time / self.leg) + 1):
            self.reports.append(self.population.advance(self.leg))
