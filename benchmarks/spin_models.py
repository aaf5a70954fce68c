"""Spin models for the Gibbs suite: `E = sum h s + sum J s s ...`, the same for every contender."""

import math
from typing import NamedTuple

import numpy as np


class SpinModel(NamedTuple):
    """`factors` has shape (factors, 2 or 3)."""

    fields: np.ndarray
    factors: np.ndarray
    couplings: np.ndarray


def _torus(*sides: int) -> np.ndarray:
    nodes = np.arange(math.prod(sides), dtype=np.int32).reshape(sides)
    steps = [np.stack([nodes, np.roll(nodes, 1, axis)], -1) for axis in range(len(sides))]
    return np.concatenate(steps).reshape(-1, 2)


def _pegasus(size: int) -> np.ndarray:
    from dwave.graphs import pegasus_graph

    edges = np.array(pegasus_graph(size).edges)
    return np.unique(edges, return_inverse=True)[1].reshape(-1, 2)


def _uneven(n_nodes: int) -> np.ndarray:
    """Preferential attachment: the mean degree is 6, and the largest is in the hundreds."""
    import networkx as nx

    return np.array(nx.barabasi_albert_graph(n_nodes, 3, seed=0).edges)


def _triangles(side: int) -> np.ndarray:
    """The Baxter-Wu model: a three-spin term on each face of a triangular lattice."""
    nodes = np.arange(side * side, dtype=np.int32).reshape(side, side)
    corner = np.roll(nodes, (1, 1), (0, 1))
    faces = [np.stack([nodes, np.roll(nodes, 1, axis), corner], -1) for axis in (0, 1)]
    return np.concatenate(faces).reshape(-1, 3)


FAMILIES = {"torus": _torus, "pegasus": _pegasus, "uneven": _uneven, "triangles": _triangles}


def spin_model(family: str, sizes: list[int]) -> SpinModel:
    factors, rng = FAMILIES[family](*sizes), np.random.default_rng(0)
    return SpinModel(
        rng.normal(0, 0.5, factors.max() + 1), factors, rng.normal(0, 0.5, len(factors))
    )


def best_colours(family: str, sizes: list[int], factors: np.ndarray) -> np.ndarray:
    """The fewest colours that we know of, for peers that ask their users for a colouring."""
    if family == "pegasus":
        from dwave.graphs import pegasus_coordinates, pegasus_four_color, pegasus_graph

        place = pegasus_coordinates(*sizes).linear_to_pegasus
        return np.array([pegasus_four_color(place(node)) for node in sorted(pegasus_graph(*sizes))])
    if family == "uneven":
        import networkx as nx

        colours = nx.greedy_color(nx.Graph(factors.tolist()), "smallest_last")
        return np.array([colours[node] for node in sorted(colours)])
    return np.indices(sizes if family == "torus" else 2 * sizes).sum(0).ravel() % factors.shape[1]


def rbm_weights(n_visible: int, n_hidden: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    shapes = (n_visible, n_hidden), n_visible, n_hidden
    return tuple(rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes)


def sweeps_for(updates: float, n_nodes: int, chains: int) -> int:
    return max(8, round(updates / (n_nodes * chains)))
