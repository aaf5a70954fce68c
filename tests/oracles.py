"""Answers worked out without stoqjax: Kronecker products, enumeration and free fermions."""

import itertools

import numpy as np
from scipy.special import logsumexp

PAULI = {
    "I": np.eye(2),
    "X": np.array([[0.0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1.0, -1]),
}


def all_bits(n):
    return np.array(list(itertools.product([0, 1], repeat=n)), dtype=int).reshape(2**n, n)


def dense_terms(terms, n):
    total = np.zeros((2**n, 2**n), complex)
    for sites, matrix in terms:
        order = [*sites, *(site for site in range(n) if site not in sites)]
        full = np.kron(matrix, np.eye(2 ** (n - len(sites)))).reshape((2,) * 2 * n)
        back = np.argsort(order)
        total += full.transpose([*back, *(n + back)]).reshape(2**n, 2**n)
    assert np.allclose(total.imag, 0)
    return total.real


def dense_paulis(strings, n):
    singles = [
        (coefficient, [dict(zip(sites, letters, strict=True)).get(i, "I") for i in range(n)])
        for letters, sites, coefficient in strings
    ]
    total = 0
    for coefficient, letters in singles:
        product = np.ones((1, 1))
        for letter in letters:
            product = np.kron(product, PAULI[letter])
        total = total + coefficient * product
    return np.real_if_close(total)


def lowest_state(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return values[0], vectors[:, 0]


def random_terms(rng, n, count, locality=3):
    """Dense stoquastic terms on random sites, and a field so that every site can flip."""
    terms = [((site,), -rng.uniform(0.3, 1) * PAULI["X"]) for site in range(n)]
    for _ in range(count):
        size = 2**locality
        matrix = -rng.uniform(0, 0.5, (size, size))
        matrix = (matrix + matrix.T) / 2
        np.fill_diagonal(matrix, rng.normal(size=size))
        terms.append((tuple(rng.choice(n, locality, replace=False)), matrix))
    return terms


def log_weights(machine):
    """Minus the energy of every state of an HBM, in float64."""
    bits = all_bits(machine.n_nodes)
    total = np.full(len(bits), -float(machine.offset))
    for nodes, tables in machine.groups:
        for row, table in zip(nodes, np.asarray(tables, float), strict=True):
            total -= table.reshape((2,) * len(row))[tuple(bits[:, row].T)]
    return total


def log_output(machine):
    """log f(x) for every visible state."""
    return logsumexp(log_weights(machine).reshape(2**machine.n_visible, -1), axis=1)


class FreeFermions:
    """The chain `-sum J_i Z_i Z_i+1 - sum h_i X_i`; a ring if there are as many J as h.

    On a ring, the fields must be positive, which puts the ground state in the even sector.
    An open chain may have an inverse temperature `beta`.
    """

    def __init__(self, fields, couplings, beta=None):
        n = len(fields)
        assert beta is None or len(couplings) < n
        matrix = np.diag(np.asarray(fields, float))
        matrix[np.arange(1, n), np.arange(n - 1)] = couplings[: n - 1]
        if len(couplings) == n:
            matrix[0, n - 1] = (-1) ** (n + 1) * couplings[-1]
        left, values, right = np.linalg.svd(matrix)
        polarisations = np.ones(n) if beta is None else np.tanh(beta * values)
        self.energy = -values @ polarisations
        self._green = left * polarisations @ right

    def x(self, site):
        return self._green[site, site]

    def zz(self, i, j):
        return np.linalg.det(self._green[i + 1 : j + 1, i:j])

    def squared_magnetisation(self):
        n = len(self._green)
        pairs = sum(self.zz(i, j) for i in range(n) for j in range(i + 1, n))
        return (n + 2 * pairs) / n**2
