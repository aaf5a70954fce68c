"""Folding a Boltzmann machine into three layers, with no new nodes."""

import numpy as np

from stoqjax import graphs
from stoqjax.machines.layered import DBM
from stoqjax.machines.pairwise import BoltzmannMachine
from stoqjax.machines.sparse import SparseWeights
from stoqjax.machines.topology import Topology


def middle_layer(topology: Topology) -> np.ndarray | None:
    """Marks hidden nodes such that each edge has one marked end, or None if there are none."""
    # A hub joined to the visible nodes keeps them on one side.
    hub, visible = topology.n_nodes, np.arange(topology.n_visible)
    spokes = np.stack([visible, np.full_like(visible, hub)], axis=1)
    edges = np.concatenate([graphs.clique_edges(topology.factors), spokes])
    size = hub + 1
    cover = np.concatenate([edges + np.array([[0, size]]), edges + np.array([[size, 0]])])
    plain, copy = graphs.components(2 * size, cover).reshape(2, size)
    if np.any(plain == copy):
        return None
    # Parts that touch no visible node put their first node in the middle.
    return np.where(copy == plain[hub], False, (plain == plain[hub]) | (plain < copy))[:hub]


def fold(machine: BoltzmannMachine, is_middle: np.ndarray) -> DBM:
    """Unmarked hidden nodes form the deep layer. Nodes keep their order within a layer."""
    layers = np.where(is_middle, 1, 2 * (np.arange(machine.n_nodes) >= machine.n_visible))
    places, sizes = graphs.occurrence_ranks(layers, 3), np.bincount(layers, minlength=3)
    first, second = machine.edges.T
    rising = layers[first] < layers[second]
    lower, upper = np.where(rising, first, second), np.where(rising, second, first)
    weights = []
    for layer in range(2):
        own = layers[lower] == layer
        entries = places[lower[own]], places[upper[own]], np.asarray(machine.weights, float)[own]
        weights.append(SparseWeights.from_entries((sizes[layer], sizes[layer + 1]), *entries))
    biases = tuple(np.asarray(machine.biases, float)[layers == layer] for layer in range(3))
    return DBM(
        tuple(weights), biases, np.asarray(machine.offset, float), needs_x64=machine.needs_x64
    )
