"""Conversions between machines, and the contractions that they need."""

from stoqjax.quantum.conversions.targets import (
    EPSILON,
    TARGETS,
    Conversion,
    convert,
    to_boltzmann_machine,
    to_dbm,
    to_ising,
    to_rbm,
)

__all__ = [
    "EPSILON",
    "TARGETS",
    "Conversion",
    "convert",
    "to_boltzmann_machine",
    "to_dbm",
    "to_ising",
    "to_rbm",
]
