"""Stoquastic ground states as classical Boltzmann machines, in JAX."""

from stoqjax.errors import InvalidInput, NotConverged, NotStoquastic, StoqjaxError, TooLarge
from stoqjax.machines import HBM, square, to_hbm

__all__ = [
    "HBM",
    "InvalidInput",
    "NotConverged",
    "NotStoquastic",
    "StoqjaxError",
    "TooLarge",
    "square",
    "to_hbm",
]
