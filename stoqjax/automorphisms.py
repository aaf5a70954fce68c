"""Automorphisms of coloured hypergraphs, by colour refinement and individualisation.

See McKay and Piperno, "Practical graph isomorphism, II" (2014). Colours are 64-bit hashes, so a
round of refinement is one sparse product, and colourings compare without being relabelled.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt64

from stoqjax import graphs

Permutation = Int[np.ndarray, " nodes"]
_Colours = UInt64[np.ndarray, " vertices"]

# The search ends after so many dead ends, or so many nanoseconds' worth of refinement.
_MOST_FAILURES, _MOST_WORK = 24, 1e9
_WORK_PER_ROUND, _WORK_PER_VERTEX = 2e4, 8
# Each node of a path multiplies the order, so only groups past all use need a longer one.
_LONGEST_PATH = 256


class Hyperedges(NamedTuple):
    """Rows of distinct nodes. Each has a colour, and each of its nodes a role in it."""

    nodes: Int[np.ndarray, "edges k"]
    roles: Int[np.ndarray, "edges k"]
    colours: Int[np.ndarray, " edges"]


class Hypergraph:
    def __init__(self, n_nodes: int, hyperedges: list[Hyperedges]) -> None:
        self.n_nodes = n_nodes
        self.parts = [(part.nodes, _mixed(part.roles), _mixed(part.colours)) for part in hyperedges]
        self._digest = self._relabelled(np.arange(n_nodes))

    def is_kept(self, permutation: Permutation) -> bool:
        return self._relabelled(permutation) == self._digest

    def _relabelled(self, labels: Permutation) -> list[int]:
        """A hash of the set of hyperedges of each size."""
        words = _mixed(labels)
        return [
            int(_mixed(colours + sum(_mixed(words[nodes] + roles).T)).sum())
            for nodes, roles, colours in self.parts
        ]

    def automorphisms(self) -> tuple[list[Permutation], int]:
        """Generators and the order of the group, or of a subgroup if the search is too long."""
        search = _Search(self)
        with suppress(_GaveUp):
            search.run()
        return search.generators, search.order


class _GaveUp(Exception):
    pass


class _Level(NamedTuple):
    """On the first path, `node` was singled out in `before`, and `rounds` then gave `after`."""

    before: _Colours
    node: int
    rounds: int
    after: _Colours


class _Search:
    def __init__(self, hypergraph: Hypergraph) -> None:
        self.hypergraph, self.n_nodes = hypergraph, hypergraph.n_nodes
        self.generators: list[Permutation] = []
        self.path: list[_Level] = []
        self.order, self.failures, self.work = 1, 0, 0.0
        self._build()

    def _build(self) -> None:
        """A weighted graph, with a vertex of its own for each hyperedge of three nodes or more."""
        from scipy import sparse

        first = [np.zeros(self.n_nodes, np.uint64)]
        arcs = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.uint64))]
        for nodes, roles, colours in self.hypergraph.parts:
            if nodes.shape[1] == 1:
                np.add.at(first[0], nodes[:, 0], _mixed(colours + roles[:, 0]))
            elif nodes.shape[1] == 2:
                for a, b in (0, 1), (1, 0):
                    weights = _mixed(_mixed(colours + roles[:, a]) + roles[:, b])
                    arcs.append((nodes[:, a], nodes[:, b], weights))
            else:
                own = np.repeat(sum(map(len, first)) + np.arange(len(nodes)), nodes.shape[1])
                arcs += [(own, nodes.ravel(), roles.ravel()), (nodes.ravel(), own, ~roles.ravel())]
                first.append(colours)
        self.first = np.concatenate(first)
        rows, columns, weights = map(np.concatenate, zip(*arcs, strict=True))
        self.matrix = sparse.csr_array((weights, (rows, columns)), (len(self.first),) * 2)
        self.matrix.data |= np.uint64(1)  # An odd factor loses no bits.

    def run(self) -> None:
        colours = self._settled(self.first)[0]
        while (node := self._in_largest_cell(colours)) is not None:
            if len(self.path) == _LONGEST_PATH:
                return
            after, rounds = self._settled(_singled_out(colours, node))
            self.path.append(_Level(colours, node, rounds, after))
            colours = after
        # From the deepest level up, so that each level's stabiliser is known in full.
        orbits = np.arange(self.n_nodes)
        for depth, level in reversed(list(enumerate(self.path))):
            tried, stabiliser = [level.node], self.order
            others = self._cell(level.before, level)
            while len(others := others[~np.isin(orbits[others], orbits[tried])]):
                tried.append(others[0])
                if (found := next(self._matches(depth, level.before, others[0]), None)) is not None:
                    joined = np.stack([orbits, orbits[found]], axis=1)
                    orbits = graphs.components(self.n_nodes, joined)[orbits]
                    self.generators.append(found)
                    self.order = stabiliser * int(np.sum(orbits == orbits[level.node]))

    def _matches(self, depth: int, colours: _Colours, node: int) -> Iterator[Permutation]:
        """Automorphisms that take the path's node at this depth to `node`."""
        level = self.path[depth]
        colours = self._refined(_singled_out(colours, node), level.rounds)
        if colours.sum() == level.after.sum():
            if self.hypergraph.is_kept(guess := self._simplest_map(level.after, colours)):
                yield guess
            elif depth + 1 < len(self.path):
                for other in self._cell(colours, self.path[depth + 1]):
                    yield from self._matches(depth + 1, colours, other)
        self.failures += 1
        if self.failures > _MOST_FAILURES:
            raise _GaveUp

    def _simplest_map(self, source: _Colours, target: _Colours) -> Permutation:
        """It matches equal colours, and moves as few nodes as it can."""
        permutation = np.arange(self.n_nodes)
        moved = np.flatnonzero(source[: self.n_nodes] != target[: self.n_nodes])
        ranks = [np.argsort(colours[moved], kind="stable") for colours in (source, target)]
        permutation[moved[ranks[0]]] = moved[ranks[1]]
        return permutation

    def _cell(self, colours: _Colours, level: _Level) -> Int[np.ndarray, " members"]:
        return np.flatnonzero(colours[: self.n_nodes] == level.before[level.node])

    def _in_largest_cell(self, colours: _Colours) -> int | None:
        _, firsts, counts = np.unique(colours[: self.n_nodes], True, return_counts=True)
        return int(firsts[counts.argmax()]) if counts.max() > 1 else None

    def _settled(self, colours: _Colours) -> tuple[_Colours, int]:
        """Refine until no cell splits, and count the rounds."""
        rounds = cells = 0
        while cells < (cells := _count(colours)) < len(colours):
            colours = self._refined(colours, burst := 1 + rounds // 8)
            rounds += burst
        return colours, rounds

    def _refined(self, colours: _Colours, rounds: int) -> _Colours:
        self.work += rounds * (_WORK_PER_ROUND + _WORK_PER_VERTEX * len(colours) + self.matrix.nnz)
        if self.work > _MOST_WORK:
            raise _GaveUp
        for _ in range(rounds):
            colours = _mixed(colours + self.matrix @ colours)
        return colours


def _count(colours: _Colours) -> int:
    return int(np.count_nonzero(np.diff(np.sort(colours)))) + 1


def _singled_out(colours: _Colours, node: int) -> _Colours:
    colours = colours.copy()
    colours[node : node + 1] = _mixed(~colours[node : node + 1])
    return colours


def _mixed(numbers: np.ndarray) -> UInt64[np.ndarray, "..."]:
    """A one-to-one hash of each number."""
    words = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        words *= np.uint64(factor)
        words ^= words >> np.uint64(32)
    return words
