"""`tune_steps`: a short circuit whose every layer has the length that lowers the energy most."""

from typing import NamedTuple

import jax
import numpy as np

from stoqjax import exact
from stoqjax.arrays import whole_number
from stoqjax.errors import TooLarge
from stoqjax.quantum import Circuit, Hamiltonian
from stoqjax.quantum.imaginary_time import Splitting, split
from stoqjax.quantum.scales import site_scales
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.quantum.statevector import one_thread
from stoqjax.storage import storable

MAX_STEPS = 64
# Times the largest frequency: the first step, the range of times, and the step that probes H.
_FIRST, _SHORTEST, _LONGEST, _PROBE = 2.0, 1e-3, 200.0, 1e-5
_NUDGE, _ITERATIONS = 1e-5, 100


@storable
class TunedCircuit(NamedTuple):
    """`times` holds the imaginary time of each layer of commuting terms, in their order."""

    circuit: Circuit
    times: np.ndarray
    energy: float


def tune_steps(hamiltonian: Hamiltonian, n_steps: int) -> TunedCircuit:
    """The circuit of `trotter(hamiltonian, step, n_steps)` with the times of lowest energy.

    Energies and gradients come from contraction, so the circuit must be short or the system narrow.
    """
    from scipy.optimize import minimize

    if whole_number(n_steps, "n_steps", 1) > MAX_STEPS:
        raise TooLarge(f"{n_steps:,} steps are past the limit of {MAX_STEPS}; use ground_state")
    stoquastic = stoquastic_form(hamiltonian)[0]
    splitting, unit = split(stoquastic), 1 / (site_scales(stoquastic).frequency.max() or 1.0)
    layers, shares = splitting.pattern(n_steps)
    probe, probe_shares = splitting.pattern(1)

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """`<psi| exp(-t H) |psi> / <psi|psi>` is `exp(-t E)` for a short time t."""
        times, values = unit * np.exp(logs), []
        for middle in (probe[:0], probe):
            inner = unit * _PROBE * probe_shares[: len(middle)]
            whole = np.r_[layers, middle, layers[::-1]], np.r_[times, inner, times[::-1]]
            log_z, slopes = _log_z_and_slopes(splitting, *whole)
            values.append(np.append(log_z, (slopes + slopes[::-1])[: len(times)]))
        change = (values[0] - values[1]) / _PROBE
        return change[0], change[1:]

    bounds = [np.log([_SHORTEST, _LONGEST])] * len(layers)
    options = {"maxiter": _ITERATIONS, "ftol": 1e-10, "gtol": 1e-7}
    with jax.enable_x64(True), one_thread():
        best = minimize(
            objective, np.log(_FIRST * shares), jac=True, bounds=bounds, options=options
        )
    times = unit * np.exp(best.x)
    return TunedCircuit(splitting.in_order(layers, times)[0], times, float(best.fun / unit))


def _log_z_and_slopes(
    splitting: Splitting, layers: np.ndarray, times: np.ndarray
) -> tuple[float, np.ndarray]:
    """log Z of the circuit's machine, and its derivative by the logarithm of each time."""
    circuit, places = splitting.in_order(layers, times)
    nudged = splitting.in_order(layers, times * (1 + _NUDGE))[0]
    eased = splitting.in_order(layers, times * (1 - _NUDGE))[0]
    labels = tuple(
        np.broadcast_to(place[:, None], table.shape)
        for place, table in zip(places, circuit.energies, strict=True)
    )
    machine, slopes = circuit.to_hbm(), np.zeros(len(times))
    parts = (part.to_hbm().tables for part in (nudged, eased, Circuit(circuit.wiring, labels, 0.0)))
    for shares, longer, shorter, label in zip(exact.factor_marginals(machine), *parts, strict=True):
        change = np.subtract(longer, shorter, out=np.zeros(longer.shape), where=longer < np.inf)
        gains = (np.asarray(shares) * change).sum(axis=1) / (2 * _NUDGE)
        slopes -= np.bincount(label[:, 0].astype(int), gains, len(times))
    return float(exact.log_z(machine)), slopes
