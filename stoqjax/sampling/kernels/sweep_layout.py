"""The plan of a Gibbs sweep: which blocks move together, and where their nodes are stored.

Blocks (single nodes or paths) of like length and degree share a *tape*. A tape is a run of
*segments*; a segment holds up to `width` blocks of one colour side by side, one row per position
along them. The state keeps nodes in this order, in *slots*, so an update writes whole rows.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.errors import TooLarge
from stoqjax.machines.topology import Topology
from stoqjax.runtime.hardware import hardware
from stoqjax.sampling.kernels.dense_layout import LayerPlan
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
_MAX_INCIDENCES = 2**31 - 2


class View(NamedTuple):
    """Rows of one group of factors, with columns reordered to put a block's nodes first."""

    group: int
    rows: np.ndarray | range
    columns: tuple[int, ...]


def pieces(views: list[View]) -> Iterator[tuple[View, np.ndarray | slice, slice]]:
    """Views in pieces that fit the cache: the rows of the group, and their numbers from 1."""
    first = 1
    for view in views:
        for part in graphs.chunks(len(view.rows)):
            rows = part if isinstance(view.rows, range) else view.rows[part]
            yield view, rows, slice(first + part.start, first + part.stop)
        first += len(view.rows)


class Kind(NamedTuple):
    """Factors that hold `n_own` nodes of a block (2 for a link of a path) and `n_others` more."""

    n_own: int
    n_others: int


class Incidences(NamedTuple):
    """For each row of a tape, the factors of one kind.

    `sources` (rows, factors, passes * width) counts through the kind's views from 1; 0 is padding.
    `others` (rows, factors, n_others, passes * width) holds the slots of the other nodes. A node of
    high degree has several passes, which run side by side and are then added.
    """

    kind: Kind
    sources: np.ndarray
    others: np.ndarray


class TapePlan(NamedTuple):
    first_slot: int
    n_segments: int
    length: int
    width: int
    incidences: list[Incidences]


class SweepPlan(NamedTuple):
    """`slots[node]` is the node's row in the state. Clamped nodes come first, and never move."""

    slots: np.ndarray
    n_slots: int
    n_clamped: int
    views: dict[Kind, list[View]]
    tapes: list[TapePlan]
    layers: LayerPlan | None = None


def plan_sweep(
    topology: Topology, paths: Paths, clamped: np.ndarray, colours: np.ndarray | None = None
) -> SweepPlan:
    """Lay out a sweep. Clamped nodes must be paths of their own; `colours` has one per path."""
    path, position = paths.locate()
    n_paths = len(paths.lengths)
    free = np.ones(n_paths, bool)
    free[path[clamped]] = False
    views = _views(topology, path, position, free)
    degrees = _degrees(topology, paths, views)
    weights = np.array([min(2 ** (sum(kind) - 2), 16) for kind in views])
    tape_of, sizes = _buckets(free, paths.lengths, degrees, weights)
    if colours is None:
        edges = graphs.clique_edges(topology.factors)
        edges = edges if np.array_equal(path, np.arange(len(path), dtype=np.int32)) else path[edges]

    first_slot, stride = np.zeros((2, n_paths), np.int32)
    first_slot[path[clamped]] = np.arange(len(clamped))
    tapes: list[TapePlan] = []
    n_slots = len(clamped)
    for index, (length, *most) in enumerate(sizes):
        blocks = np.flatnonzero(tape_of == index)
        own = _colours(blocks, n_paths, edges) if colours is None else colours[blocks]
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
    return SweepPlan(slots, n_slots, len(clamped), views, tapes)


def _views(
    topology: Topology, path: np.ndarray, position: np.ndarray, free: np.ndarray
) -> dict[Kind, list[View]]:
    if sum(nodes.size for nodes in topology.factors) > _MAX_INCIDENCES:
        raise TooLarge(f"the factors list more than the limit of {_MAX_INCIDENCES:,} nodes")
    views: dict[Kind, list[View]] = {}
    has_paths, is_free = position.any(), free[path]
    for group, nodes in enumerate(topology.factors):
        arity, on = nodes.shape[1], path[nodes.T] if has_paths else nodes.T
        for own in range(arity):
            alone = np.ones(len(nodes), bool) if free.all() else is_free[nodes[:, own]]
            selections = {(own,): alone}
            for other in sorted(set(range(arity)) - {own}) if has_paths else ():
                together = on[other] == on[own]
                if together.any():
                    alone &= ~together
                    earlier = position[nodes[:, other]] < position[nodes[:, own]]
                    selections[other, own] = together & earlier  # type: ignore[index]
            for first, selected in selections.items():
                if selected.any():
                    columns = (*first, *(i for i in range(arity) if i not in first))
                    rows = range(len(nodes)) if selected.all() else np.flatnonzero(selected)
                    kind = Kind(len(first), arity - len(first))
                    views.setdefault(kind, []).append(View(group, rows, columns))
    return dict(sorted(views.items()))


