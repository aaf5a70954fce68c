"""A machine's energies as one vector, and the part of it that clamping some nodes leaves.

The vector holds the offset, every table, and then a table of two entries for each node. Those are
normally zero: they are there so that the probabilities of the entries include the node marginals.
"""

from typing import NamedTuple

import numpy as np

from stoqjax.arrays import Array, bit_table, namespace
from stoqjax.machines import HBM
from stoqjax.machines.topology import Topology


def energy_vector(hbm: HBM, node_tables: Array | None = None) -> Array:
    xp = namespace(hbm, node_tables)
    last = np.zeros(2 * hbm.n_nodes) if node_tables is None else node_tables
    return xp.concatenate(
        [xp.asarray(part).reshape(-1) for part in (hbm.offset, *hbm.tables, last)]
    )


def split_vector(topology: Topology, vector: Array) -> list[Array]:
    """The inverse of `energy_vector`: the tables of each arity, and last those of the nodes."""
    tables, start = [], 0
    for nodes in _scopes(topology):
        count, size = len(nodes), 1 << nodes.shape[1]
        tables.append(vector[start : start + count * size].reshape(count, size))
        start += count * size
    return tables[1:]


def _scopes(topology: Topology) -> list[np.ndarray]:
    nodes = np.arange(topology.n_nodes, dtype=np.int32)[:, None]
    return [np.zeros((1, 0), np.int32), *topology.factors, nodes]


class FreeFactors(NamedTuple):
    """Factors with equally many free nodes and equally many clamped ones."""

    nodes: np.ndarray
    # (factors, 2**free): positions in the energy vector when every clamped node is 0.
    entries: np.ndarray
    # (factors, clamped): each clamped node's place in the list, and its stride in the table.
    clamps: np.ndarray
    strides: np.ndarray


class Clamping:
    def __init__(self, topology: Topology, clamped: np.ndarray) -> None:
        place = np.full(topology.n_nodes, -1, np.int32)
        place[clamped] = np.arange(len(clamped))
        self.groups: list[FreeFactors] = []
        self.vector_size = 0
        for nodes in _scopes(topology):
            count, arity = nodes.shape
            starts = self.vector_size + (np.arange(count) << arity)
            self.vector_size += count << arity
            is_free = place[nodes] < 0
            n_free = is_free.sum(axis=1)
            for free in np.flatnonzero(np.bincount(n_free)).tolist():
                rows = np.flatnonzero(n_free == free)
                free_first = np.argsort(~is_free[rows], axis=1, kind="stable")
                ordered = np.take_along_axis(nodes[rows], free_first, axis=1)
                strides = (1 << (arity - 1 - free_first)).astype(np.int32)
                entries = starts[rows, None] + strides[:, :free] @ bit_table(free).T
                self.groups.append(
                    FreeFactors(
                        ordered[:, :free],
                        entries.astype(np.int32),
                        place[ordered[:, free:]],
                        strides[:, free:],
                    )
                )

    def entries(self, values: Array) -> Array:
        """Positions in the energy vector of all the groups' entries, given the clamped bits."""
        parts = []
        for group in self.groups:
            entries = group.entries
            if group.clamps.size:
                shifts = (values[group.clamps].astype(np.int32) * group.strides).sum(
                    axis=1, dtype=np.int32
                )
                entries = entries + shifts[:, None]
            parts.append(entries.reshape(-1))
        return namespace(parts).concatenate(parts)
