"""Exact expectation values, for systems whose state vector fits in memory."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput
from stoqjax.machines import Machine
from stoqjax.qmc.trial_states import start_vector
from stoqjax.quantum import Hamiltonian, statevector
from stoqjax.quantum.observables import ENERGY, Observables, evaluate
from stoqjax.stats import Estimate

_ENTRIES_PER_CHUNK = 1 << 22
_ROUNDING_STEPS = 4


@statevector.one_thread()
def measure_exactly(
    stoquastic: Hamiltonian, observables: Observables, start: Machine | None
) -> dict[str, Estimate]:
    """Errors bound what is left of the iteration, and rounding."""
    spectrum = statevector.lowest(stoquastic, start_vector(start))
    state_error = 2 * spectrum.residual / spectrum.gap + _ROUNDING_STEPS * np.finfo(float).eps
    found = {ENERGY: Estimate(float(spectrum.energy), float(spectrum.residual))}
    for name, hamiltonian in observables.operators.items():
        operator = statevector.Operator(hamiltonian)
        error = float(state_error * (operator.norm + abs(operator.shift)))
        found[name] = Estimate(operator.expectation(spectrum.state), error)
    if observables.functions:
        n_before = len(found)
        mean, spread, rounding = _averages(observables, stoquastic.n_sites, spectrum.state**2)
        for name in observables.functions:
            entries, shape = observables.entries(name), observables.shapes[name]
            own = slice(entries.start - n_before, entries.stop - n_before)
            if not np.isfinite(spread[own]).all():
                raise InvalidInput(f"observable {name!r} is NaN or infinite on a possible state")
            found[name] = Estimate.shaped(mean[own], (state_error + rounding) * spread[own], shape)
    return found


def _averages(
    observables: Observables, n_sites: int, probabilities: np.ndarray
) -> tuple[Array, Array, float]:
    """The mean and root mean square of each entry, and the relative rounding of the functions."""
    functions = tuple(observables.functions.values())
    width = n_sites + observables.entries(list(observables.functions)[-1]).stop
    chunk = min(len(probabilities), 1 << (_ENTRIES_PER_CHUNK // width).bit_length())
    mean = squares = 0.0
    for start in range(0, len(probabilities), chunk):
        values = np.asarray(_on_states(functions, n_sites, chunk, start))
        weights = probabilities[start : start + chunk]
        possible = np.where(weights > 0, values.astype(float), 0)
        mean, squares = mean + possible @ weights, squares + possible**2 @ weights
    return mean, np.sqrt(squares), _ROUNDING_STEPS * float(np.finfo(values.dtype).eps)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _on_states(functions: Any, n_sites: int, count: int, start: Array) -> Array:
    states = start + jnp.arange(count)
    return evaluate(functions, states[None] >> jnp.arange(n_sites)[::-1, None] & 1)
