"""Responses of chains that are free fermions, for each site."""

import numpy as np
from scipy import linalg


class IsingChain:
    """`-sum J_i Z_i Z_i+1 - sum h_i X_i`, with open ends."""

    def __init__(self, couplings, fields):
        matrix = np.diag(fields) - np.diag(couplings, 1)
        self.left, self.values, self.right = linalg.svd(matrix, lapack_driver="gesvd")
        # The first spin makes a single fermion.
        self.gaps, self.first = 2 * self.values, self.right[:, 0] ** 2 / len(fields)

    def susceptibility_of_first(self):
        return 2 * self.first @ (1 / self.gaps)

    def time_correlation_of_first(self, times):
        return np.exp(-np.outer(times, self.gaps)) @ self.first

    def fidelity_susceptibility(self, changes):
        """To these changes of the fields."""
        turned = self.left.T * changes @ self.right.T
        angles = (turned - turned.T) / np.add.outer(self.values, self.values)
        return np.sum(angles**2) / (8 * len(changes))


class Hopping:
    """`-sum J_i (X_i X_i+1 + Y_i Y_i+1) + sum h_i Z_i` with so many ones, on a chain or a ring."""

    def __init__(self, couplings, fields, ones):
        self.couplings, self.fields, self.ones = couplings, fields, ones

    def _levels(self, twist=0.0):
        n, count = len(self.fields), len(self.couplings)
        hops = np.zeros((n, n), complex)
        hops[np.arange(count), np.arange(1, count + 1) % n] = self.couplings * np.exp(1j * twist)
        hops[n - 1, 0] *= (-1) ** (self.ones + 1)
        return np.linalg.eigh(-2 * (hops + hops.conj().T + np.diag(self.fields)))

    def lines(self, pattern):
        (levels, orbitals), ones = self._levels(), self.ones
        amplitudes = 2 * orbitals[:, ones:].conj().T * pattern @ orbitals[:, :ones]
        gaps = np.subtract.outer(levels[ones:], levels[:ones])
        return gaps.ravel(), np.abs(amplitudes.ravel()) ** 2 / len(pattern)

    def stiffness(self, twist=1e-4):
        up, flat = (self._levels(x)[0][: self.ones].sum() for x in (twist, 0))
        return 2 * (up - flat) / (twist**2 * len(self.fields))
