"""The main job: from a Hamiltonian to its ground state, and to observables."""

from stoqjax.ground.gradients.expectations import expectation
from stoqjax.ground.gradients.fitting import HamiltonianFit, fit_hamiltonian
from stoqjax.ground.measurement import Measurement, measure, shots
from stoqjax.ground.scanning import Crossing, Scan, scan
from stoqjax.ground.state import GroundState, ground_state, ground_state_size

__all__ = [
    "Crossing",
    "GroundState",
    "HamiltonianFit",
    "Measurement",
    "Scan",
    "expectation",
    "fit_hamiltonian",
    "ground_state",
    "ground_state_size",
    "measure",
    "scan",
    "shots",
]
