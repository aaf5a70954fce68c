"""Forbidden states: finite penalties for them, and whether single flips lead round them."""

import math

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Array, bit_table, positive_number
from stoqjax.machines.hbm import HBM, Machine
from stoqjax.machines.tables import on_host

_ENUMERATED_NODES = 16


def constraints(hbm: HBM) -> list[tuple[np.ndarray, np.ndarray]]:
    """The nodes of the factors that forbid something, and which of their entries are forbidden."""
    found = [(nodes, np.isinf(tables)) for nodes, tables in hbm.groups]
    found = [(nodes[mask.any(axis=1)], mask[mask.any(axis=1)]) for nodes, mask in found]
    return [group for group in found if len(group[0])]


def soften(machine: Machine, penalty: float) -> HBM:
    """The machine in which a forbidden entry lies `penalty` above its table's highest other one."""
    hbm, penalty = on_host(machine), positive_number(penalty, "penalty")
    tables = [np.minimum(table, _highest(table)[:, None] + penalty) for table in hbm.tables]
    return HBM(hbm.topology, tuple(tables), hbm.offset)


def safe_penalty(hbm: HBM, epsilon: float) -> float:
    """A penalty that leaves forbidden states at most `epsilon`, if any state is allowed."""
    hard = constraints(hbm)
    margin = math.log(sum(len(nodes) for nodes, _ in hard) / epsilon)
    ranges = [_highest(tables) - tables.min(axis=1) for tables in hbm.tables]
    spans = list(zip(hbm.topology.factors, ranges, strict=True))
    if has_safe_values(hbm):
        # A broken factor is mended by resetting its own nodes.
        pulls = np.full(hbm.n_nodes, math.log(2))
        for nodes, span in spans:
            pulls += np.bincount(nodes.ravel(), np.repeat(span, nodes.shape[1]), hbm.n_nodes)
        return margin + max(pulls[nodes].sum(axis=1).max() for nodes, _ in hard)
    # Otherwise mending may take its whole connected part.
    part = graphs.components(hbm.n_nodes, graphs.clique_edges(hbm.topology.factors))
    costs = math.log(2) * np.bincount(part)
    for nodes, span in spans:
        costs += np.bincount(part[nodes[:, 0]], span, len(costs))
    return margin + max(costs[part[nodes[:, 0]]].max() for nodes, _ in hard)


def single_flips_connect(hbm: HBM) -> bool:
    """Whether flips of single nodes can be shown to join all allowed states."""
    if has_safe_values(hbm):
        return True
    hard = constraints(hbm)
    involved = np.unique(np.concatenate([nodes.ravel() for nodes, _ in hard]))
    if len(involved) > _ENUMERATED_NODES:
        return False
    bits, allowed = bit_table(len(involved)), np.ones(1 << len(involved), bool)
    for nodes, forbidden in hard:
        places = 1 << np.arange(nodes.shape[1])[::-1]
        for columns, mask in zip(np.searchsorted(involved, nodes), forbidden, strict=True):
            allowed &= ~mask[bits[:, columns] @ places]
    states = np.flatnonzero(allowed)
    edges = np.concatenate([np.c_[states, states ^ 1 << bit] for bit in range(len(involved))])
    classes = graphs.components(len(allowed), edges[allowed[edges[:, 1]]])
    return len(np.unique(classes[states])) == 1


def has_safe_values(hbm: HBM) -> bool:
    """Whether each node has a value that breaks nothing, as 0 does for hard-core particles."""
    breaks = np.zeros((2, hbm.n_nodes), bool)
    for nodes, forbidden in constraints(hbm):
        for position, members in enumerate(nodes.T):
            sides = forbidden.reshape(len(nodes), 1 << position, 2, -1)
            for value in range(2):
                worse = sides[:, :, value] & ~sides[:, :, 1 - value]
                breaks[value, members[worse.any(axis=(1, 2))]] = True
    return not breaks.all(axis=0).any()


def _highest(tables: Array) -> np.ndarray:
    return np.max(tables, axis=1, where=np.isfinite(tables), initial=-np.inf)
