"""Stoquastic ground states as classical Boltzmann machines, in JAX."""

import importlib
from typing import Any

from stoqjax import exact, io
from stoqjax.errors import InvalidInput, NotConverged, NotStoquastic, StoqjaxError, TooLarge
from stoqjax.ground import GroundState, Measurement, ground_state, ground_state_size, measure
from stoqjax.machines import DBM, HBM, RBM, BoltzmannMachine, Ising, square, to_hbm
from stoqjax.quantum import (
    Circuit,
    Hamiltonian,
    PositiveOperator,
    convert,
    is_frustration_free,
    lattice,
    parent_hamiltonian,
    rydberg,
    tfim,
    to_boltzmann_machine,
    to_dbm,
    to_ising,
    to_rbm,
    trotter,
    xxz,
)
from stoqjax.sampling import (
    Samples,
    estimate_log_z,
    log_likelihood,
    run_chains,
    sample,
    temper,
    walk,
)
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
    "Samples",
    "StoqjaxError",
    "TooLarge",
    "convert",
    "estimate_log_z",
    "exact",
    "ground_state",
    "ground_state_size",
    "io",
    "is_frustration_free",
    "lattice",
    "load",
    "log_likelihood",
    "measure",
    "parent_hamiltonian",
    "run_chains",
    "rydberg",
    "sample",
    "save",
    "square",
    "temper",
    "tfim",
    "to_boltzmann_machine",
    "to_dbm",
    "to_hbm",
    "to_ising",
    "to_rbm",
    "trotter",
    "walk",
    "xxz",
]


def __getattr__(name: str) -> Any:
    # These load Ocean and matplotlib, so they wait until they are used.
    if name in ("dwave", "plot", "training"):
        return importlib.import_module(f"stoqjax.{name}")
    if name in ("Fit", "fit"):
        return getattr(importlib.import_module("stoqjax.training"), name)
    raise AttributeError(f"module 'stoqjax' has no attribute {name!r}")
