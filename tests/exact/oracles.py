"""Answers by enumeration, and random machines to ask about. Nothing here uses `stoqjax.exact`."""

from itertools import product

import networkx as nx
import numpy as np
from scipy.special import logsumexp

import stoqjax as sx


class Enumeration:
    def __init__(self, hbm, clamp=None):
        self.hbm = hbm
        self.states = np.array(list(product((0, 1), repeat=hbm.n_nodes)), int)
        self.energies = np.full(len(self.states), float(hbm.offset))
        for nodes, tables in hbm.groups:
            for row, table in zip(nodes, np.asarray(tables, float), strict=True):
                self.energies += table[self.index(row)]
        for node, bit in (clamp or {}).items():
            self.energies[self.states[:, node] != bit] = np.inf
        self.log_z = logsumexp(-self.energies)
        self.joint = np.exp(-self.energies - self.log_z)
        self.marginals = self.joint @ self.states
        self.log_weights = logsumexp(-self.energies.reshape(2**hbm.n_visible, -1), axis=1)
        self.probabilities = np.exp(self.log_weights - self.log_z)
        self.visible_states = self.states[:: 2**hbm.n_hidden, : hbm.n_visible]

    def index(self, nodes):
        return number_of(self.states[:, nodes])

    def table(self, nodes):
        return np.bincount(self.index(nodes), self.joint, 2 ** len(nodes))


def number_of(bits):
    bits = np.asarray(bits, int)
    return bits @ 2 ** np.arange(bits.shape[-1])[::-1]


def random_hypergraph(seed, n_nodes=None, scale=1.0, forbidden=0.0, n_factors=None):
    """A machine and a clamp. One planted state agrees with both, so some state is allowed."""
    rng = np.random.default_rng(seed)
    n_nodes = n_nodes or int(rng.integers(1, 14))
    planted = rng.integers(0, 2, n_nodes)
    factors = []
    for _ in range(n_factors or rng.integers(n_nodes // 2, 3 * n_nodes)):
        nodes = rng.permutation(n_nodes)[: rng.choice([1, 2, 2, 2, 2, 3, 3, 4, 6])]
        table = scale * rng.normal(size=2 ** len(nodes))
        is_forbidden = rng.random(len(table)) < forbidden
        is_forbidden[number_of(planted[nodes])] = False
        factors.append((nodes, np.where(is_forbidden, np.inf, table)))
    n_visible = int(rng.integers(0, min(n_nodes, 6) + 1))
    clamp = {int(node): int(planted[node]) for node in rng.permutation(n_nodes)[: seed % 3]}
    return sx.HBM.from_factors(n_visible, n_nodes - n_visible, factors, rng.normal()), clamp


def random_ising(graph, seed=0, scale=1.0, n_visible=None):
    rng = np.random.default_rng(seed)
    edges = list(nx.convert_node_labels_to_integers(graph).edges)
    h, couplings = scale * rng.normal(size=len(graph)), scale * rng.normal(size=len(edges))
    return sx.Ising.from_arrays(h, edges, couplings, n_visible=n_visible)


def eliminated(hbm, clamp, n_kept=0):
    """log f over the first `n_kept` nodes, by textbook elimination of one node at a time."""
    tables = [((node,), np.zeros(2)) for node in range(hbm.n_nodes)]
    tables += [((node,), np.roll([0, -np.inf], bit)) for node, bit in clamp.items()]
    for nodes, energies in hbm.groups:
        for row, table in zip(nodes, energies, strict=True):
            tables.append(
                (tuple(sorted(row)), -table.reshape((2,) * len(row)).transpose(row.argsort()))
            )

    def scope_of(parts):
        return sorted({node for nodes, _ in parts for node in nodes})

    def total(parts):
        scope = scope_of(parts)
        return sum(table.reshape([1 + (n in nodes) for n in scope]) for nodes, table in parts)

    pending = set(range(n_kept, hbm.n_nodes))
    while pending:
        buckets = {node: [part for part in tables if node in part[0]] for node in sorted(pending)}
        node = min(buckets, key=lambda node: len(scope_of(buckets[node])))
        pending.remove(node)
        scope = scope_of(buckets[node])
        summed = np.logaddexp.reduce(total(buckets[node]), axis=scope.index(node))
        tables = [part for part in tables if node not in part[0]]
        tables.append((tuple(n for n in scope if n != node), summed))
    return np.ravel(total(tables)) - hbm.offset
