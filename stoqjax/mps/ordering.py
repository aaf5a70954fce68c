"""An order of the sites in which few couplings cross any cut."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.scales import coupling_matrix

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# A coupling counts in full if it is this share of the strongest at one of its sites.
_STRONG = 0.1
_MOST_SPECTRAL_SITES = 1024
# Past this width no order helps, so none is sought.
_HOPELESS_WIDTH = 20


class Ordering(NamedTuple):
    """The site at each place, and how many couplings cross each cut, weak ones in part."""

    sites: Int[np.ndarray, " places"]
    widths: Float[np.ndarray, " cuts"]

    @property
    def places(self) -> Int[np.ndarray, " sites"]:
        return np.argsort(self.sites)


def find_order(hamiltonian: Hamiltonian) -> Ordering:
    """The best of the given order, a breadth-first one and a spectral one."""
    graph = _strong_couplings(coupling_matrix(hamiltonian))
    best = _judged(graph, np.arange(hamiltonian.n_sites))
    for sites in _proposals(graph, best):
        other = _judged(graph, sites)
        if np.sum(other.widths**2) < 0.99 * np.sum(best.widths**2):
            best = other
        if best.widths.max(initial=0) > _HOPELESS_WIDTH:
            break
    return best


def _strong_couplings(couplings: "csr_array") -> "csr_array":
    """Weights up to 1. A link that nothing stronger bypasses is entangled however weak it is."""
    from scipy import sparse
    from scipy.sparse import csgraph

    pairs, strongest = couplings.tocoo(), couplings.max(axis=1).toarray().ravel()
    weights = pairs.data / np.minimum(strongest[pairs.row], strongest[pairs.col]) / _STRONG
    graph = sparse.csr_array((np.minimum(weights, 1), (pairs.row, pairs.col)), couplings.shape)
    tree = sparse.csr_array(csgraph.minimum_spanning_tree(-couplings) != 0).astype(float)
    return graph.maximum(tree + tree.T)


def _judged(graph: "csr_array", sites: np.ndarray) -> Ordering:
    pairs, places = graph.tocoo(), np.argsort(sites)
    ahead = np.sign(places[pairs.col] - places[pairs.row]) * pairs.data
    return Ordering(sites, np.abs(np.bincount(places[pairs.row], ahead, len(sites)).cumsum()[:-1]))


def _proposals(graph: "csr_array", given: Ordering) -> Iterator[np.ndarray]:
    from scipy.sparse import csgraph

    if given.widths.max(initial=0) < 2:
        return
    yield csgraph.reverse_cuthill_mckee((graph >= 1).tocsr(), symmetric_mode=True).astype(int)
    if len(given.sites) <= _MOST_SPECTRAL_SITES:
        count, labels = csgraph.connected_components(graph, directed=False)
        parts = [np.flatnonzero(labels == label) for label in range(count)]
        yield np.concatenate([part[_by_fiedler_vector(graph[part][:, part])] for part in parts])


def _by_fiedler_vector(graph: "csr_array") -> np.ndarray:
    """It varies along a strip and not across it, so a column goes by distance from a corner."""
    from scipy import linalg
    from scipy.sparse import csgraph

    weights = graph.toarray()
    if len(weights) < 3:
        return np.arange(len(weights))
    vector = linalg.eigh(np.diag(weights.sum(axis=1)) - weights, subset_by_index=(1, 1))[1][:, 0]
    along = vector.round(9)
    corner = np.lexsort((weights.sum(axis=1), along))[0]
    return np.lexsort((csgraph.shortest_path(graph, unweighted=True, indices=corner), along))
