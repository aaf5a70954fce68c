"""Hamiltonians, positive operators and circuits."""

from stoqjax.quantum.circuit import Circuit, PositiveOperator
from stoqjax.quantum.conversions import convert, to_boltzmann_machine, to_dbm, to_ising, to_rbm
from stoqjax.quantum.frustration import is_frustration_free
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.imaginary_time import trotter
from stoqjax.quantum.models import lattice, positions, rydberg, sublattices, tfim, xxz
from stoqjax.quantum.parent import classical_hamiltonian, gibbs_machine, parent_hamiltonian
from stoqjax.quantum.sectors import Sector

__all__ = [
    "Circuit",
    "Hamiltonian",
    "PositiveOperator",
    "Sector",
    "classical_hamiltonian",
    "convert",
    "gibbs_machine",
    "is_frustration_free",
    "lattice",
    "parent_hamiltonian",
    "positions",
    "rydberg",
    "sublattices",
    "tfim",
    "to_boltzmann_machine",
    "to_dbm",
    "to_ising",
    "to_rbm",
    "trotter",
    "xxz",
]
