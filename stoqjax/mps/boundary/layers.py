"""A machine's factors as a stack of matrix product operators, planned from the topology alone.

A layer takes the nodes of one cut to those of the next. It is a row of columns, each with at most
one node coming in and one going out. Its bonds carry the bits of nodes that still have a factor
further right. A level whose edges cross too much for that is split into several layers.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax import graphs
from stoqjax.arrays import ranks_within
from stoqjax.machines.topology import Topology
from stoqjax.mps.boundary.levels import Drawing, draw

# Beyond these a machine is not nearly planar.
MAX_ARITY, MAX_NEIGHBOURS, MAX_LAYERS_PER_LEVEL = 6, 24, 24
NO_NODE = -1

Operator = Float[np.ndarray, "left entering leaving right"]


class _TooThick(Exception):
    pass


class Stack(NamedTuple):
    """Layer k has the columns from `starts[k]` to `starts[k + 1]`.

    A column's state is `4 * left bond + 2 * entering bit + leaving bit`, and fixes its right bond,
    `following`. Per arity, a factor lies in the column `homes`, where each state reads its
    table at `entries`.
    """

    starts: Int[np.ndarray, " layers+1"]
    entering: Int[np.ndarray, " columns"]
    leaving: Int[np.ndarray, " columns"]
    bonds: Int[np.ndarray, " columns+1"]
    following: Int[np.ndarray, "columns states"]
    homes: list[Int[np.ndarray, " factors"]]
    entries: list[Int[np.ndarray, "factors states"]]

    @property
    def n_layers(self) -> int:
        return len(self.starts) - 1

    def columns(self, layer: int) -> slice:
        return slice(self.starts[layer], self.starts[layer + 1])

    def operators(self, weights: Float[np.ndarray, "columns states"], layer: int) -> list[Operator]:
        at = self.columns(layer)
        bonds = self.bonds[at.start : at.stop + 1]
        widest = int(bonds.max())
        weights, following = weights[at, : 4 * widest, None], self.following[at, : 4 * widest, None]
        padded = (weights * (following == np.arange(widest))).reshape(-1, widest, 2, 2, widest)
        sizes = bonds[:-1], 1 + (self.entering[at] >= 0), 1 + (self.leaving[at] >= 0), bonds[1:]
        shapes = np.stack(sizes, axis=1).tolist()
        return [w[:a, :i, :o, :b] for w, (a, i, o, b) in zip(padded, shapes, strict=True)]


@lru_cache(maxsize=4)
def plan_stack(topology: Topology) -> Stack | None:
    """For the factors of two nodes or more. None if the graph is far from planar."""
    scopes, n_nodes = [s for s in topology.factors if s.shape[1] > 1], topology.n_nodes
    arity = max((nodes.shape[1] for nodes in scopes), default=1)
    if arity > MAX_ARITY or not n_nodes:
        return None
    edges = graphs.clique_edges(scopes)
    if graphs.adjacency(n_nodes, edges).nnz > MAX_NEIGHBOURS * n_nodes:
        return None
    if (drawing := draw(n_nodes, edges)) is None:
        return None
    slots = _Slots(drawing, edges)
    used = [slots.of(nodes) for nodes in scopes]
    try:
        parts = _split_levels(slots.levels, used, max(arity, 2))
    except _TooThick:
        return None
    return _stack(slots, used, parts)


class _Slots:
    """A node has a slot in the level where it is new, and in the next, where it is old.

    Slots are numbered level by level and from left to right.
    """

    def __init__(self, drawing: Drawing, edges: np.ndarray) -> None:
        order, levels = drawing
        size, ranks = len(order), np.argsort(order)
        pairs = np.concatenate([edges, edges[:, ::-1]])
        child, parent = pairs[levels[pairs[:, 0]] > levels[pairs[:, 1]]].T
        counts = np.bincount(child, minlength=size)
        under = np.bincount(child, ranks[parent], size) / np.maximum(counts, 1) - (counts == 0)
        # Both rows keep their order, and a new node follows the old one that it lies under.
        merged = np.argsort(np.concatenate([np.arange(size), np.sort(under)]), kind="stable")
        self.nodes, self.is_new = order[merged % size], merged >= size
        self.levels = levels[self.nodes] + ~self.is_new
        self._numbers, self._node_levels = np.argsort(merged).reshape(2, size)[:, ranks], levels

    def of(self, scopes: np.ndarray) -> np.ndarray:
        levels = self._node_levels[scopes]
        return self._numbers[(levels == levels.max(axis=1, keepdims=True)).astype(int), scopes]


def _split_levels(levels: np.ndarray, used: list[np.ndarray], most: int) -> list[np.ndarray]:
    """For each factor, which layer of its level takes it, so that no bond carries over `most`."""
    reach = np.arange(len(levels))
    for slots in used:
        np.maximum.at(reach, slots, slots.max(axis=1, keepdims=True))
    carried = np.cumsum(1 - np.bincount(reach, minlength=len(reach)))
    is_thick = np.bincount(levels, carried > most) > 0
    parts = [np.zeros(len(slots), int) for slots in used]
    factors = []
    for group, slots in enumerate(used):
        rows = np.flatnonzero(is_thick[levels[slots[:, 0]]])
        listed = zip(np.sort(slots[rows]).tolist(), rows.tolist(), strict=True)
        factors += [(scope, group, row) for scope, row in listed]
    level = -1
    layers: list[dict[int, int]] = []  # Each maps the slots that it carries to their last use.
    for scope, group, row in sorted(factors):
        if levels[scope[0]] != level:
            level, layers = levels[scope[0]], []
        parts[group][row] = _place(layers, scope, most)
    return parts


def _place(layers: list[dict[int, int]], scope: list[int], most: int) -> int:
    """Prefer a layer that holds the factor's nodes already, so that strands stay whole."""
    best, most_shared = len(layers), -1
    for number, layer in enumerate(layers):
        carried = {slot for slot, last in layer.items() if last > max(scope[0], slot)}
        shared = sum(slot in layer for slot in scope)
        if len(carried.union(scope[:-1])) <= most and shared > most_shared:
            best, most_shared = number, shared
    if best == MAX_LAYERS_PER_LEVEL:
        raise _TooThick
    if best == len(layers):
        layers.append({})
    layer = layers[best] = {s: last for s, last in layers[best].items() if last >= scope[0]}
    layer.update({slot: max(layer.get(slot, 0), scope[-1]) for slot in scope})
    return best


