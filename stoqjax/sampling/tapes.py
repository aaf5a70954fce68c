"""The plan of a Gibbs sweep: which blocks move together, and where their nodes are stored.

Blocks (single nodes or paths) of like length and degree share a *tape*. A tape is a run of
*segments*; a segment holds up to `width` blocks of one colour side by side, one row per position
along them. The state keeps nodes in this order, in *slots*, so an update writes whole rows.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import ranks_within, unique_rows
from stoqjax.machines.topology import Topology
from stoqjax.sampling.paths import Paths
from stoqjax.sampling.tiles import on_cpu

# Costs, in units of one neighbour read: drawing a node, and compiling one more tape.
_DRAW_COST = 12
_TAPE_COST = 30_000
# A further tape must also save this share of a sweep.
_TAPE_SHARE = 0.05
# Table entries that one pass over a row may look up. More would slow compilation.
_ENTRIES_PER_PASS = 32


class View(NamedTuple):
    """Rows of one group of factors, with columns reordered to put a block's nodes first."""

    group: int
    rows: np.ndarray
    columns: tuple[int, ...]


class Kind(NamedTuple):
    """Factors that hold `n_own` nodes of a block (2 for a link of a path) and `n_others` more."""

    n_own: int
    n_others: int


class Incidences(NamedTuple):
    """For each row of a tape, the factors of one kind.

    `sources` (rows, passes, factors, width) counts through the kind's views from 1; 0 is padding.
    `others` (rows, passes, factors, n_others, width) holds the slots of the other nodes.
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


def plan_sweep(
    topology: Topology, paths: Paths, clamped: np.ndarray, colours: np.ndarray | None = None
) -> SweepPlan:
    """Lay out a sweep. Clamped nodes must be paths of their own; `colours` has one per path."""
    path, position = paths.locate()
    n_paths = len(paths.lengths)
    free = np.ones(n_paths, bool)
    free[path[clamped]] = False
    if colours is None:
        edges = path[graphs.clique_edges(topology.factors)]
        colours = graphs.colour(n_paths, edges[free[edges].all(axis=1)] if len(clamped) else edges)

    views = _views(topology, path, position, free)
    members = {
        kind: np.concatenate([topology.factors[v.group][v.rows][:, v.columns] for v in found])
        for kind, found in views.items()
    }
    # A link belongs to the later of its two nodes.
    owners = {kind: nodes[:, kind.n_own - 1] for kind, nodes in members.items()}
    starts = np.cumsum(paths.lengths) - paths.lengths
    degrees = np.zeros((n_paths, len(views)), np.int64)
    for index, nodes in enumerate(owners.values()):
        counts = np.bincount(nodes, minlength=topology.n_nodes)
        degrees[:, index] = np.maximum.reduceat(counts[paths.nodes], starts)
    weights = np.array([min(2 ** (sum(kind) - 2), 16) for kind in views])

    first_slot, stride = np.zeros((2, n_paths), np.int32)
    first_slot[path[clamped]] = np.arange(len(clamped))
    tape_of = np.full(n_paths, -1, np.int16)
    tapes: list[TapePlan] = []
    n_slots = len(clamped)
    for blocks in _buckets(np.flatnonzero(free), paths.lengths, degrees, weights):
        blocks = blocks[np.argsort(colours[blocks], kind="stable")]
        counts, length = np.bincount(colours[blocks]), int(paths.lengths[blocks].max())
        width = _width(counts, length)
        n_segments = -(-counts // width)
        segment, lane = np.divmod(ranks_within(counts), width)
        segment += np.repeat(np.cumsum(n_segments) - n_segments, counts)
        first_slot[blocks], stride[blocks] = n_slots + segment * length * width + lane, width
        tape_of[blocks] = len(tapes)
        tapes.append(TapePlan(n_slots, int(n_segments.sum()), length, width, []))
        n_slots += int(n_segments.sum()) * length * width
    slots = first_slot[path] + position * stride[path]

    for kind, nodes in owners.items():
        ranks, on_tape = graphs.occurrence_ranks(nodes, topology.n_nodes), tape_of[path[nodes]]
        others = np.concatenate(
            [np.zeros((1, kind.n_others), np.int32), slots[members[kind][:, kind.n_own :]]]
        )
        for index, tape in enumerate(tapes):
            if len(chosen := np.flatnonzero(on_tape == index)):
                sources = _sources(tape, kind, slots[nodes[chosen]], ranks[chosen], chosen + 1)
                tape.incidences.append(Incidences(kind, sources, others[sources].swapaxes(3, 4)))
    return SweepPlan(slots, n_slots, len(clamped), views, tapes)


def _views(
    topology: Topology, path: np.ndarray, position: np.ndarray, free: np.ndarray
) -> dict[Kind, list[View]]:
    views: dict[Kind, list[View]] = {}
    for group, nodes in enumerate(topology.factors):
        arity, on = nodes.shape[1], path[nodes.T]
        for own in range(arity):
            alone = free[on[own]]
            selections = {(own,): alone}
            for other in sorted(set(range(arity)) - {own}):
                together = on[other] == on[own]
                if together.any():
                    alone &= ~together
                    earlier = position[nodes[:, other]] < position[nodes[:, own]]
                    selections[other, own] = together & earlier  # type: ignore[index]
            for first, selected in selections.items():
                if selected.any():
                    columns = (*first, *(i for i in range(arity) if i not in first))
                    view = View(group, np.flatnonzero(selected).astype(np.int32), columns)
                    views.setdefault(Kind(len(first), arity - len(first)), []).append(view)
    return dict(sorted(views.items()))


def _buckets(
    blocks: np.ndarray, lengths: np.ndarray, degrees: np.ndarray, weights: np.ndarray
) -> list[np.ndarray]:
    """Group blocks so that padding wastes little and few tapes are compiled."""
    sizes = np.stack([lengths[blocks], _DRAW_COST + degrees[blocks] @ weights], axis=1)
    classes, class_of = unique_rows((np.log(sizes) / np.log(1.1)).astype(np.int32))
    # Each bucket is its classes, its number of blocks, and their largest length and degrees.
    largest = np.zeros((1 + degrees.shape[1], len(classes)), np.int64)
    for row, values in zip(largest, [lengths, *degrees.T], strict=True):
        np.maximum.at(row, class_of, values[blocks].astype(np.int64))
    buckets = [([i], count, largest[:, i]) for i, count in enumerate(np.bincount(class_of))]

    def cost(count: int, size: np.ndarray) -> float:
        return count * size[0] * (1 + (size[0] > 1)) * (_DRAW_COST + size[1:] @ weights)

    def waste(a: tuple, b: tuple) -> float:
        return cost(a[1] + b[1], np.maximum(a[2], b[2])) - cost(*a[1:]) - cost(*b[1:])

    allowed = _TAPE_COST + _TAPE_SHARE * sum(cost(*bucket[1:]) for bucket in buckets)
    while len(buckets) > 1:
        wastes = [waste(a, b) for a, b in pairwise(buckets)]
        at = int(np.argmin(wastes))
        if wastes[at] > allowed:
            break
        a, b = buckets[at : at + 2]
        buckets[at : at + 2] = [(a[0] + b[0], a[1] + b[1], np.maximum(a[2], b[2]))]
    return [blocks[np.isin(class_of, members)] for members, _, _ in buckets]


def _width(counts: np.ndarray, length: int) -> int:
    """Blocks per segment: wide enough to hide a row's overhead, with little padding."""
    overhead, widest = (8, 256 if length == 1 else 64) if on_cpu() else (4096, 1 << 24)
    even_shares = -(-counts.max() // np.arange(1, 17))
    widths = np.concatenate([even_shares, 2 ** np.arange(25)])
    widths = np.unique(np.where(widths > 64, -(-widths // 16) * 16, widths).clip(1, widest))
    costs = (-(-counts[None] // widths[:, None])).sum(axis=1) * (widths + overhead)
    return int(widths[costs.argmin()])


def _sources(
    tape: TapePlan, kind: Kind, slots: np.ndarray, ranks: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    degree = int(ranks.max()) + 1
    passes = -(-degree // max(1, _ENTRIES_PER_PASS >> (kind.n_others + 2 * kind.n_own - 2)))
    per_pass = -(-degree // passes)
    sources = np.zeros((tape.n_segments * tape.length, passes * per_pass, tape.width), np.int32)
    row, lane = np.divmod(slots - tape.first_slot, tape.width)
    sources[row, ranks, lane] = numbers
    return sources.reshape(-1, passes, per_pass, tape.width)
