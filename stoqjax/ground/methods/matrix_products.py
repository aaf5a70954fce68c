"""The density matrix renormalisation group, as a method of `measure` and `shots`."""

import math
from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import jax
import numpy as np
from jaxtyping import Float, Int8

from stoqjax.errors import InvalidInput, NotConverged, Unfinished
from stoqjax.ground.methods.protocol import Problem, Tolerances
from stoqjax.ground.result import Measurement
from stoqjax.mps import readings
from stoqjax.mps.dmrg.gap import find_gap
from stoqjax.mps.dmrg.goals import Found, Goal, Reading
from stoqjax.mps.dmrg.search import Search
from stoqjax.mps.ground_state import ground_mps, search_work, state_work
from stoqjax.mps.model import Model
from stoqjax.mps.states import MPS
from stoqjax.quantum.observables import (
    ENERGY,
    Function,
    Operators,
    Order,
    Tolerance,
    evaluate,
)
from stoqjax.quantum.properties import Gap, Property, Renyi
from stoqjax.quantum.statevector import one_thread
from stoqjax.runtime.programs import program
from stoqjax.runtime.random import generator
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.stats import Estimate

_FIRST_SAMPLES, _ENTRIES_PER_CHUNK = 4096, 1 << 22
# The state's first error for functions of the bits, and its share of their errors afterwards.
_FIRST_DISTANCE, _BIAS_SHARE = 2e-3, 0.3
# No chance is off by more than the state's error, so shots hide one of this many over root n.
_SHOT_BIAS = 0.3
# Without a tolerance, a gap is found to this share of itself or of the largest coupling.
_GAP_RTOL, _GAP_SHARE = 5e-3, 1e-6


class MatrixProducts:
    name, is_sure = "mps", False

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        if _obstacle(problem) or problem.guided is not None:
            return math.inf
        rtol, needs_state = problem.relative(tolerances[ENERGY]), problem.observables.size > 1
        work = search_work(problem.once(_model), min(rtol, 1e-5 if needs_state else 1), needs_state)
        for name in _sampled(problem).keys() & tolerances.keys():
            count = max(tolerances[name]) ** -2
            work += count * _draw_work(problem.n_sites, 16)
        return work

    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        model, sampled = _checked_model(problem), _sampled(problem)
        wanted = {
            name: readings.of(observable, model, tolerances.get(name))
            for name, observable in _contracted(problem).items()
        }
        distance, estimates = _FIRST_DISTANCE if sampled else math.inf, dict[str, Estimate]()
        try:
            while True:
                with one_thread():
                    search = Search(model, _goal(problem, tolerances, wanted, distance), runner)
                    estimates = _estimates(problem, found := search.run())
                    if not sampled:
                        break
                    averages = _Averages(problem, tolerances, search.state(), runner)
                    if found.distance <= (distance := averages.allowed_distance()):
                        estimates |= averages.estimates(found.distance)
                        break
            for name, one in problem.observables.properties.items():
                if isinstance(one, Gap):
                    estimates[name] = _gap(model, tolerances.get(name), runner)
        except Unfinished as error:
            estimates = _estimates(problem, error.partial) if error.partial else estimates
            error.partial = Measurement(estimates, self.name, {}, runner.spent) or None
            raise
        ordered = {name: estimates[name] for name in problem.observables.shapes}
        return Measurement(ordered, self.name, {}, runner.spent)

    def knows(self, problem: Problem, wanted: Property) -> bool:
        return isinstance(wanted, Renyi | Gap) and not _obstacle(problem)

    def forecast_shots(self, problem: Problem, n: int) -> float:
        if _obstacle(problem):
            return math.inf
        work = state_work(problem.once(_model), _shot_distance(n))
        return work + n * _draw_work(problem.n_sites, 16)

    def shots(self, runner: Runner, problem: Problem, n: int) -> Samples:
        found = ground_mps(_checked_model(problem), distance := _shot_distance(n), runner)
        with one_thread():
            state = _thinned(found.state, distance)
            draw, size = _drawing(state, problem, runner, n), _ENTRIES_PER_CHUNK // problem.n_sites
            bits = [draw(min(size + 1, n - first)) for first in range(0, n, size + 1)]
        return Samples(np.concatenate(bits), Diagnostics(self.name, n, updates=runner.spent))


def _model(problem: Problem) -> Model:
    return Model(problem.stoquastic, problem.ones)


def _obstacle(problem: Problem) -> str:
    if problem.beta is not None or problem.start is not None:
        return "take neither beta nor start"
    return "need two sites or more" if problem.n_sites < 2 else ""


def _checked_model(problem: Problem) -> Model:
    if obstacle := _obstacle(problem):
        raise NotConverged(f"matrix products {obstacle}; choose another method")
    return problem.once(_model)


def _contracted(problem: Problem) -> dict[str, Operators | Order | Renyi]:
    wanted = problem.observables
    everything = {**wanted.operators, **wanted.functions, **wanted.properties}
    return {n: one for n, one in everything.items() if isinstance(one, Operators | Order | Renyi)}


