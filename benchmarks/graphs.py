"""Ising models with standard normal fields and couplings, the same for every contender."""

import networkx as nx
import numpy as np
from scipy.spatial import Delaunay


def _triangulation(n_points: int, seed: int) -> nx.Graph:
    graph = nx.Graph()
    for triangle in Delaunay(np.random.default_rng(seed).random((n_points, 2))).simplices:
        nx.add_cycle(graph, triangle.tolist())
    return graph


FAMILIES = {
    "grid": lambda *sides, seed: nx.grid_graph(sides[::-1]),
    "chain": lambda n, seed: nx.path_graph(n),
    "regular": lambda degree, n, seed: nx.random_regular_graph(degree, n, seed),
    "random": lambda n, edges, seed: nx.gnm_random_graph(n, edges, seed),
    "triangulation": _triangulation,
}


def random_ising(family: str, sizes: list[int], seed: int = 0) -> tuple[np.ndarray, ...]:
    """Fields, edges and couplings."""
    graph = nx.convert_node_labels_to_integers(FAMILIES[family](*sizes, seed=seed))
    rng, edges = np.random.default_rng(seed), np.array(graph.edges)
    return rng.normal(size=len(graph)), edges, rng.normal(size=len(edges))
