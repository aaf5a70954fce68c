"""Finding strongly coupled paths, such as world lines, in a machine."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Static, bit_table, ranks_within, unique_rows
from stoqjax.machines import HBM
from stoqjax.machines.finite import finite_tables

# Spin couplings below this mix as well node by node.
_WEAKEST_LINK = 0.1
# Forbidden states count as this energy when couplings are compared.
_ENERGY_CAP = 30.0
# Couplings closer than this ratio are too alike to single one out.
_MARGIN = 1.2


@dataclass(frozen=True, eq=False)
class Paths(Static):
    """Every node once, path after path. A factor meets a path in one node or two adjacent ones."""

    nodes: np.ndarray
    lengths: np.ndarray

    @classmethod
    def single_nodes(cls, n_nodes: int) -> "Paths":
        return cls(np.arange(n_nodes, dtype=np.int32), np.ones(n_nodes, np.int32))

    def locate(self) -> tuple[np.ndarray, np.ndarray]:
        """The path of each node, and its position on it."""
        if len(self.lengths) == len(self.nodes):
            path = np.empty_like(self.nodes)
            path[self.nodes] = np.arange(len(path), dtype=path.dtype)
            return path, np.zeros(len(path), np.int32)
        path, position = np.empty((2, len(self.nodes)), np.int32)
        path[self.nodes] = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        position[self.nodes] = ranks_within(self.lengths)
        return path, position


def find_paths(machine: HBM, clamped: np.ndarray) -> Paths:
    """Link nodes that are among each other's two strongest neighbours, then cut what curls back."""
    n_nodes = machine.n_nodes
    pairs, strengths = _couplings(machine)
    keep = _stand_out(n_nodes, pairs, strengths) & ~np.isin(pairs, clamped).any(axis=1)
    links, strengths = pairs[keep], strengths[keep]

    # One node of each ring is left out, or the ends of its path would touch.
    component = graphs.components(n_nodes, links)
    sizes = np.bincount(component)
    is_ring = np.bincount(component[links[:, 0]], minlength=len(sizes)) == sizes
    keep = ~np.isin(links, np.unique(component, return_index=True)[1][is_ring]).any(axis=1)

    touching = graphs.clique_edges(machine.topology.factors)
    while True:
        links, strengths = links[keep], strengths[keep]
        paths = _follow(n_nodes, links)
        path, order = paths.locate()[0], np.argsort(paths.nodes)
        first, last = np.sort(order[touching[np.equal(*path[touching].T)]], axis=1).T
        chord = last - first > 1
        if not chord.any():
            return paths
        starts, ends = (np.bincount(at[chord], minlength=n_nodes) for at in (first, last))
        spanned = np.cumsum(starts - ends)[order[links].min(axis=1)] > 0
        weakest = np.full(len(paths.lengths), np.inf)
        np.minimum.at(weakest, path[links[spanned, 0]], strengths[spanned])
        keep = ~(spanned & (strengths <= _MARGIN * weakest[path[links[:, 0]]]))


def _couplings(machine: HBM) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of nodes that are each other's strongest partner in a factor, and their coupling."""
    pairs, couplings = [np.empty((0, 2), np.int32)], [np.empty(0)]
    for nodes, tables in machine.groups:
        arity = nodes.shape[1]
        if arity < 2:
            continue
        columns = np.array(list(combinations(range(arity), 2)))
        spins = (1 - 2 * bit_table(arity)).astype(np.int8)
        energies = np.minimum(finite_tables(tables), _ENERGY_CAP)
        walsh = np.stack([energies @ (spins[:, i] * spins[:, j]) for i, j in columns]) / 2**arity
        involves = [np.flatnonzero((columns == i).any(axis=1)) for i in range(arity)]
        best = [among[np.abs(walsh[among]).argmax(axis=0)] for among in involves]
        for index, (i, j) in enumerate(columns):
            mutual = (best[i] == index) & (best[j] == index)
            pairs.append(nodes[mutual][:, [i, j]])
            couplings.append(walsh[index, mutual])
    distinct, which = unique_rows(np.sort(np.concatenate(pairs), axis=1))
    return distinct, np.abs(np.bincount(which, np.concatenate(couplings), len(distinct)))


def _stand_out(n_nodes: int, pairs: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Whether each pair is clearly stronger than the third strongest at both of its nodes."""
    ends, values = pairs.ravel(), np.repeat(strengths, 2)
    order = np.lexsort((-values, ends))
    third = order[ranks_within(np.bincount(ends, minlength=n_nodes)) == 2]
    bar = np.full(n_nodes, _WEAKEST_LINK)
    bar[ends[third]] = np.maximum(_WEAKEST_LINK, _MARGIN * values[third])
    return (strengths[:, None] > bar[pairs]).all(axis=1)


def _follow(n_nodes: int, links: np.ndarray) -> Paths:
    """List the nodes of each chain of links from one end."""
    from scipy.sparse import csgraph

    component = graphs.components(n_nodes, links)
    ends = np.flatnonzero(np.bincount(links.ravel(), minlength=n_nodes) < 2)
    starts = ends[np.unique(component[ends], return_index=True)[1]]
    from_root = np.stack([np.full(len(starts), n_nodes), starts], axis=1)
    graph = graphs.adjacency(n_nodes + 1, np.concatenate([links, from_root]))
    visited = csgraph.breadth_first_order(graph, n_nodes, return_predecessors=False)[1:]
    nodes = visited[np.argsort(component[visited], kind="stable")]
    return Paths(nodes.astype(np.int32), np.bincount(component).astype(np.int32))
