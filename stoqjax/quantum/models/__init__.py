"""Lattices and standard models."""

from stoqjax.quantum.models.standard import lattice, rydberg, tfim, xxz

__all__ = ["lattice", "rydberg", "tfim", "xxz"]
