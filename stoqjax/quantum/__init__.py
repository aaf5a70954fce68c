"""Hamiltonians, positive operators and circuits."""

from stoqjax.quantum.circuit import Circuit, PositiveOperator
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.imaginary_time import trotter
from stoqjax.quantum.models import lattice, rydberg, tfim, xxz

__all__ = [
    "Circuit",
    "Hamiltonian",
    "PositiveOperator",
    "lattice",
    "rydberg",
    "tfim",
    "trotter",
    "xxz",
]
