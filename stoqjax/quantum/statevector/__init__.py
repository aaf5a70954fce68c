"""Hamiltonians and time steps acting on whole state vectors, in float64."""

from stoqjax.quantum.statevector.evolution import Target, evolve, repeated, trajectory
from stoqjax.quantum.statevector.lanczos import Spectrum, lowest
from stoqjax.quantum.statevector.operators import Operator
from stoqjax.quantum.statevector.vectors import (
    MAX_SITES,
    VectorProgram,
    one_thread,
    or_plus,
    placed,
)

__all__ = [
    "MAX_SITES",
    "Operator",
    "Spectrum",
    "Target",
    "VectorProgram",
    "evolve",
    "lowest",
    "one_thread",
    "or_plus",
    "placed",
    "repeated",
    "trajectory",
]
