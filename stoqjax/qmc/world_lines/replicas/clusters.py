"""The cluster move of glued replicas, which redraws the gluing with all flips summed out.

Given the graphs, a gluing weighs 2 for each cluster that it leaves, or 0 if its ties contradict
each other. Hastings et al. (2010) count loops in this way.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int8

from stoqjax.qmc.world_lines.host.clusters import (
    Clusters,
    Forest,
    flipped,
    freeze_charged,
    grow,
    match_ends,
    tie_ends,
)
from stoqjax.qmc.world_lines.host.paths import Path, at, signed
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.replicas.seams import Gluing, Seam, bra_of, reglue
from stoqjax.qmc.world_lines.replicas.windows import far_end
from stoqjax.runtime.sequential import Counter, flatten, in_place, inner, join, reserve, word_at

# A site of the region has two legs from the kets, and then two from the bras.
_LEGS = 4


class _Ties(NamedTuple):
    """A union-find that can be undone. A cluster is named by one of its legs, or the last number.

    `legs` and `parents` hold twice a cluster, plus 1 for a bit of 1 or an opposite flip.
    `history` lists the roots that were joined to others, and ends with their count.
    """

    legs: Int[np.ndarray, " legs"]
    parents: Int[np.ndarray, " legs+1"]
    sizes: Int[np.ndarray, " legs+1"]
    history: Int[np.ndarray, " legs+1"]
    marks: Int[np.ndarray, " levels"]


@inner
def glued_cluster_move(
    rng: Counter,
    path: Path,
    time: float,
    clusters: Clusters,
    setting: Setting,
    seam: Seam,
    gluing: Gluing,
    passes: int,
    anchors: Int[np.ndarray, " window_nodes"],
) -> Path:
    """Each site of the region is redrawn `passes` times.

    In a window, each node's far end is tied to that of its anchor.
    """
    forest = _grown(rng, path, time, clusters, setting, seam)
    parents, ghost, n_legs = forest.parents, setting.n_sites, _LEGS * len(seam.region)
    _tie_outside(forest, seam, anchors)
    flatten(parents)

    owners, names = np.empty(n_legs + 1, np.int32), np.empty(len(parents), np.int32)
    room = np.empty((4, n_legs + 1), np.int32)
    ties = _Ties(room[0], room[1], room[2], room[3], np.empty(32, np.int32))
    _name_legs(path.bits, forest, seam, ghost, owners, names, ties)
    for _ in range(passes):
        _reglue_all(rng, ties, seam, gluing)
    _tie_sites(ties, seam, gluing, 0, len(seam.region))

    flips, fixed, counter = room[2], _find(ties, 2 * n_legs), reserve(rng, n_legs + 1)
    for leg in range(n_legs + 1):
        found = _find(ties, 2 * names[owners[leg]])
        coin = signed(word_at(counter, found >> 1)) < 0
        flips[leg] = (found ^ (fixed if found >> 1 == fixed >> 1 else coin)) & 1
    return _flipped(rng, path, forest, clusters, ghost, owners, flips)


@inner
def anchored(
    rng: Counter, rest: Path, time: float, clusters: Clusters, setting: Setting, seam: Seam
) -> tuple[Forest, Int[np.ndarray, " window_nodes"]]:
    """The clusters of the rest of a path, and the anchors that they give its window."""
    forest, ghost = _grown(rng, rest, time, clusters, setting, seam), 4 * seam.n_sites
    flatten(forest.parents)
    names, anchors = np.empty(len(forest.parents), np.int32), np.empty(ghost, np.int32)
    for node in range(ghost):
        anchors[node] = far_end(node, rest.bits, forest, seam)[0]
        names[anchors[node]] = node
    names[forest.parents[setting.n_sites]] = ghost
    for node in range(ghost):
        anchors[node] = names[anchors[node]]
    return forest, anchors


@inner
def followed(
    rng: Counter,
    rest: Path,
    forest: Forest,
    clusters: Clusters,
    setting: Setting,
    seam: Seam,
    far_bits: Int8[np.ndarray, " window_nodes"],
) -> Path:
    """The rest, with its clusters flipped to meet the window's far ends."""
    count = 4 * seam.n_sites
    owners, flips = np.empty(count + 1, np.int32), np.zeros(count + 1, np.int32)
    for node in range(count):
        owners[node], bit = far_end(node, rest.bits, forest, seam)
        flips[node] = bit ^ far_bits[node]
    owners[count] = forest.parents[setting.n_sites]
    return _flipped(rng, rest, forest, clusters, setting.n_sites, owners, flips)


