"""Summing out, exactly, the hidden nodes that have few neighbours."""

import numpy as np

from stoqjax.machines.hbm import HBM
from stoqjax.machines.tables import closed_adjacency, neighbourhoods


def sum_out(hbm: HBM, candidates: np.ndarray, max_neighbours: int) -> tuple[HBM, np.ndarray]:
    """Remove some marked hidden nodes, of which no two share a factor. Also marks those left."""
    adjacency = closed_adjacency(hbm)
    sizes = np.diff(adjacency.indptr)
    eligible = candidates & (sizes <= max_neighbours + 1)
    if not eligible.any():
        return hbm, np.ones(hbm.n_nodes, bool)
    ties = np.random.default_rng(0).permutation(hbm.n_nodes) / hbm.n_nodes
    turn = np.where(eligible, sizes + ties, np.inf)
    removed = eligible & (
        turn == np.minimum.reduceat(turn[adjacency.indices], adjacency.indptr[:-1])
    )
    groups = [
        (nodes[stays], tables[stays])
        for nodes, tables in hbm.groups
        for stays in [~removed[nodes].any(axis=1)]
    ]
    for nodes, positions, tables in neighbourhoods(hbm, adjacency, np.flatnonzero(removed)):
        for position in np.unique(positions):
            own = positions == position
            sides = -tables[own].reshape(own.sum(), 1 << position, 2, -1)
            summed = -np.logaddexp(sides[:, :, 0], sides[:, :, 1]).reshape(own.sum(), -1)
            groups.append((np.delete(nodes[own], position, axis=1), summed))
    return without_nodes(hbm, groups, ~removed), ~removed


def without_nodes(hbm: HBM, groups: list[tuple[np.ndarray, np.ndarray]], left: np.ndarray) -> HBM:
    """The machine of `groups`, which touch only the nodes marked in `left`."""
    numbers = np.cumsum(left) - 1
    renumbered = [(numbers[nodes], tables) for nodes, tables in groups]
    return HBM.from_groups(hbm.n_visible, left.sum() - hbm.n_visible, renumbered, hbm.offset)
