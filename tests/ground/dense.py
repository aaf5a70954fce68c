"""Responses by dense diagonalisation, from finite differences and quadrature."""

import numpy as np

from tests.oracles import all_bits, dense_terms


class Dense:
    """The thermal state, or the ground state without `beta`, among the states with `ones`."""

    def __init__(self, hamiltonian, beta=None, ones=None):
        self.n, self.beta, bits = hamiltonian.n_sites, beta, all_bits(hamiltonian.n_sites)
        self.kept = np.flatnonzero((bits.sum(axis=1) == ones) | (ones is None))
        self.spins, self.matrix = 1 - 2 * bits[self.kept], self.of(hamiltonian)

    def of(self, operator):
        return dense_terms(operator.terms, self.n)[np.ix_(self.kept, self.kept)]

    def density(self, matrix):
        levels, vectors = np.linalg.eigh(matrix)
        weights = np.exp(-(self.beta or 1e9) * (levels - levels[0]))
        return vectors * (weights / weights.sum()) @ vectors.T

    def free_energy(self, matrix):
        levels = np.linalg.eigvalsh(matrix)
        beta = self.beta or 1e9
        return levels[0] - np.log(np.exp(-beta * (levels - levels[0])).sum()) / beta

    def diagonal_mean(self, values):
        return np.diag(self.density(self.matrix)) @ values

    def susceptibility(self, pattern, h=1e-5):
        field = np.diag(self.spins @ pattern)
        up, down = (np.sum(self.density(self.matrix - x * field) * field) for x in (h, -h))
        return (up - down) / (2 * h * self.n)

    def specific_heat(self):
        rho, matrix = self.density(self.matrix), self.matrix
        return self.beta**2 * (np.sum(rho * (matrix @ matrix)) - np.sum(rho * matrix) ** 2) / self.n

    def correlation(self, operator, times):
        levels, vectors = np.linalg.eigh(self.matrix)
        levels, turned = levels - levels[0], vectors.T @ operator @ vectors
        beta = self.beta or 1e9
        total = np.exp(-beta * levels).sum()
        mean = np.exp(-beta * levels) @ np.diag(turned) / total
        found = [np.exp((t - beta) * levels) @ turned**2 @ np.exp(-t * levels) for t in times]
        return (np.array(found) / total - mean**2) / self.n

    def time_correlation(self, pattern, times):
        return self.correlation(np.diag(self.spins @ pattern), times)

    def fidelity_susceptibility(self, perturbation, h=1e-4):
        operator = self.of(perturbation)
        if self.beta is None:
            up, down = (self.density(self.matrix + x * operator) for x in (h, -h))
            return (1 - np.sum(up * down)) / (4 * h**2 * self.n)
        nodes, weights = np.polynomial.legendre.leggauss(60)
        times = (nodes + 1) * self.beta / 4
        return self.beta / 4 * weights @ (times * self.correlation(operator, times))

    def stiffness(self, places, period, h=1e-3):
        """The whole twist is put on the hops that cross the seam of this coordinate."""
        moved = (self.spins @ places)[:, None] / 2 - (self.spins @ places)[None] / 2
        laps = np.round(moved / period)
        up, flat = (self.free_energy(self.matrix * np.exp(1j * x * period * laps)) for x in (h, 0))
        return 2 * (up - flat) / (h**2 * self.n)

    def renyi(self, count):
        """Of the first sites."""
        whole = np.zeros((2**self.n, 2**self.n))
        whole[np.ix_(self.kept, self.kept)] = self.density(self.matrix)
        sides = 2**count, 2 ** (self.n - count)
        return -np.log(np.sum(np.einsum("abcb->ac", whole.reshape(sides + sides)) ** 2))