@inner
def _flipped(
    rng: Counter,
    path: Path,
    forest: Forest,
    clusters: Clusters,
    ghost: int,
    owners: Int[np.ndarray, " owners"],
    given: Int[np.ndarray, " owners"],
) -> Path:
    """Some clusters' flips are `given`, and the others' are random."""
    parents = forest.parents
    flips, counter = np.empty(len(parents), np.uint8), reserve(rng, len(parents))
    for piece in range(len(parents)):
        flips[piece] = signed(word_at(counter, piece)) < 0
    for index, owner in enumerate(owners):
        flips[at(owner)] = given[index]
    for piece in range(len(parents)):
        flips[piece] = flips[at(parents[piece])]
    return flipped(path, forest, clusters.breakups, ghost, flips)[0]


@inner
def _grown(
    rng: Counter, path: Path, time: float, clusters: Clusters, setting: Setting, seam: Seam
) -> Forest:
    """With the trial ends tied, and the seam open."""
    no_slices, no_labels = np.empty((0, 0), np.int8), np.empty((0, 0), np.int32)
    forest, bits = grow(rng, path, time, clusters, setting, no_slices, no_labels), path.bits
    parents, pieces, ends, n_sites = forest.parents, forest.last_pieces, setting.ends, seam.n_sites
    if ends.is_shuffled:
        first_pieces = np.arange(len(bits)).astype(np.int32)
        for ket in (0, n_sites):
            bra, pairs = ket + seam.to_bras, ends.factors.nodes.items
            match_ends(rng, pairs[ket : ket + n_sites], bits, parents, first_pieces)
            match_ends(rng, pairs[bra : bra + n_sites], forest.last_bits, parents, pieces)
    elif not ends.is_periodic:
        tie_ends(rng, ends, setting.n_sites, bits, forest.last_bits, parents, pieces)
    for pair in range(len(seam.held)):
        join(parents, seam.held[pair, 0], seam.held[pair, 1])
    if setting.keeps_ones:  # No cluster spans two copies yet, so each keeps its own number.
        freeze_charged(bits, setting.n_sites, parents)
    return forest


@in_place
def _tie_outside(forest: Forest, seam: Seam, anchors: Int[np.ndarray, " window_nodes"]) -> None:
    """Tie a window's far ends, and the seam outside the region."""
    parents, pieces, n_sites = forest.parents, forest.last_pieces, seam.n_sites
    for node, anchor in enumerate(anchors):
        own = signed(node if node < 2 * n_sites else pieces[node])
        join(parents, own, signed(anchor if anchor < 2 * n_sites else pieces[anchor]))
    for site in range(n_sites):
        for replica in range(0 if seam.is_inside[site] else 2):
            join(parents, bra_of(seam, site, replica, 0), pieces[site + replica * n_sites])


