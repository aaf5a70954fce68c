"""The main job: from a Hamiltonian to its ground state, and to observables."""

from stoqjax.ground.measurement import Measurement, measure, shots
from stoqjax.ground.state import GroundState, ground_state, ground_state_size

__all__ = ["GroundState", "Measurement", "ground_state", "ground_state_size", "measure", "shots"]
