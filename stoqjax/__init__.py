"""Stoquastic ground states as classical Boltzmann machines, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from stoqjax import exact, io, training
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
    anneal_log_z,
    estimate_log_z,
    log_likelihood,
    run_chains,
    sample,
    temper,
    walk,
)
from stoqjax.stats import Estimate
from stoqjax.storage import load, save
from stoqjax.training import Fit, fit
from stoqjax.training.inference import (
    features,
    fill_in,
    free_energy,
    lower_bound,
    pseudo_likelihood,
)
from stoqjax.training.states import FittedState, fit_ground_state, tune_steps

if TYPE_CHECKING:
    from stoqjax import dwave as dwave
    from stoqjax import plot as plot

__all__ = [
    "DBM",
    "HBM",
    "RBM",
    "BoltzmannMachine",
    "Circuit",
    "Estimate",
    "Fit",
    "FittedState",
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
    "anneal_log_z",
    "convert",
    "estimate_log_z",
    "exact",
    "features",
    "fill_in",
    "fit",
    "fit_ground_state",
    "free_energy",
    "ground_state",
    "ground_state_size",
    "io",
    "is_frustration_free",
    "lattice",
    "load",
    "log_likelihood",
    "lower_bound",
    "measure",
    "parent_hamiltonian",
    "pseudo_likelihood",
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
    "training",
    "trotter",
    "tune_steps",
    "walk",
    "xxz",
]


def __getattr__(name: str) -> Any:
    # These load Ocean and matplotlib, so they wait until they are used.
    if name in ("dwave", "plot"):
        return importlib.import_module(f"stoqjax.{name}")
    raise AttributeError(f"module 'stoqjax' has no attribute {name!r}")
