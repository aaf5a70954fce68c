"""A search for ordered modes that a boundary state has lost.

Fields near both ends can make one order so rare there that both sweeps drop it, though the bulk
prefers it. Such a mode has an importance weight far above Z. An order that is lost in one region
alone is found by splicing that region of a scout into one of the boundary's own draws.
"""

from collections.abc import Callable
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from stoqjax import graphs
from stoqjax.arrays import bit_table
from stoqjax.machines import HBM
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.sampling.targets import Target

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROUNDS, _WITNESSES = 8, 8
# Mean field falls short of an ordered mode's log weight by less than this for each node.
_SHORTFALL = 0.05
# In nats: the excess weight of a state that is lost, and the deficit of a mode that cannot matter.
_LOST, _NEGLIGIBLE = 10.0, 25.0
# A region is spliced in even if it loses this many nats.
_FAVOUR = 5.0
# Flows are 32-bit integers, with so many units to the nat.
_UNITS, _MOST_NATS = 1000, 1e5

_States = Int8[np.ndarray, "nodes states"]
_Means = Float[np.ndarray, "nodes states"]
_Proposer = Callable[[int, _States], tuple[_States, Float[np.ndarray, " states"]]]


class Scouts:
    """Mean-field states, relaxed from both constant states and from the couplings' own order."""

    def __init__(self, target: Target) -> None:
        self._machine, hbm = target.softened(), target.hbm
        lowest = sum(np.minimum(t, FORBIDDEN).min(axis=1).sum() for t in hbm.tables)
        self._offset, self._couplings = float(hbm.offset + lowest), _couplings(self._machine)
        order = _ordered(self._couplings)
        starts = np.stack([order, ~order, order & False, order | True], axis=1)
        self._means, self._log_masses = self._relaxed(starts)

    def show_a_loss(self, log_z: float, propose: _Proposer) -> bool:
        """`propose(count, given)` weighs the given states, and then so many of its own."""
        modes, count = (self._means > 0.5).astype(np.int8), len(self._log_masses)
        bits, log_weights = propose(_WITNESSES, modes)
        is_lost = log_weights > log_z + _LOST
        if is_lost[count:].any():
            return True
        # A scout that breaks a constraint in one place may still be lost in another.
        is_suspect = is_lost[:count] | np.isinf(log_weights[:count])
        if not is_suspect.any():
            return False
        means, log_masses = self._relaxed(bits[:, count:])
        best = int(log_masses.argmax())
        least = max(log_z + self._offset - _SHORTFALL * len(bits), log_masses[best]) - _NEGLIGIBLE
        if np.any(self._log_masses[is_lost[:count]] > least):
            return True
        own, suspects = bits[:, [count + best]], self._means.T[is_suspect]
        taken = np.stack([self._better_part(means[:, best], scout) for scout in suspects], axis=1)
        fused = np.where(taken, modes[:, is_suspect], own)[:, taken.any(axis=0)]
        return bool(fused.size and propose(0, fused)[1].max() > log_z + _LOST)

    def _relaxed(self, starts: np.ndarray) -> tuple[_Means, Float[np.ndarray, " states"]]:
        """The means, and the mean-field bound on the log weight, after some rounds."""
        from scipy.special import expit

        means = starts.astype(float)
        for _ in range(_ROUNDS):
            means += 0.7 * (expit(-_mean_energy(self._machine, means)[1]) - means)
        return means, _entropies(means).sum(axis=0) - _mean_energy(self._machine, means)[0]

    def _better_part(self, own: np.ndarray, scout: np.ndarray) -> Bool[np.ndarray, " nodes"]:
        """Where the scout's means lower the free energy: a fusion move (Lempitsky et al., 2010)."""
        shifts, pairs = scout - own, self._couplings.tocoo()
        costs = shifts * _mean_energy(self._machine, own[:, None])[1][:, 0]
        costs += _entropies(own) - _entropies(scout)
        costs -= _FAVOUR * np.abs(shifts) / max(np.abs(shifts).sum(), 1)
        halves = 2 * pairs.data * shifts[pairs.row] * shifts[pairs.col]
        costs += sum(np.bincount(ends, halves, len(own)) for ends in (pairs.row, pairs.col))
        # Pairs that would gain from a cut are charged as if they did not, which errs upwards.
        edges = np.stack([pairs.row, pairs.col], axis=1)
        return _cheapest_set(costs, edges, np.maximum(-halves, 0)) & (np.abs(shifts) > 0.5)


