"""Path-integral ground-state Monte Carlo, as a method of `measure`."""

import math

import numpy as np

from stoqjax.errors import NotConverged, Unfinished
from stoqjax.ground.methods.protocol import Problem, Tolerances
from stoqjax.ground.result import Choices, Measurement
from stoqjax.qmc.world_lines.contraction import is_narrow
from stoqjax.qmc.world_lines.ergodicity import can_move, share_single_flips
from stoqjax.qmc.world_lines.extrapolation import Extrapolation
from stoqjax.qmc.world_lines.runs import Ensembles, Level
from stoqjax.quantum.imaginary_time import Splitting, split
from stoqjax.quantum.observables import ENERGY
from stoqjax.runtime.runner import Runner
from stoqjax.stats import Estimate

# Without and with hopping, from square lattices. Noise averages out, so size matters little.
_UPDATES_AT_RTOL_1 = {False: 300.0, True: 10_000.0}
# Their programs take this much longer to compile than that of guided walkers.
_LONGER_COMPILE = 5e8


class WorldLines:
    """Narrow machines are sampled by contraction, and others by chains."""

    name, is_sure = "chains", False

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        if problem.beta is not None or problem.ones is not None:
            return math.inf
        if problem.guided or not (problem.once(moves) or problem.once(contracts)):
            return math.inf
        hops = any(bank.n_flipped > 1 for bank in problem.once(_splitting).generators)
        rtol = problem.relative(tolerances[ENERGY])
        return _LONGER_COMPILE + _UPDATES_AT_RTOL_1[hops] / rtol**2

    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        """A second call goes on with the chains of the first, or repeats its failure."""
        if problem.beta is not None or problem.ones is not None:
            raise NotConverged("this method takes neither beta nor ones")
        ensembles, searches = problem.once(_ensembles, runner), dict[str, Extrapolation]()
        if ensembles.failure:
            raise ensembles.failure
        level = Level(-1, max(ensembles.shortest_length, 1))
        for name in problem.observables.shapes:
            if searches:  # The energy comes first, and the time that it needed is a lower bound.
                level = Level(-1, searches[ENERGY].level.length)
            entries = problem.observables.entries(name)
            searches[name] = Extrapolation(ensembles, entries, level, tolerances.get(name))
            try:
                searches[name].run()
            except NotConverged as error:
                advice = ". Near a value of zero, give atol in place of rtol"
                message = f"{name}: {error}" + advice * _is_near_zero(searches[name])
                ensembles.failure = NotConverged(message, _collect(ensembles, searches))
                raise ensembles.failure from None
            except Unfinished as error:
                error.partial = _collect(ensembles, searches) or None
                raise
        return _collect(ensembles, searches)


def moves(problem: Problem) -> bool:
    """Whether chains can reach every state."""
    return can_move(problem.stoquastic, problem.once(_splitting))


def contracts(problem: Problem) -> bool:
    return problem.method is None and problem.start is None and is_narrow(problem.once(_splitting))


def _splitting(problem: Problem) -> Splitting:
    return split(share_single_flips(problem.stoquastic))


def _ensembles(problem: Problem, runner: Runner) -> Ensembles:
    return Ensembles(
        problem.seed,
        problem.stoquastic,
        problem.once(_splitting),
        problem.observables,
        runner,
        problem.once(contracts),
        problem.start,
    )


def _is_near_zero(search: Extrapolation) -> bool:
    reading = search.reading
    return bool(reading and np.abs(reading.value).max() < 10 * reading.error.max())


def _collect(ensembles: Ensembles, searches: dict[str, Extrapolation]) -> Measurement:
    estimates, choices = {}, {}
    for name, search in searches.items():
        if reading := search.reading:
            shape = ensembles.observables.shapes[name]
            estimates[name] = Estimate.shaped(reading.value, reading.error, shape)
            summaries = [ensembles.built[level].run.summary() for level in reading.weights]
            finest = max(reading.weights)
            figures = (
                ensembles.time(finest) / ensembles.n_steps(finest),
                ensembles.time(finest),
                max(summary.r_hat[search.entries].max() for summary in summaries),
                min(summary.ess[search.entries].min() for summary in summaries),
                *(part.max() for part in (reading.noise, reading.step.size, reading.time.size)),
            )
            choices[name] = Choices(*map(float, figures))
    method = "contraction" if ensembles.contracts else "chains"
    return Measurement(estimates, method, choices, ensembles.runner.spent)
