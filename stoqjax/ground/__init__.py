"""The main job: from a Hamiltonian to its ground state, and to observables."""

from stoqjax.ground.measurement import Measurement, measure, shots
from stoqjax.ground.scanning import Crossing, Scan, scan
from stoqjax.ground.state import GroundState, ground_state, ground_state_size

__all__ = [
    "Crossing",
    "GroundState",
    "Measurement",
    "Scan",
    "ground_state",
    "ground_state_size",
    "measure",
    "scan",
    "shots",
]
