"""Summing out, exactly, the hidden nodes that have few neighbours."""

from itertools import combinations

import numpy as np

from stoqjax.arrays import bit_table, reordering, segment_sum, unique_rows
from stoqjax.machines.hbm import HBM, Group, Machine
from stoqjax.machines.tables import closed_adjacency, neighbourhoods, on_host

_WIDEST_UNIT = 6
_PINNING_WEIGHT = 6.0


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


def without_nodes(hbm: HBM, groups: list[Group], left: np.ndarray) -> HBM:
    """The machine of `groups`, which touch only the nodes marked in `left`."""
    numbers = np.cumsum(left) - 1
    renumbered = [(numbers[nodes], tables) for nodes, tables in groups]
    return HBM.from_groups(hbm.n_visible, left.sum() - hbm.n_visible, renumbered, hbm.offset)


def without_units(machine: Machine) -> Machine:
    """The same visible weights, with sharp hidden units summed back into factors.

    Lemma 5's units pin the nodes around them, so chains mix far better on the result. A machine
    that has none is returned as it is.
    """
    hbm = on_host(machine)
    if max((nodes.shape[1] for nodes in hbm.topology.factors), default=0) != 2:
        return machine
    edges, tables = hbm.groups[-1]
    small = np.bincount(edges.ravel(), minlength=hbm.n_nodes) <= _WIDEST_UNIT
    small[: hbm.n_visible] = False
    if not small.any() or np.isinf(tables).any():
        return machine
    strong = edges[np.abs(tables @ np.array([1, -1, -1, 1])) > _PINNING_WEIGHT]
    # Two strong edges make a path, which the kernels can already move whole.
    if not np.any(small & (np.bincount(strong.ravel(), minlength=hbm.n_nodes) > 2)):
        return machine
    return merge_factors(sum_out(hbm, small, _WIDEST_UNIT)[0])


def merge_factors(hbm: HBM) -> HBM:
    """Add each factor to one that holds all its nodes, if there is another."""
    kept: list[tuple[np.ndarray, np.ndarray]] = []
    for nodes, tables in reversed(hbm.groups):
        order = np.argsort(nodes, axis=1)
        nodes, which = unique_rows(np.take_along_axis(nodes, order, axis=1))
        tables = segment_sum(np.take_along_axis(tables, reordering(order), 1), which, len(nodes))
        for wide, totals in (group for group in kept if group[0].shape[1] <= _WIDEST_UNIT):
            for columns in map(list, combinations(range(wide.shape[1]), nodes.shape[1])):
                distinct, which = unique_rows(np.concatenate([wide[:, columns], nodes]))
                hosts = np.full(len(distinct), -1)
                hosts[which[: len(wide)]] = np.arange(len(wide))
                hosts = hosts[which[len(wide) :]]
                index = bit_table(wide.shape[1])[:, columns] @ (1 << np.arange(len(columns))[::-1])
                totals[hosts[hosts >= 0]] += tables[hosts >= 0][:, index]
                nodes, tables = nodes[hosts < 0], tables[hosts < 0]
        kept.append((nodes, np.asarray(tables)))
    return HBM.from_groups(hbm.n_visible, hbm.n_hidden, kept, hbm.offset)
