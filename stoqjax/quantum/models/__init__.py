"""Lattices and standard models."""

from stoqjax.quantum.models.lattices import lattice, positions, sublattices
from stoqjax.quantum.models.standard import rydberg, tfim, xxz

__all__ = ["lattice", "positions", "rydberg", "sublattices", "tfim", "xxz"]
