"""Stoquastic ground states as classical Boltzmann machines, in JAX."""

from stoqjax.errors import InvalidInput, NotConverged, NotStoquastic, StoqjaxError, TooLarge
from stoqjax.machines import HBM, square, to_hbm
from stoqjax.quantum import Circuit, Hamiltonian, PositiveOperator, rydberg, tfim, trotter, xxz

__all__ = [
    "HBM",
    "Circuit",
    "Hamiltonian",
    "InvalidInput",
    "NotConverged",
    "NotStoquastic",
    "PositiveOperator",
    "StoqjaxError",
    "TooLarge",
    "rydberg",
    "square",
    "tfim",
    "to_hbm",
    "trotter",
    "xxz",
]