@in_place
def _name_legs(
    bits: Int8[np.ndarray, " nodes"],
    forest: Forest,
    seam: Seam,
    ghost: int,
    owners: Int[np.ndarray, " legs+1"],
    names: Int[np.ndarray, " pieces"],
    ties: _Ties,
) -> None:
    """`owners` receive the forest's cluster of each leg and the ghost, and `names` the reverse."""
    for place, site in enumerate(seam.region):
        for replica in range(2):
            leg, ket = _LEGS * place + replica, site + replica * seam.n_sites
            owners[leg] = forest.parents[forest.last_pieces[ket]]
            owners[leg + 2] = forest.parents[ket + seam.to_bras]
            ties.legs[leg], ties.legs[leg + 2] = forest.last_bits[ket], bits[ket + seam.to_bras]
    owners[-1], ties.history[-1] = forest.parents[ghost], 0
    for leg, owner in enumerate(owners):
        names[owner], ties.parents[leg], ties.sizes[leg] = leg, 2 * leg, 1
    for leg in range(len(owners) - 1):
        ties.legs[leg] += 2 * names[owners[leg]]


@in_place
def _reglue_all(rng: Counter, ties: _Ties, seam: Seam, gluing: Gluing) -> None:
    """Redraw each site while all others are tied, which halving does in `n log n` ties."""
    count, level = len(seam.region), 0
    while 1 << level < count:
        level += 1
    for place, site in enumerate(seam.region):
        if place:
            level = 0
            while not place >> level & 1:
                level += 1
            _undo(ties, ties.marks[level])
            _tie_sites(ties, seam, gluing, place - (1 << level), place)
        for lower in range(level - 1, -1, -1):
            ties.marks[lower] = ties.history[-1]
            _tie_sites(ties, seam, gluing, place + (1 << lower), min(place + (2 << lower), count))
        first = _LEGS * place
        kets = _find(ties, ties.legs[first]), _find(ties, ties.legs[first + 1])
        bras = _find(ties, ties.legs[first + 2]), _find(ties, ties.legs[first + 3])
        straight = _share(kets[0], bras[0], kets[1], bras[1])
        reglue(rng, gluing, site, straight, _share(kets[0], bras[1], kets[1], bras[0]))
    _undo(ties, 0)


@in_place
def _share(first: int, second: int, third: int, fourth: int) -> float:
    """The share of the flips of four legs' roots that make the first two and the last two agree."""
    # Once the first two agree, one root can stand for the other.
    third ^= (first ^ second) * (third >> 1 == first >> 1)
    fourth ^= (first ^ second) * (fourth >> 1 == first >> 1)
    one = 0.5 if first >> 1 != second >> 1 else 1.0 * (first == second)
    return one * (0.5 if third >> 1 != fourth >> 1 else 1.0 * (third == fourth))


@in_place
def _tie_sites(ties: _Ties, seam: Seam, gluing: Gluing, start: int, stop: int) -> None:
    legs, parents, sizes, history, _ = ties
    count = history[-1]
    for place in range(start, stop):
        first, is_crossed = _LEGS * place, gluing.crossed[at(seam.region[at(place)])]
        for replica in range(2):
            one = _find(ties, legs[at(first + replica)])
            other = _find(ties, legs[at(first + 2 + (replica ^ is_crossed))])
            if one != other:
                small = one if sizes[at(one >> 1)] < sizes[at(other >> 1)] else other
                large = one ^ other ^ small
                parents[at(small >> 1)] = large ^ small & 1
                sizes[at(large >> 1)] += sizes[at(small >> 1)]
                history[at(count)], count = small >> 1, count + 1
    history[-1] = count


@in_place
def _find(ties: _Ties, leg: int) -> int:
    """Twice the root, plus the leg's bit if the root is not flipped."""
    leg = signed(leg)
    while ties.parents[at(leg >> 1)] >> 1 != leg >> 1:
        leg = ties.parents[at(leg >> 1)] ^ leg & 1
    return leg


@in_place
def _undo(ties: _Ties, mark: int) -> None:
    for index in range(ties.history[-1] - 1, mark - 1, -1):
        child = ties.history[at(index)]
        ties.sizes[at(ties.parents[at(child)] >> 1)] -= ties.sizes[at(child)]
        ties.parents[at(child)] = 2 * child
    ties.history[-1] = mark