def _members(topology: Topology, view: View, rows: np.ndarray | slice, first: int) -> np.ndarray:
    """Shape (columns, rows): the nodes of a view, from its column `first` on."""
    return topology.factors[view.group][rows].T[list(view.columns[first:])]


def _degrees(topology: Topology, paths: Paths, views: dict[Kind, list[View]]) -> np.ndarray:
    """Shape (kinds, paths): the most factors on one node. A link belongs to its later node."""
    counts = np.zeros((len(views), topology.n_nodes), np.int32)
    for row, (kind, found) in zip(counts, views.items(), strict=True):
        for view, rows, _ in pieces(found):
            np.add.at(row, _members(topology, view, rows, kind.n_own - 1)[0], np.int32(1))
    counts = np.take(counts, paths.nodes, axis=1)
    if len(paths.lengths) == topology.n_nodes:
        return counts
    return np.maximum.reduceat(counts, np.cumsum(paths.lengths) - paths.lengths, axis=1)


def _colours(blocks: np.ndarray, n_paths: int, edges: np.ndarray) -> np.ndarray:
    """Tapes take turns, so only the edges within a tape constrain its colours."""
    if len(blocks) < n_paths:
        numbers = np.full(n_paths, -1, np.int32)
        numbers[blocks] = np.arange(len(blocks), dtype=np.int32)
        edges = numbers[edges]
        edges = edges[(edges[:, 0] | edges[:, 1]) >= 0]
    return graphs.colour(len(blocks), edges, balanced=True)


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
    for index, (members, _, _) in enumerate(buckets):
        tape_of[members] = index
    return tape_of[class_of], [size.tolist() for _, _, size in buckets]


def _width(counts: np.ndarray, length: int, cost: float) -> int:
    """Blocks per segment: wide enough to hide a row's overhead, with little padding."""
    if hardware().is_cpu:
        # Odd multiples of 16 fill vectors, and keep a row's arrays in different sets of the cache.
        widths = np.arange(1, 65) if length > 1 else np.r_[1:48, 48:1041:32]
        overhead = 8.0 if length > 1 else _ROW_COST / cost
    else:
        widths, overhead = np.r_[-(-counts.max() // np.arange(1, 17)), 2 ** np.arange(25)], 4096
    costs = (-(-counts[None] // widths[:, None])).sum(axis=1) * (widths + overhead)
    return int(widths[costs.argmin()])


def _no_incidences(kind: Kind, n_rows: int, width: int, degree: int) -> Incidences:
    most = max(1, _ENTRIES_PER_PASS >> (kind.n_others + 2 * kind.n_own - 2))
    passes = 1 if degree <= most else -(-degree // -(-most // 2))
    n_factors, size = -(-degree // passes), passes * width
    sources = np.zeros((n_rows, n_factors, size), np.int32)
    return Incidences(kind, sources, np.zeros((n_rows, n_factors, kind.n_others, size), np.uint32))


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
        members = slots[_members(topology, view, rows, kind.n_own - 1)]
        ranks = graphs.next_ranks(members[0], seen)
        for tape, (_, sources, others) in targets:
            n_rows, n_factors, size = sources.shape
            offsets = members[0] - tape.first_slot
            chosen = np.flatnonzero((offsets >= 0) & (offsets < n_rows * tape.width))
            row, lane = np.divmod(offsets[chosen], tape.width)
            factor, place = np.divmod(ranks[chosen] * tape.width + lane, size)
            factor += row * np.int64(n_factors)
            sources.reshape(-1)[factor * size + place] = numbers.start + chosen
            for other, column in enumerate(members[1:]):
                others.reshape(-1)[(factor * kind.n_others + other) * size + place] = column[chosen]
