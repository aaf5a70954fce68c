"""Clique and biclique embeddings on D-Wave's lattices, by `minorminer.busclique`."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import dwave.graphs
import networkx as nx
import numpy as np
from minorminer import busclique

from stoqjax.dwave.adapter.device import WorkingGraph

# The search grows steeply with the lattice, so small windows on it are tried first.
_WINDOWS = 3, 4, 6, 8
_ROOM_FOR_DEFECTS = 1.3
_PLACES = 256


class Lattice(NamedTuple):
    """`capacity(m)` bounds a clique, or a side of a biclique, on the perfect lattice of size m."""

    build: Callable[..., nx.Graph]
    mappings: Callable[..., Iterator[Any]]
    capacity: Callable[[int], int]


LATTICES = {
    family: Lattice(
        getattr(dwave.graphs, f"{family}_graph"),
        getattr(dwave.graphs, f"{family}_sublattice_mappings"),
        capacity,
    )
    for family, capacity in {
        "chimera": lambda m: 4 * m,
        "pegasus": lambda m: 12 * m - 10,
        "zephyr": lambda m: 16 * m - 8,
    }.items()
}


def regular_chains(
    graph: WorkingGraph, free: np.ndarray, sides: list[list[int]]
) -> dict[int, list[int]]:
    """Chains of qubit positions for a clique (one side) or a biclique (two), or {} if none fit."""
    lattice = LATTICES.get(graph.family or "")
    need = max(map(len, sides))
    if lattice is None or need > lattice.capacity(graph.shape[0]):
        return {}
    labels = np.array(graph.qubits)
    couplers = labels[graph.couplers[free[graph.couplers].all(axis=1)]]
    chip = lattice.build(
        *graph.shape, node_list=labels[free].tolist(), edge_list=list(map(tuple, couplers.tolist()))
    )
    for window, place in _windows(lattice, chip, graph.shape, need):
        if len(sides) == 2:
            found = busclique.busgraph_cache(window).find_biclique_embedding(*sides)
        else:
            found = busclique.find_clique_embedding(sides[0], window, use_cache=False, seed=0)
        if found:
            return {
                node: [graph.positions[place(qubit)] for qubit in chain]
                for node, chain in found.items()
            }
    return {}


def _windows(
    lattice: Lattice, chip: nx.Graph, shape: tuple[int, ...], need: int
) -> Iterator[tuple[nx.Graph, Callable[[int], int]]]:
    """The most complete window of each size with its map onto the chip, and then the whole chip."""
    usual_tiles = chip.graph["family"] == "pegasus" or chip.graph["tile"] == 4
    for size in _WINDOWS if usual_tiles else ():
        if size >= min(shape[0], chip.graph["columns"]):
            break
        if lattice.capacity(size) < _ROOM_FOR_DEFECTS * need:
            continue
        perfect = lattice.build(size)
        places = islice(lattice.mappings(perfect, chip), _PLACES)
        place = max(places, key=lambda f: sum(f(qubit) in chip for qubit in perfect))
        image = {qubit: place(qubit) for qubit in perfect if place(qubit) in chip}
        edges = [(a, b) for a, b in perfect.edges if chip.has_edge(image.get(a), image.get(b))]
        yield lattice.build(size, node_list=list(image), edge_list=edges), place
    yield chip, int
