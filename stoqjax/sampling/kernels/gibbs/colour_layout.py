"""The plan of an accelerator's sweep: one colouring of the whole graph, and each colour's sums."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Array, ranks_within
from stoqjax.machines.topology import Topology
from stoqjax.sampling.kernels.gibbs.colours import Colours, Sums, Terms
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
from stoqjax.sampling.kernels.paths import Paths

# The values that one kernel reads and adds; XLA would split it at 32. A node with more is a hub.
_READS = 24
# Up to this many colours get code of their own. More, or a row of single nodes, share loops.
_UNROLLED_COLOURS = 8
# Padding may multiply work by this, and add so many reads, which a launch hides.
_PADDING, _FREE_READS = 1.5, 1024


class SumsPlan(NamedTuple):
    near: list[Incidences]
    far: list[Incidences]
    merges: tuple[np.ndarray, ...]
    rows: np.ndarray | None
    n_pieces: int
    passes: tuple[int, ...]

    def bind(self, conditionals: dict[Kind, Array]) -> Sums:
        near, far = (
            tuple(Terms(one.others, arrange(conditionals[one.kind], one.sources)) for one in part)
            for part in (self.near, self.far)
        )
        return Sums(
            near, far, tuple(map(tuple, self.merges)), self.rows, self.n_pieces, self.passes
        )


class ColoursPlan(NamedTuple):
    """`positions` (colours, width) holds each slot's place along its path."""

    first_slot: int
    positions: np.ndarray
    fields: SumsPlan
    links: SumsPlan | None

    def bind(self, conditionals: dict[Kind, Array]) -> Colours:
        links = None if self.links is None else self.links.bind(conditionals)
        (count, width), longest = self.positions.shape, int(self.positions.max()) + 1
        fields, positions = self.fields.bind(conditionals), self.positions if links else None
        return Colours(fields, links, positions, self.first_slot, count, width, longest)


class _Listed(NamedTuple):
    """A kind's factors, with each one's node, its rank there, and the slots of its other nodes."""

    kind: Kind
    degrees: np.ndarray
    nodes: np.ndarray
    ranks: np.ndarray
    others: np.ndarray


def plan_colours(
    topology: Topology, paths: Paths, free: np.ndarray, views: Views, colours: np.ndarray | None
) -> tuple[np.ndarray, int, list[ColoursPlan]]:
    """Each node's slot, the number of slots, and the runs of colours that move the `free` paths."""
    (path, position), blocks = paths.locate(), np.flatnonzero(free)
    colour_of = np.full(len(free), -1)
    if colours is None:
        edges = graphs.clique_edges(topology.factors)
        colour_of[blocks] = colour_blocks(blocks, path, edges, balanced=True, thorough=True)
    else:
        colour_of[blocks] = np.unique(colours[blocks], return_inverse=True)[1]
    # Node -1 stands for padding, and has no factors.
    degrees = np.pad(node_degrees(topology, views), ((0, 0), (0, 1)))
    reads, position = np.array([k.n_others for k in views], int) @ degrees, np.pad(position, (0, 1))
    nodes = paths.nodes[np.argsort(colour_of[path[paths.nodes]], kind="stable")]
    counts = np.bincount(colour_of[path] + 1, minlength=1)
    clamped, *classes = np.split(nodes, np.cumsum(counts)[:-1])
    classes = [
        nodes if position[nodes].any() else nodes[np.argsort(-reads[nodes], kind="stable")]
        for nodes in classes
    ]
    runs = _runs(classes, reads, position)

    in_slots = np.concatenate([clamped, *(run.ravel() for run in runs)])
    slots = np.empty(topology.n_nodes + 1, np.int32)
    slots[in_slots] = np.arange(len(in_slots), dtype=np.int32)
    listed = [
        _list(topology, *pair, row, slots) for pair, row in zip(views.items(), degrees, strict=True)
    ]
    plans = []
    for run in runs:
        has_paths = bool(position[run].any())
        fields, links = ([one for one in listed if one.kind.n_own == n_own] for n_own in (1, 2))
        on_links = _plan_sums(run, links) if has_paths else None
        on_nodes = _plan_sums(run, fields, is_looped=len(run) > 1 and not has_paths)
        plans.append(ColoursPlan(int(slots[run[0, 0]]), position[run], on_nodes, on_links))
    return slots[:-1], len(in_slots), plans


def _runs(classes: list[np.ndarray], reads: np.ndarray, position: np.ndarray) -> list[np.ndarray]:
    """The colours in runs that share their code, each as nodes (colours, width)."""
    runs: list[list[np.ndarray]] = []
    # Of the latest run: whether it has paths, its work, and the most work in each of its rows.
    had_paths, work, envelope = False, 0, np.zeros(0, int)
    may_loop = len(classes) > _UNROLLED_COLOURS or sum(len(nodes) == 1 for nodes in classes) > 3
    if may_loop or position.any():
        classes = sorted(classes, key=lambda nodes: (position[nodes].any(), -len(nodes)))
    for nodes in classes:
        has_paths, own = bool(position[nodes].any()), -np.sort(-1 - reads[nodes])
        # Scans are slow to compile, so colours of paths share theirs wherever they can.
        if runs and has_paths == had_paths and (has_paths or may_loop):
            merged = np.maximum(envelope, np.pad(own, (0, len(envelope) - len(own))))
            if (merged.sum() - _FREE_READS) * (len(runs[-1]) + 1) <= _PADDING * (work + own.sum()):
                runs[-1].append(nodes)
                work, envelope = work + own.sum(), merged
                continue
        runs.append([nodes])
        had_paths, work, envelope = has_paths, own.sum(), own
    return [
        np.stack(
            [np.pad(nodes, (0, len(run[0]) - len(nodes)), constant_values=-1) for nodes in run]
        )
        for run in runs
    ]


