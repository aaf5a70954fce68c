"""The plan of a CPU's sweep: which blocks move together, and where their nodes are stored.

Blocks (single nodes or paths) of like length and degree share a *tape*. A tape is a run of
*segments*; a segment holds up to `width` blocks of one colour side by side, one row per position
along them. The state keeps nodes in this order, in *slots*, so an update writes whole rows.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Array
from stoqjax.machines.topology import Topology
from stoqjax.runtime.tiles import Tiles
from stoqjax.sampling.kernels.gibbs.factors import (
    Incidences,
    Kind,
    View,
    Views,
    arrange,
    colour_blocks,
    members,
    node_degrees,
    pieces,
)
from stoqjax.sampling.kernels.gibbs.tapes import Tape
from stoqjax.sampling.kernels.paths import Paths

# Costs, in units of one neighbour read: drawing a node, and compiling one more tape.
_DRAW_COST = 8
_TAPE_COST = 10_000
_PATH_TAPE_COST = 30_000
# The fixed cost of a row.
_ROW_COST = 400
# A further tape must also save this share of a sweep.
_TAPE_SHARE = 0.05
# Table entries that one pass over a row may look up. More would slow compilation.
_ENTRIES_PER_PASS = 32


class TapePlan(NamedTuple):
    first_slot: int
    n_segments: int
    length: int
    width: int
    incidences: list[Incidences]

    def bind(self, conditionals: dict[Kind, Array]) -> Tape:
        factors: tuple[list, list] = [], []
        for kind, sources, others in self.incidences:
            factors[kind.n_own - 1].append((others, arrange(conditionals[kind], sources)))
        rows = Tiles.of((*factors, np.empty((self.n_segments * self.length, 0))))
        return Tape(
            rows, np.array(self.first_slot, np.int32), self.n_segments, self.width, self.length > 1
        )


def plan_tapes(
    topology: Topology, paths: Paths, free: np.ndarray, views: Views, colours: np.ndarray | None
) -> tuple[np.ndarray, int, list[TapePlan]]:
    """Each node's slot, the number of slots, and the tapes that move the `free` paths."""
    path, position = paths.locate()
    n_paths, n_slots = len(free), int(np.count_nonzero(~free))
    degrees = np.take(node_degrees(topology, views), paths.nodes, axis=1)
    if n_paths < topology.n_nodes:
        degrees = np.maximum.reduceat(degrees, np.cumsum(paths.lengths) - paths.lengths, axis=1)
    weights = np.array([min(2 ** (sum(kind) - 2), 16) for kind in views])
    tape_of, sizes = _buckets(free, paths.lengths, degrees, weights)
    edges = graphs.clique_edges(topology.factors)

    first_slot, stride = np.zeros((2, n_paths), np.int32)
    first_slot[~free] = np.arange(n_slots)
    tapes: list[TapePlan] = []
    for index, (length, *most) in enumerate(sizes):
        blocks = np.flatnonzero(tape_of == index)
        # Tapes take turns, so only the edges within a tape constrain its colours.
        own = (
            colour_blocks(blocks, path, edges, balanced=True)
            if colours is None
            else colours[blocks]
        )
        counts = np.bincount(own)
        width = _width(counts, length, _DRAW_COST + weights @ most)
        n_segments = -(-counts // width)
        first_segments, placed = np.cumsum(n_segments) - n_segments, np.zeros_like(counts)
        for part in graphs.chunks(len(blocks)):
            segment, lane = np.divmod(graphs.next_ranks(own[part], placed), width)
            segment += first_segments[own[part]]
            first_slot[blocks[part]] = n_slots + segment * length * width + lane
        stride[blocks], n_rows = width, int(n_segments.sum()) * length
        incidences = [
            _no_incidences(kind, n_rows, width, degree)
            for kind, degree in zip(views, most, strict=True)
            if degree
        ]
        tapes.append(TapePlan(n_slots, int(n_segments.sum()), length, width, incidences))
        n_slots += n_rows * width
    slots = first_slot[path] + position * stride[path]
    for kind, found in views.items():
        _fill(tapes, kind, found, topology, slots, n_slots)
    return slots, n_slots, tapes


def _buckets(
    free: np.ndarray, lengths: np.ndarray, degrees: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, list[list[int]]]:
    """Group the free blocks so that padding wastes little and few tapes are compiled.

    Returns each block's tape, or -1, and each tape's largest length and degrees.
    """
    # A class holds blocks whose lengths, and whose costs, are within a tenth of each other.
    class_of, counts = np.zeros(len(free), np.uint16), np.zeros(1 << 16, np.int64)
    largest = np.zeros((1 + len(degrees), len(counts)), np.int32)
    for part in graphs.chunks(len(free)):
        sizes = np.stack([lengths[part], _DRAW_COST + weights @ degrees[:, part]])
        grades = np.minimum(np.log(sizes, dtype=np.float32) / np.log(1.1), 255).astype(np.uint16)
        class_of[part] = classes = (grades[0] << 8 | grades[1]) * free[part]
        np.add.at(counts, classes, 1)
        for row, values in zip(largest, [lengths[part], *degrees[:, part]], strict=True):
            np.maximum.at(row, classes, values)
    # Each bucket is its classes, its number of blocks, and their largest length and degrees.
    buckets = [([i], counts[i], largest[:, i]) for i in np.flatnonzero(counts) if i]

    def cost(count: int, size: np.ndarray) -> float:
        return float(count) * size[0] * (1 + (size[0] > 1)) * (_DRAW_COST + size[1:] @ weights)

    def waste(a: tuple, b: tuple) -> float:
        return cost(a[1] + b[1], np.maximum(a[2], b[2])) - cost(*a[1:]) - cost(*b[1:])

    tape_cost = _PATH_TAPE_COST if largest[0].max() > 1 else _TAPE_COST
    allowed = tape_cost + _TAPE_SHARE * sum(cost(*bucket[1:]) for bucket in buckets)
    while len(buckets) > 1:
        wastes = [waste(a, b) for a, b in pairwise(buckets)]
        at = int(np.argmin(wastes))
        if wastes[at] > allowed:
            break
        a, b = buckets[at : at + 2]
        buckets[at : at + 2] = [(a[0] + b[0], a[1] + b[1], np.maximum(a[2], b[2]))]
    tape_of = np.full(len(counts), -1, np.int16)
    for index, (merged, _, _) in enumerate(buckets):
        tape_of[merged] = index
    return tape_of[class_of], [size.tolist() for _, _, size in buckets]


def _width(counts: np.ndarray, length: int, cost: float) -> int:
    """Blocks per segment: wide enough to hide a row's overhead, with little padding."""
    # Odd multiples of 16 fill vectors, and keep a row's arrays in different sets of the cache.
    widths = np.arange(1, 65) if length > 1 else np.r_[1:48, 48:1041:32]
    overhead = 8.0 if length > 1 else _ROW_COST / cost
    costs = (-(-counts[None] // widths[:, None])).sum(axis=1) * (widths + overhead)
    return int(widths[costs.argmin()])


def _no_incidences(kind: Kind, n_rows: int, width: int, degree: int) -> Incidences:
    """A node of high degree has several passes, which run side by side and are then added."""
    most = max(1, _ENTRIES_PER_PASS >> (kind.n_others + 2 * kind.n_own - 2))
    passes = 1 if degree <= most else -(-degree // -(-most // 2))
    return Incidences.empty(kind, n_rows, -(-degree // passes), passes * width)


def _fill(
    tapes: list[TapePlan],
    kind: Kind,
    views: list[View],
    topology: Topology,
    slots: np.ndarray,
    n_slots: int,
) -> None:
    """Enter the factors of one kind in the tapes' incidences."""
    targets = [(tape, found) for tape in tapes for found in tape.incidences if found.kind == kind]
    seen = np.zeros(n_slots, np.int32)
    for view, rows, numbers in pieces(views):
        placed = slots[members(topology, view, rows, kind.n_own - 1)]
        ranks = graphs.next_ranks(placed[0], seen)
        for tape, (_, sources, others) in targets:
            n_rows, n_factors, size = sources.shape
            offsets = placed[0] - tape.first_slot
            chosen = np.flatnonzero((offsets >= 0) & (offsets < n_rows * tape.width))
            row, lane = np.divmod(offsets[chosen], tape.width)
            factor, place = np.divmod(ranks[chosen] * tape.width + lane, size)
            factor += row * np.int64(n_factors)
            sources.reshape(-1)[factor * size + place] = numbers.start + chosen
            for other, column in enumerate(placed[1:]):
                others.reshape(-1)[(factor * kind.n_others + other) * size + place] = column[chosen]
