"""Fitting states to Hamiltonians."""

from stoqjax.variational.steps import TunedCircuit, tune_steps
from stoqjax.variational.variational import FittedState, fit_ground_state

__all__ = ["FittedState", "TunedCircuit", "fit_ground_state", "tune_steps"]
