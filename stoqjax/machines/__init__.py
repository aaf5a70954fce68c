"""Classical energies over bits, and conversions between them."""

from stoqjax.machines.hbm import HBM, Machine, square, to_hbm

__all__ = ["HBM", "Machine", "square", "to_hbm"]
