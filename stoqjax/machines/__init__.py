"""Classical energies over bits, and conversions between them."""

from stoqjax.machines.hbm import HBM, Machine, square, to_hbm
from stoqjax.machines.layered import DBM, RBM
from stoqjax.machines.pairwise import BoltzmannMachine, Ising
from stoqjax.machines.sparse import SparseWeights

__all__ = [
    "DBM",
    "HBM",
    "RBM",
    "BoltzmannMachine",
    "Ising",
    "Machine",
    "SparseWeights",
    "square",
    "to_hbm",
]
