"""Fitting states to Hamiltonians."""

from stoqjax.training.states.steps import TunedCircuit, tune_steps
from stoqjax.training.states.variational import FittedState, fit_ground_state

__all__ = ["FittedState", "TunedCircuit", "fit_ground_state", "tune_steps"]
