"""A layered drawing of a graph with few crossings, whatever the numbers of its nodes.

Levels are the distances from a peripheral node, which on a square lattice are its diagonals. A
ring or a torus comes out folded flat.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax import graphs

_SMOOTHINGS = 12
# The mean distance between the places of neighbours in a flat square lattice.
_FLAT = 0.51
# The widest level over the root of the number of nodes: 1 on a square, and 2 on a torus.
_WIDEST = 4.5


class Drawing(NamedTuple):
    """The nodes level by level and from left to right, and the level of each node."""

    order: Int[np.ndarray, " nodes"]
    levels: Int[np.ndarray, " nodes"]


def draw(n_nodes: int, edges: Int[np.ndarray, "edges 2"]) -> Drawing | None:
    """Separate components lie side by side. None if a level is too wide for a flat graph."""
    graph, component = (
        graphs.adjacency(n_nodes, edges).astype(float),
        graphs.components(n_nodes, edges),
    )
    levels = _levels(graph, component)
    rows = _Rows(levels * n_nodes + component)
    if rows.widest > _WIDEST * (4 + n_nodes**0.5):
        return None

    def span(places: np.ndarray) -> float:
        return float(np.abs(np.diff(places[edges])).sum()) / max(len(edges), 1)

    places = rows.places(_under_parents(graph, levels))
    if span(places) > _FLAT:
        places = min(places, *_smoothed(graph, rows, places), key=span)
    return Drawing(np.lexsort((places, rows.labels)), levels)


def _levels(graph: Any, component: np.ndarray) -> np.ndarray:
    from scipy.sparse.csgraph import dijkstra

    degrees, levels = np.diff(graph.indptr), np.zeros(len(component))
    for _ in range(3):
        farthest = np.lexsort((degrees, -levels, component))
        roots = farthest[np.diff(component[farthest], prepend=-1) > 0]
        levels = dijkstra(graph, unweighted=True, indices=roots, min_only=True)
    return levels.astype(np.int64)


class _Rows:
    """The nodes of one level and component share a label."""

    def __init__(self, labels: np.ndarray) -> None:
        counts = np.unique(labels, return_counts=True)[1]
        self.labels, self.widest = labels, counts.max()
        self._centred = np.arange(len(labels)) - np.repeat(
            counts.cumsum() - (counts + 1) / 2, counts
        )

    def places(self, values: np.ndarray) -> Float[np.ndarray, " nodes"]:
        """Ranks within each row, counted from its middle."""
        places = np.empty(len(values))
        places[np.lexsort((values, self.labels))] = self._centred
        return places


def _under_parents(graph: Any, levels: np.ndarray) -> np.ndarray:
    """Each node ranked by the mean rank of its neighbours on the level before (Sugiyama)."""
    children, parents = graph.nonzero()
    pairs = np.flatnonzero(levels[children] > levels[parents])
    pairs = pairs[np.argsort(levels[children[pairs]], kind="stable")]
    children, parents, ranks = children[pairs], parents[pairs], np.zeros(len(levels))
    ranks[levels == 0] = np.arange(np.sum(levels == 0))
    bounds = np.flatnonzero(np.diff(levels[children])) + 1
    for below, above in zip(np.split(children, bounds), np.split(parents, bounds), strict=True):
        nodes, which = np.unique(below, return_inverse=True)
        means = np.bincount(which, ranks[above]) / np.bincount(which)
        ranks[nodes[means.argsort(kind="stable")]] = np.arange(len(nodes))
    return ranks


def _smoothed(graph: Any, rows: _Rows, first: np.ndarray) -> list[np.ndarray]:
    """Inverse iteration towards the smoothest mode across the levels, from several starts."""
    from scipy import sparse
    from scipy.sparse.linalg import splu

    shift = 1 / (1 + np.abs(first).max()) ** 2
    laplacian = sparse.diags_array(graph.sum(axis=1) + shift) - graph
    solve = splu(laplacian.tocsc(), permc_spec="MMD_AT_PLUS_A").solve
    found = []
    # A ring's modes come in pairs and a torus's in fours, of which some fold it better.
    for places in (first, *np.cos(np.outer([1, 2, 3], np.arange(len(first)) ** 2))):
        for _ in range(_SMOOTHINGS):
            places = rows.places(solve(places))
        found.append(places)
    return found