def _cheapest_set(
    costs: Float[np.ndarray, " nodes"],
    edges: Int[np.ndarray, "edges 2"],
    cuts: Float[np.ndarray, " edges"],
) -> Bool[np.ndarray, " nodes"]:
    """The set with the least sum of its nodes' costs and of the edges that leave it."""
    from scipy import sparse

    source, sink, nodes = len(costs), len(costs) + 1, np.arange(len(costs))
    tails = np.concatenate([*edges.T, np.where(costs < 0, source, nodes)])
    heads = np.concatenate([*edges.T[::-1], np.where(costs < 0, nodes, sink)])
    nats = np.minimum(np.concatenate([cuts, cuts, np.abs(costs)]), _MOST_NATS)
    capacities = np.rint(_UNITS * nats).astype(np.int32)
    places = tails.astype(np.int32), heads.astype(np.int32)
    graph = sparse.csr_array((capacities, places), (sink + 1, sink + 1))
    spare = graph - sparse.csgraph.maximum_flow(graph, source, sink).flow
    return np.isin(nodes, sparse.csgraph.breadth_first_order(spare > 0, source)[0])


def _entropies(means: np.ndarray) -> np.ndarray:
    from scipy.special import entr

    return entr(means) + entr(1 - means)


def _mean_energy(machine: HBM, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of independent bits with these means (nodes, states), and its gradient."""
    total, gradient = np.zeros(means.shape[1]), np.zeros(means.shape)
    for nodes, tables in machine.groups:
        members = means[nodes.T].transpose(0, 2, 1)
        for own, column in enumerate(nodes.T):
            table = np.moveaxis(np.asarray(tables).T.reshape(*[2] * len(members), 1, -1), own, -3)
            for other in np.delete(members, own, axis=0):
                table = table[0] + other * (table[1] - table[0])
            slopes = np.broadcast_to(table[1] - table[0], members[own].shape)
            gradient += np.stack([np.bincount(column, row, len(means)) for row in slopes], axis=1)
        total += (table[0] + members[-1] * slopes).sum(axis=1)
    return total, gradient


def _couplings(machine: HBM) -> "csr_array":
    """The energy of each product of two spins, above the diagonal."""
    from scipy import sparse

    size = machine.n_nodes
    couplings = sparse.csr_array((size, size))
    for nodes, tables in machine.groups:
        spins = 2.0 * bit_table(nodes.shape[1]) - 1
        for pair in combinations(range(nodes.shape[1]), 2):
            values = tables @ spins[:, pair].prod(axis=1) / len(spins)
            couplings += sparse.csr_array((values, tuple(np.sort(nodes[:, pair]).T)), (size, size))
    return couplings


def _ordered(couplings: "csr_array") -> np.ndarray:
    """Bits that satisfy a spanning tree of the strongest pair couplings."""
    from scipy import sparse

    size = couplings.shape[0]
    first, second = sparse.csgraph.minimum_spanning_tree(-abs(couplings)).nonzero()
    if not len(first):
        return np.zeros(size, bool)
    opposed = (couplings + couplings.T)[first, second] > 0
    # Node i + size stands for node i with its bit flipped.
    links = [np.stack([first + size * k, second + size * (opposed ^ k)], axis=1) for k in (0, 1)]
    labels = graphs.components(2 * size, np.concatenate(links))
    return labels[:size] < labels[size:]