def _list(
    topology: Topology, kind: Kind, views: list[View], degrees: np.ndarray, slots: np.ndarray
) -> _Listed:
    parts = [members(topology, view, rows, kind.n_own - 1) for view, rows, _ in pieces(views)]
    nodes = np.concatenate(parts, axis=1)
    ranks = graphs.occurrence_ranks(nodes[0], topology.n_nodes)
    return _Listed(kind, degrees, nodes[0], ranks, slots[nodes[1:]])


def _plan_sums(run: np.ndarray, listed: list[_Listed], is_looped: bool = False) -> SumsPlan:
    """For the nodes (colours, width) of a run."""
    listed = [one for one in listed if one.degrees[run].any()]
    if not listed:
        return SumsPlan([], [], (), None, 0, ())
    degrees = np.stack([one.degrees[run] for one in listed])
    n_others = np.array([one.kind.n_others for one in listed])
    order = np.argsort(-np.tensordot(n_others, degrees, 1), axis=1, kind="stable")
    degrees, rows = np.take_along_axis(degrees, order[None], 2), np.argsort(order, axis=1)
    place = np.full(len(listed[0].degrees), -1)
    place[run] = rows + run.shape[1] * np.arange(len(run))[:, None]

    is_far = _are_far(degrees, n_others, is_looped)
    most = _envelope((degrees * is_far).max(axis=0))
    depth, starts, merges, passes = _tree(most, int(n_others @ is_far.any(axis=(1, 2))))
    near, far = [], []
    for one, own, is_hub in zip(listed, degrees, is_far, strict=True):
        found = np.flatnonzero(place[one.nodes] >= 0)
        (colour, row), rank = np.divmod(place[one.nodes[found]], run.shape[1]), one.ranks[found]
        of_hub = is_hub[colour, row]
        if of_hub.any():
            part, level = np.divmod(rank[of_hub], depth)
            lane = starts[part] + row[of_hub]
            far.append(_placed(one, found[of_hub], len(run), colour[of_hub], level, lane))
        for low, high in pairwise(_steps(_envelope(own * ~is_hub))):
            at = ~of_hub & (rank >= low) & (rank < high)
            near.append(_placed(one, found[at], len(run), colour[at], rank[at] - low, row[at]))
    is_sorted = bool(np.all(rows == np.arange(run.shape[1])))
    moved = None if is_sorted else rows.astype(np.int32)
    return SumsPlan(near, far, merges, moved, int(starts[-1]) + 1, passes)


def _tree(
    degrees: np.ndarray, reads: int
) -> tuple[int, np.ndarray, tuple[np.ndarray, ...], tuple[int, ...]]:
    """How sums of these falling degrees are added, as a tree of few levels; see `Sums`.

    One factor of each kind takes `reads` together. Returns the factors of a kind in one of the
    first pieces, where each pass of those pieces starts, `merges` and `passes`.
    """
    most = max(int(degrees[0]), 1)
    depth = min(math.isqrt(most - 1) + 1, max(_READS // max(reads, 1), 1))
    passes = np.searchsorted(-degrees, -np.arange(0, most, depth))
    levels = max(1, math.ceil(math.log(len(passes), _READS)))
    fan = math.ceil(len(passes) ** (1 / levels))
    first = starts = np.cumsum([0, *passes])
    merges = []
    for _ in range(levels - 1):
        merged = passes[::fan]
        old = fan * np.repeat(np.arange(len(merged)), merged) + np.arange(fan)[:, None]
        old, row = np.minimum(old, len(passes)), ranks_within(merged)
        found = np.where(row < np.pad(passes, (0, 1))[old], starts[old] + row, starts[-1])
        merges.append(np.pad(found, ((0, 0), (0, 1)), constant_values=starts[-1]).astype(np.int32))
        passes, starts = merged, np.cumsum([0, *merged])
    return depth, first, tuple(merges), tuple(passes.tolist())


def _are_far(degrees: np.ndarray, n_others: np.ndarray, is_looped: bool) -> np.ndarray:
    """Whether a node's factors of a kind are too many for straight code, by (kind, colour, row)."""
    most = _READS // (np.maximum(n_others, 1) * max(np.count_nonzero(n_others), 1))
    is_far = degrees > np.maximum(most, 1)[:, None, None]
    if is_looped:
        # If only pieces read bits, one kernel both draws and writes, which leaves one for the loop.
        is_far |= (n_others > 0)[:, None, None]
    return is_far


def _envelope(degrees: np.ndarray) -> np.ndarray:
    """For each row, the largest degree in it or any later one, in any colour."""
    return np.maximum.accumulate(degrees.max(axis=0)[::-1])[::-1]


def _steps(envelope: np.ndarray) -> list[int]:
    """The depths at which so few rows are left that shorter `Terms` pay, between 0 and the last."""
    counts, steps = [np.sum(envelope > depth) for depth in range(envelope[0])], [0]
    for depth, count in enumerate(counts):
        if _PADDING * count < counts[steps[-1]]:
            steps.append(depth)
    return [*steps, len(counts)] if counts else []


def _placed(
    listed: _Listed,
    chosen: np.ndarray,
    n_colours: int,
    colour: np.ndarray,
    depth: np.ndarray,
    row: np.ndarray,
) -> Incidences:
    placed = Incidences.empty(listed.kind, n_colours, depth.max() + 1, row.max() + 1)
    placed.sources[colour, depth, row] = chosen + 1
    placed.others[colour, depth, :, row] = listed.others[:, chosen].T
    return placed
