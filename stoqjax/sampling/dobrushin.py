"""A proof that Gibbs sampling mixes quickly, where couplings are weak.

The influence of one node on another is the most that it can change the other's conditional
probability. If the influences on each node sum to at most c < 1 (Dobrushin's condition), a chain
and an exact sample can be coupled so that each node differs with chance c**t after t sweeps.
"""

import math
from collections.abc import Iterable
from itertools import combinations

import numpy as np

# The total variation that is allowed between all the samples of a call and exact ones.
_DISTANCE = 1e-6


def largest_influence(n_nodes: int, groups: Iterable[tuple[np.ndarray, np.ndarray]]) -> float:
    """A bound on c, from groups of nodes (factors, k) and finite tables (factors, 2**k)."""
    totals = np.zeros(n_nodes)
    for nodes, tables in groups:
        count, arity = nodes.shape
        cubes = np.ascontiguousarray(tables.T).reshape(*[2] * arity, count)
        for first, second in combinations(range(arity), 2):
            swings = np.abs(np.diff(np.diff(cubes, axis=first), axis=second))
            influences = np.tanh(swings.reshape(1 << (arity - 2), count).max(axis=0) / 4)
            for column in first, second:
                totals += np.bincount(nodes[:, column], influences, n_nodes)
            if totals.max(initial=0) >= 1:
                return math.inf
    return float(totals.max(initial=0))


def sufficient_sweeps(influence: float, n_bits: int) -> float:
    """After so many sweeps from any start, `n_bits` bits are as good as exact."""
    if influence >= 1:
        return math.inf
    return math.ceil(math.log(_DISTANCE / max(n_bits, 1)) / math.log(max(influence, 1e-300)))
