"""Exact diagonalisation, for systems whose state vector fits in memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array, Scalar, namespace
from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.ground.methods.protocol import Problem, Tolerances
from stoqjax.ground.result import Measurement
from stoqjax.qmc.trial_states import start_vector
from stoqjax.quantum import statevector
from stoqjax.quantum.observables import ENERGY, Function, Observables, evaluate
from stoqjax.runtime.programs import program
from stoqjax.runtime.random import generator
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.stats import Estimate

# Up to here it takes less time than compiling chains.
ALWAYS_EXACT_SITES = 20
# Node updates that take as long as diagonalising, per amplitude.
_UPDATES_PER_AMPLITUDE = 200
_ENTRIES_PER_CHUNK = 1 << 22
_ROUNDING_STEPS = 4


class Diagonalisation:
    name, is_sure = "exact", True

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        if problem.beta is not None or problem.ones is not None:
            return math.inf
        if problem.n_sites > statevector.MAX_SITES:
            return math.inf
        if problem.n_sites <= ALWAYS_EXACT_SITES or problem.method == self.name:
            return 0.0
        return _UPDATES_PER_AMPLITUDE * 2.0**problem.n_sites

    @statevector.one_thread()
    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        """Errors bound what is left of the iteration, and rounding."""
        if problem.beta is not None or problem.ones is not None:
            raise NotConverged("this method takes neither beta nor ones")
        observables, n_sites = problem.observables, problem.n_sites
        spectrum = statevector.lowest(problem.stoquastic, start_vector(problem.start))
        state_error = 2 * spectrum.residual / spectrum.gap + _ROUNDING_STEPS * np.finfo(float).eps
        found = {ENERGY: Estimate(float(spectrum.energy), float(spectrum.residual))}
        state = statevector.placed(spectrum.state, n_sites)
        for name, array in observables.operators.items():
            values, norms = np.zeros((2, math.prod(array.shape)))
            for index in range(len(values)):
                operator = statevector.Operator.of(array.entry(index, n_sites))
                values[index] = operator.expectation(state)
                norms[index] = operator.norm + abs(operator.shift)
            found[name] = Estimate.shaped(values, state_error * norms, array.shape)
        if observables.functions:
            n_before = observables.entries(next(iter(observables.functions))).start
            mean, spread, rounding = _averages(observables, n_sites, spectrum.state**2)
            for name in observables.functions:
                entries, shape = observables.entries(name), observables.shapes[name]
                own = slice(entries.start - n_before, entries.stop - n_before)
                if not np.isfinite(spread[own]).all():
                    raise InvalidInput(
                        f"observable {name!r} is NaN or infinite on a possible state"
                    )
                errors = (state_error + rounding) * spread[own]
                found[name] = Estimate.shaped(mean[own], errors, shape)
        return Measurement(found, "exact", {}, 0)

    def forecast_shots(self, problem: Problem, n: int) -> float:
        return self.forecast(problem, {})

    @statevector.one_thread()
    def shots(self, runner: Runner, problem: Problem, n: int) -> Samples:
        if problem.beta is not None or problem.ones is not None:
            raise NotConverged("this method takes neither beta nor ones")
        chances = statevector.lowest(problem.stoquastic, start_vector(problem.start)).state ** 2
        states = generator(problem.seed).choice(len(chances), n, p=chances / chances.sum())
        bits = states[:, None] >> np.arange(problem.n_sites)[::-1] & 1
        return Samples(bits.astype(np.int8), Diagnostics("exact", float(n)))


def _averages(
    observables: Observables, n_sites: int, probabilities: Float[np.ndarray, " states"]
) -> tuple[Float[np.ndarray, " entries"], Float[np.ndarray, " entries"], float]:
    """The mean and root mean square of each entry, and the relative rounding of the functions."""
    functions = tuple(observables.functions.values())
    width = n_sites + observables.size
    chunk = min(len(probabilities), 1 << (_ENTRIES_PER_CHUNK // width).bit_length())
    totals: Array = np.zeros(
        (2, sum(math.prod(observables.shapes[n]) for n in observables.functions))
    )
    for start in range(0, len(probabilities), chunk):
        values = _on_states(functions, n_sites, chunk, np.int32(start))
        parts = totals, probabilities[start : start + chunk], values
        totals = _add_moments(*statevector.placed(parts, n_sites))
    mean, squares = np.asarray(totals)
    return mean, np.sqrt(squares), _ROUNDING_STEPS * float(np.finfo(values.dtype).eps)


@program(static=(0, 1, 2))
@jax.default_matmul_precision("highest")
def _on_states(functions: tuple[Function, ...], n_sites: int, count: int, start: Scalar) -> Array:
    states = start + jnp.arange(count)
    return evaluate(functions, states[None] >> jnp.arange(n_sites)[::-1, None] & 1)


@statevector.VectorProgram
def _add_moments(
    totals: Float[Array, "2 entries"],
    weights: Float[Array, " states"],
    values: Float[Array, "entries states"],
) -> Float[Array, "2 entries"]:
    xp = namespace(totals)
    possible = xp.where(weights[None] > 0, values.astype(float), 0)
    return totals + xp.stack([possible @ weights, possible**2 @ weights])
