"""Frustration-free Hamiltonians as lists of terms, and ground states by dense diagonalisation."""

import numpy as np

from tests.oracles import all_bits, dense_terms


def planted_terms(rng, n, count, locality=3, hopping=False):
    """Random stoquastic terms that annihilate one product state. Hopping ones keep its charge."""
    odds, terms = rng.uniform(0.4, 2.5, n), []
    for _ in range(count):
        sites = rng.choice(n, rng.integers(2, locality + 1), replace=False)
        bits = all_bits(len(sites))
        amplitudes = np.prod(odds[sites] ** bits, axis=1)
        links = np.triu(rng.uniform(0.2, 1, (len(bits),) * 2), 1) * (
            rng.random((len(bits),) * 2) < 0.7
        )
        if hopping:
            links *= bits.sum(axis=1)[:, None] == bits.sum(axis=1)
        links = links + links.T
        matrix = np.diag(links @ amplitudes / amplitudes + rng.normal()) - links
        terms.append((tuple(sites), matrix))
    return terms


def kink_terms(n, q=1.5, ring=False):
    """Biased hopping: the XXZ kink chain. On a ring, all but two strings are frustrated."""
    vector = np.array([0, q, -1, 0]) / np.hypot(q, 1)
    return [((i, (i + 1) % n), np.outer(vector, vector)) for i in range(n - 1 + ring)]


def projection_of_plus(terms, n):
    """The normalised projection of |+> on the ground space, and the gap above that space."""
    values, vectors = np.linalg.eigh(dense_terms(terms, n))
    ground = values < values[0] + 1e-9
    state = vectors[:, ground] @ vectors[:, ground].sum(axis=0)
    return state / np.linalg.norm(state), values[~ground][0] - values[0]