def _stack(slots: _Slots, used: list[np.ndarray], parts: list[np.ndarray]) -> Stack:
    n_slots, counts = len(slots.nodes), np.ones(slots.levels[-1] + 1, int)
    for scopes, part in zip(used, parts, strict=True):
        np.maximum.at(counts, slots.levels[scopes[:, 0]], part + 1)
    firsts = counts.cumsum() - counts
    layers = [firsts[slots.levels[s[:, :1]]] + p[:, None] for s, p in zip(used, parts, strict=True)]

    # An old node stays until its last factor, and a new one comes with its first.
    first, last = firsts[slots.levels], (firsts + counts - 1)[slots.levels]
    birth, death = last.copy(), first.copy()
    for scopes, layer in zip(used, layers, strict=True):
        np.minimum.at(birth, scopes, layer)
        np.maximum.at(death, scopes, layer)
    birth, death = np.where(slots.is_new, birth, first), np.where(slots.is_new, last, death)
    lives = death - birth + 1

    # A visit is a slot in one layer.
    keys = (np.repeat(birth, lives) + ranks_within(lives)) * n_slots
    keys = np.sort(keys + np.repeat(np.arange(n_slots), lives))
    layer, slot = np.divmod(keys, n_slots)
    enters = ~slots.is_new[slot] | (layer > birth[slot])
    leaves = slots.is_new[slot] | (layer < death[slot])
    column = np.cumsum(list(_opens_column(layer, enters, leaves))) - 1
    entering, leaving = np.full((2, column[-1] + 1), NO_NODE)
    entering[column[enters]], leaving[column[leaves]] = (
        slots.nodes[slot[enters]],
        slots.nodes[slot[leaves]],
    )
    starts = np.append(column[np.diff(layer, prepend=-1) > 0], len(entering))
    visits = [keys.searchsorted(k * n_slots + s) for s, k in zip(used, layers, strict=True)]
    return Stack(starts, entering, leaving, *_wire(column, enters, visits))


def _opens_column(layer: np.ndarray, enters: np.ndarray, leaves: np.ndarray) -> Iterator[bool]:
    """A node that only enters shares a column with a neighbour that only leaves."""
    fits = (np.diff(layer) == 0) & (enters[1:] != enters[:-1]) & (leaves[1:] != leaves[:-1])
    yield (opens := True)
    for may_join in fits.tolist():
        yield (opens := not (opens and may_join))


def _wire(
    column: np.ndarray, enters: np.ndarray, visits: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """The last four fields of a `Stack`, from the column of each visit and those of each factor."""
    n_visits, n_columns = len(column), column[-1] + 1
    homes, reach = [column[scopes].max(axis=1) for scopes in visits], column.copy()
    for scopes, home in zip(visits, homes, strict=True):
        np.maximum.at(reach, scopes, home[:, None])
    spans = reach - column
    carried = np.repeat((column + 1) * n_visits + np.arange(n_visits), spans)
    carried = np.sort(carried + ranks_within(spans) * n_visits)
    into, visit = np.divmod(carried, n_visits)
    bits = np.bincount(into, minlength=n_columns + 1)
    before, states = bits.cumsum() - bits, np.arange(4 << bits.max(), dtype=np.int16)

    def values(at: np.ndarray, visit: np.ndarray) -> np.ndarray:
        """The bit of each visit in each state of the column `at`."""
        in_bond = 2 + carried.searchsorted(at * n_visits + visit) - before[at]
        place = np.where(column[visit] == at, enters[visit], in_bond)
        return states >> place.astype(np.int16)[:, None] & 1

    following = np.zeros((n_columns, len(states)), np.int16)
    ranks = ranks_within(bits)
    for rank in range(bits.max()):
        at = ranks == rank
        following[into[at] - 1] += values(into[at] - 1, visit[at]) << rank
    entries = [
        np.add.reduce([values(home, v) << shift for shift, v in enumerate(scopes.T[::-1])], 0)
        for scopes, home in zip(visits, homes, strict=True)
    ]
    return 1 << bits, following, homes, entries
