"""Green's-function Monte Carlo with a fitted guide, as a method of `measure`."""

import math

import numpy as np

from stoqjax.errors import Unfinished
from stoqjax.ground.methods.protocol import Method, Problem, Tolerances
from stoqjax.ground.result import Choices, Measurement
from stoqjax.qmc.projection.projection import Projected, Projection
from stoqjax.quantum.observables import DEFAULT_RTOL, ENERGY, Tolerance
from stoqjax.runtime.runner import Runner
from stoqjax.stats import Estimate

# Error bars between the energies of walkers and of world lines, past which the walkers are dropped.
_DISAGREEMENT = 4


class Walkers:
    """They give the energy alone, so other observables come from the method `others`."""

    name, is_sure = "chains", False

    def __init__(self, others: Method) -> None:
        self.others = others

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        if problem.beta is not None or problem.ones is not None:
            return math.inf
        if problem.guided is not None:
            return 1.0 if problem.guided else math.inf  # Asked for, they have no rival.
        walkers = problem.once(_projection, tolerances[ENERGY])
        has_rival = self.others.forecast(problem, tolerances) < math.inf
        return walkers.expected_updates() if _suit(problem, walkers, has_rival) else math.inf

    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        walkers = problem.once(_projection, tolerance := tolerances[ENERGY])
        rest = nothing = Measurement({}, "chains", {}, 0)
        try:
            found = walkers.run(runner)
            if len(problem.observables.shapes) > 1:
                loose = Tolerance(max(DEFAULT_RTOL, tolerance.rtol), tolerance.atol)
                rest = self.others.run(runner, problem, {**tolerances, ENERGY: loose})
        except Unfinished as error:
            if walkers.latest and _agree(walkers.latest, error.partial or nothing):
                error.partial = _joined(walkers.latest, error.partial or nothing, runner)
            raise
        if not _agree(found, rest):
            return self.others.run(runner, problem, tolerances)
        return _joined(found, rest, runner)


def _projection(problem: Problem, tolerance: Tolerance) -> Projection:
    return Projection(problem.stoquastic, tolerance, problem.start, problem.seed)


def _suit(problem: Problem, walkers: Projection, has_rival: bool) -> bool:
    if not walkers.is_possible:
        return False
    is_loose = max(problem.relative(walkers.tolerance), walkers.tolerance.rtol) >= DEFAULT_RTOL
    is_energy_alone, landscape = len(problem.observables.shapes) == 1, walkers.landscape
    if not has_rival:
        return is_energy_alone
    # Loose tolerances come soon enough from world lines that other observables need anyway, and
    # whose cluster moves are the safer way through disorder and frustration.
    is_plain = landscape.is_tame and not (landscape.is_connected and landscape.is_disordered)
    return not landscape.is_rugged and (not is_loose or (is_energy_alone and is_plain))


def _agree(found: Projected, rest: Measurement) -> bool:
    if ENERGY not in rest:
        return True
    apart = abs(rest[ENERGY].value - found.value)
    return bool(apart <= _DISAGREEMENT * np.hypot(rest[ENERGY].error, found.error))


def _joined(found: Projected, rest: Measurement, runner: Runner) -> Measurement:
    choice = Choices(0.0, found.time, found.r_hat, found.ess, found.noise, 0.0, found.bias)
    return Measurement(
        rest.estimates | {ENERGY: Estimate(found.value, found.error)},
        rest.method,
        rest.choices | {ENERGY: choice},
        runner.spent,
        found.guide,
    )
