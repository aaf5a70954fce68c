"""Vectorised host algorithms on graphs given as arrays of edges, shape (edges, 2)."""

from itertools import combinations
from typing import Any

import numpy as np

from stoqjax.arrays import ranks_within


def adjacency(n_nodes: int, edges: np.ndarray) -> Any:
    """The symmetric boolean CSR matrix of the edges, without loops."""
    from scipy import sparse

    first, second = edges[edges[:, 0] != edges[:, 1]].T
    one_way = sparse.csr_array((np.ones(len(first), bool), (first, second)), (n_nodes, n_nodes))
    return one_way + one_way.T


def components(n_nodes: int, edges: np.ndarray) -> np.ndarray:
    """A label for each node's connected component, counting from 0."""
    from scipy import sparse

    matrix = sparse.csr_array((np.ones(len(edges), bool), tuple(edges.T)), (n_nodes, n_nodes))
    return sparse.csgraph.connected_components(matrix, directed=False)[1]


def clique_edges(hyperedges: list[np.ndarray] | tuple[np.ndarray, ...]) -> np.ndarray:
    """An edge for each pair of nodes that share a row of one of the arrays."""
    pairs = [rows[:, pair] for rows in hyperedges for pair in combinations(range(rows.shape[1]), 2)]
    return np.concatenate([np.empty((0, 2), np.int32), *pairs])


def colour(n_nodes: int, edges: np.ndarray) -> np.ndarray:
    """Colours such that no edge joins equal ones: two if that is possible, else greedy."""
    edges = edges[edges[:, 0] != edges[:, 1]]
    # A graph is bipartite when no node meets its own copy in the double cover.
    shift = np.array([[0, n_nodes]], dtype=np.int32)
    cover = components(2 * n_nodes, np.concatenate([edges + shift, edges + shift[:, ::-1]]))
    plain, copy = cover.reshape(2, n_nodes)
    if np.all(plain != copy):
        return (plain > copy).astype(np.int32)
    return _greedy_colours(adjacency(n_nodes, edges))


def _greedy_colours(graph: Any) -> np.ndarray:
    """Largest degree first. Each round colours every node whose turn has come (Jones-Plassmann)."""
    n_nodes = graph.shape[0]
    degrees = np.diff(graph.indptr)
    # Random tie-breaks keep the number of rounds logarithmic.
    priority = degrees + np.random.default_rng(0).permutation(n_nodes) / n_nodes
    owners = np.repeat(np.arange(n_nodes), degrees)
    waiting = np.bincount(owners[priority[graph.indices] > priority[owners]], minlength=n_nodes)
    colours = np.full(n_nodes, -1, dtype=np.int32)
    ready = np.flatnonzero(waiting == 0)
    n_colours = 0
    while len(ready):
        counts = degrees[ready]
        neighbours = graph.indices[np.repeat(graph.indptr[ready], counts) + ranks_within(counts)]
        seen = colours[neighbours]
        # Uncoloured neighbours, at -1, mark the spare last column.
        taken = np.zeros((len(ready), n_colours + 2), bool)
        taken[np.repeat(np.arange(len(ready)), counts), seen] = True
        colours[ready] = taken.argmin(axis=1)
        n_colours = max(n_colours, int(colours[ready].max()) + 1)
        released, times = np.unique(neighbours[seen < 0], return_counts=True)
        waiting[released] -= times
        ready = released[waiting[released] == 0]
    return colours


def occurrence_ranks(labels: np.ndarray, bound: int) -> np.ndarray:
    """For each label, how often it occurred earlier. SciPy's counting sort makes this linear."""
    from scipy import sparse

    count = len(labels)
    places = np.arange(count, dtype=np.int32)
    grouped = sparse.csr_array((np.ones(count, bool), (labels, places)), (bound, count))
    ranks = np.empty(count, np.int32)
    ranks[grouped.indices] = places - np.repeat(grouped.indptr[:-1], np.diff(grouped.indptr))
    return ranks


def incidence(hyperedges: list[np.ndarray], n_nodes: int) -> Any:
    """A boolean CSR matrix with one row for each row of each array, marking its nodes."""
    from scipy import sparse

    widths = np.concatenate([np.full(len(rows), rows.shape[1]) for rows in hyperedges])
    nodes = np.concatenate([rows.ravel() for rows in hyperedges])
    matrix = (np.ones(len(nodes), bool), nodes, np.append(0, np.cumsum(widths)))
    return sparse.csr_array(matrix, (len(widths), n_nodes))
