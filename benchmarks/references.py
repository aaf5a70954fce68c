"""Known answers for the ground-state benchmarks."""

import math

# VarBench (github.com/varbench/varbench, commit 390a21e): exact for the tori, variational for
# 12x12, and quantum Monte Carlo for 10x10.
OPEN_12X12_ENERGY = -457.041866
TORUS_6X6_ENERGY = -115.232707303718
HEISENBERG_6X6_ENERGY = -97.7575895972357
HEISENBERG_OPEN_10X10_ENERGY = -251.46248
# Free fermions.
OPEN_10_ENERGY = -12.381489999654734
RING_64_SQUARED_MAGNETISATION = 0.371455


def ring_energy(n_sites: int) -> float:
    return -2 / math.sin(math.pi / (2 * n_sites))
