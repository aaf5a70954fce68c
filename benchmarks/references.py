"""Known answers for the ground-state benchmarks."""

import math

# VarBench (github.com/varbench/varbench, commit 390a21e): exact for the tori, variational for
# 12x12, and quantum Monte Carlo for 10x10.
OPEN_12X12_ENERGY = -457.041866
TORUS_6X6_ENERGY = -115.232707303718
HEISENBERG_6X6_ENERGY = -97.7575895972357
HEISENBERG_OPEN_10X10_ENERGY = -251.46248
# VarBench again: a torus, and an open chain.
HEISENBERG_6X8_ENERGY = -129.7894394912
HEISENBERG_OPEN_200_ENERGY = -353.766222278
# For H = sum S.S, before the factor 3/2, with its error: Sandvik, arXiv:1101.3281.
HEISENBERG_32X32_STIFFNESS = 0.12606, 5e-5
# Heisenberg tori by their side, with errors, for H = sum S.S. -E/N is from a transcription of
# Sandvik, arXiv:2601.20189; S(pi, pi) and C(L/2, L/2) are from Sandvik, PRB 56, 11678 (1997).
HEISENBERG_ENERGIES = {
    6: (0.67887215, 2e-8),
    8: (0.67349005, 2e-8),
    10: (0.67155266, 2e-8),
    16: (0.66997660, 2e-8),
    32: (0.66951133, 3e-8),
}
HEISENBERG_STRUCTURE_FACTORS = {
    6: (2.51799, 6e-5),
    8: (3.7939, 2e-4),
    10: (5.3124, 3e-4),
    16: (11.352, 2e-3),
}
HEISENBERG_FARTHEST_CORRELATIONS = {
    6: (0.050856, 3e-6),
    8: (0.045867, 5e-6),
    10: (0.042851, 6e-6),
    16: (0.03839, 2e-5),
}
# E/N of the open arrays of `benchmarks.qmc`: constants in public code, which gives no errors.
RYDBERG_ENERGIES = {8: -0.405180, 12: -0.388486, 16: -0.380515}
# Free fermions.
OPEN_10_ENERGY = -12.381489999654734
RING_64_SQUARED_MAGNETISATION = 0.371455


def ring_energy(n_sites: int) -> float:
    return -2 / math.sin(math.pi / (2 * n_sites))
