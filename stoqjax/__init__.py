"""Stoquastic ground states as classical Boltzmann machines, in JAX."""

from stoqjax import exact, io
from stoqjax.errors import InvalidInput, NotConverged, NotStoquastic, StoqjaxError, TooLarge
from stoqjax.ground import GroundState, Measurement, ground_state, measure
from stoqjax.machines import DBM, HBM, RBM, BoltzmannMachine, Ising, square, to_hbm
from stoqjax.quantum import (
    Circuit,
    Hamiltonian,
    PositiveOperator,
    lattice,
    rydberg,
    tfim,
    trotter,
    xxz,
)
from stoqjax.sampling import run_chains
from stoqjax.stats import Estimate
from stoqjax.storage import load, save

__all__ = [
    "DBM",
    "HBM",
    "RBM",
    "BoltzmannMachine",
    "Circuit",
    "Estimate",
    "GroundState",
    "Hamiltonian",
    "InvalidInput",
    "Ising",
    "Measurement",
    "NotConverged",
    "NotStoquastic",
    "PositiveOperator",
    "StoqjaxError",
    "TooLarge",
    "exact",
    "ground_state",
    "io",
    "lattice",
    "load",
    "measure",
    "run_chains",
    "rydberg",
    "save",
    "square",
    "tfim",
    "to_hbm",
    "trotter",
    "xxz",
]