def _gap(model: Model, tolerance: Tolerance | None, runner: Runner) -> Estimate:
    tolerance = tolerance or Tolerance(_GAP_RTOL, _GAP_SHARE * model.operators[0].scale)
    with one_thread():
        return find_gap(model, lambda gap: tolerance.at(np.array(gap)), runner, tolerance)


def _sampled(problem: Problem) -> dict[str, Function]:
    return {n: f for n, f in problem.observables.functions.items() if not isinstance(f, Order)}


def _goal(
    problem: Problem, tolerances: Tolerances, wanted: dict[str, Reading], distance: float
) -> Goal:
    parts = {name: astuple(one) for name, one in _contracted(problem).items()}
    identity = dict(tolerances), parts, distance, problem.seed
    return Goal(lambda energy: tolerances[ENERGY].at(np.array(energy)), wanted, distance, identity)


def _estimates(problem: Problem, found: Found) -> dict[str, Estimate]:
    shapes = problem.observables.shapes
    return {name: Estimate.shaped(*pair, shapes[name]) for name, pair in found.estimates.items()}


def _shot_distance(n: int) -> float:
    return min(_SHOT_BIAS / math.sqrt(n), 1e-2)


def _draw_work(n_sites: int, bond: int) -> float:
    return n_sites * (30 + 2 * bond + 0.04 * bond**2)


def _thinned(state: MPS, distance: float) -> MPS:
    """Without the states that move it by less than a tenth of this distance in all."""
    return state.truncated(state.bond, (0.1 * distance) ** 2 / len(state.sites))


def _drawing(
    state: MPS, problem: Problem, runner: Runner, total: int
) -> Callable[[int], Int8[np.ndarray, "count sites"]]:
    rng, work = generator(problem.seed, total), _draw_work(problem.n_sites, state.bond)
    runner.reserve(total * work, f"{total:,} samples")

    def draw(count: int) -> np.ndarray:
        runner.spend(count * work)
        return state.sample(rng, count)

    return draw


class _Averages:
    """Of the functions of the bits, over independent samples."""

    def __init__(self, problem: Problem, tolerances: Tolerances, state: MPS, runner: Runner):
        self._problem, self._tolerances, self._runner = problem, tolerances, runner
        self._functions, self._state = _sampled(problem), state
        width = problem.n_sites + problem.observables.size
        self._chunk = min(_FIRST_SAMPLES, 1 << (_ENTRIES_PER_CHUNK // width).bit_length())
        self._count, self._origin, self._sums = 0, np.zeros(0), np.zeros((2, 1))
        self._extend(_FIRST_SAMPLES)

    def allowed_distance(self) -> float:
        """A state's error moves a mean by at most twice itself times the spread."""
        return min(_BIAS_SHARE * self._precision() / 2, _FIRST_DISTANCE)

    def estimates(self, distance: float) -> dict[str, Estimate]:
        while (needed := 1.2 / self._precision() ** 2) > self._count:
            self._extend(math.ceil(needed) - self._count)
        shapes, found = self._problem.observables.shapes, {}
        for name, (mean, spread) in self._moments().items():
            error = spread * math.hypot(
                self._count**-0.5, 2 * min(distance, self.allowed_distance())
            )
            found[name] = Estimate.shaped(mean, error, shapes[name])
        return found

    def _precision(self) -> float:
        """The least allowed error, in units of the spread."""
        ratios = [
            self._tolerances[name].at(mean) / spread.max()
            for name, (mean, spread) in self._moments().items()
            if name in self._tolerances
        ]
        return max(min(ratios, default=1), 1e-9)

    def _moments(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        shift, squares = self._sums / self._count
        means, variances, found = self._origin + shift, np.maximum(squares - shift**2, 0), {}
        for name in self._functions:
            size = math.prod(self._problem.observables.shapes[name])
            # An entry that has never changed may yet do so, once in so many samples.
            unseen = (np.abs(means[:size]).max() + np.sqrt(variances[:size].max()) or 1) ** 2
            found[name] = means[:size], np.sqrt(variances[:size] + unseen / self._count)
            means, variances = means[size:], variances[size:]
        return found

    def _extend(self, count: int) -> None:
        chunks = -(-count // self._chunk)
        draw = _drawing(
            self._state, self._problem, self._runner, chunks * self._chunk + self._count
        )
        functions = partial(_evaluate, tuple(self._functions.values()))
        for _ in range(chunks):
            values = np.asarray(functions(draw(self._chunk).T), float)
            self._check(values)
            self._origin = self._origin if self._count else values.mean(axis=1)
            values = values - self._origin[:, None]
            self._sums = self._sums + np.stack([values.sum(axis=1), (values**2).sum(axis=1)])
            self._count += self._chunk

    def _check(self, values: Float[np.ndarray, "entries samples"]) -> None:
        for name in self._functions:
            size = math.prod(self._problem.observables.shapes[name])
            if not np.isfinite(values[:size]).all():
                raise InvalidInput(f"observable {name!r} is NaN or infinite on a possible state")
            values = values[size:]


@program(static=(0,))
@jax.default_matmul_precision("highest")
def _evaluate(
    functions: tuple[Function, ...], bits: Int8[np.ndarray, "sites samples"]
) -> Float[jax.Array, "entries samples"]:
    return evaluate(functions, bits)
