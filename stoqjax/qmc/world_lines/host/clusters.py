"""The cluster and loop move: place graphs, name the clusters by union-find, and flip each."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8, UInt8

from stoqjax.qmc.world_lines.breakups import (
    FIRST,
    FREEZE,
    GROUP,
    JOINS,
    KINDS,
    OPENS,
    PLACED,
    SECOND,
    WIDE,
    Breakups,
)
from stoqjax.qmc.world_lines.ends import Ends
from stoqjax.qmc.world_lines.factors import Rows
from stoqjax.qmc.world_lines.host.paths import (
    FIRST_BIT,
    KINK,
    SECOND_BIT,
    Graphs,
    Lottery,
    Path,
    at,
    flip,
    fraction,
    offers,
    signed,
    value_of,
)
from stoqjax.qmc.world_lines.host.readings import Reading, Setting
from stoqjax.qmc.world_lines.host.tallies import Tallies, correlate, tally_clusters
from stoqjax.runtime.sequential import (
    Counter,
    flatten,
    in_place,
    inner,
    join,
    reserve,
    root,
    uniform,
    word_at,
)


class Clusters(NamedTuple):
    """One event places `widest` graphs at most."""

    breakups: Breakups
    lottery: Lottery
    widest: int


class _Events(NamedTuple):
    """In order of time, with a time of 2 at the end."""

    times: Float[np.ndarray, " events"]
    elements: Int[np.ndarray, " events"]


class Forest(NamedTuple):
    """The pieces that the first `n_graphs` graphs join, before the ends of the time are tied.

    It has so many operators beside cuts, and cuts and offers beyond their means.
    """

    graphs: Graphs
    n_graphs: int
    parents: Int[np.ndarray, " pieces"]
    last_bits: Int8[np.ndarray, " nodes"]
    last_pieces: Int[np.ndarray, " nodes"]
    n_events: int
    spare_cuts: float
    spare_offers: float


@inner
def cluster_move(
    rng: Counter,
    path: Path,
    time: float,
    clusters: Clusters,
    setting: Setting,
    slices: Int8[np.ndarray, "slices sites"],
    labels: Int[np.ndarray, "slices sites"],
    tallies: Tallies | None,
    raw: Float[np.ndarray, " raw"],
) -> tuple[Path, Reading]:
    """`slices` and `labels` receive the bits before the flips, and their clusters.

    If there are `labels`, `raw` receives the `tallies` of those clusters.
    """
    forest = grow(rng, path, time, clusters, setting, slices, labels)
    parents, bits, pieces = forest.parents, forest.last_bits, forest.last_pieces
    breakups = clusters.breakups
    if setting.ends.is_shuffled:
        pairs = setting.ends.factors.nodes.items[: setting.n_sites]
        match_ends(rng, pairs, path.bits, parents, np.arange(len(bits)).astype(np.int32))
        match_ends(rng, pairs, bits, parents, pieces)
    else:
        tie_ends(rng, setting.ends, setting.n_sites, path.bits, bits, parents, pieces)
    if setting.keeps_ones:
        freeze_charged(path.bits, setting.n_sites, parents)
    flatten(parents)

    flips, counter = np.empty(len(parents), np.uint8), reserve(rng, len(parents))
    fixed = -1 if setting.is_even else parents[setting.n_sites]
    for piece in range(len(parents)):
        flips[piece] = (signed(word_at(counter, parents[piece])) < 0) & (parents[piece] != fixed)
    if tallies is not None:  # noqa: SIM102
        if len(labels):
            graphs, count, margin = forest.graphs, forest.n_graphs, setting.margin
            tally_clusters(graphs, count, bits, pieces, parents, fixed, tallies, margin, raw)
            correlate(slices, labels, parents, fixed, tallies.probes, raw)
    moved, surplus = flipped(path, forest, breakups, setting.n_sites, flips)
    _name_clusters(labels, parents, fixed)
    noises = forest.spare_cuts, forest.spare_offers, surplus
    return moved, Reading(breakups.level - setting.floor, forest.n_events, noises)


@inner
def grow(
    rng: Counter,
    path: Path,
    time: float,
    clusters: Clusters,
    setting: Setting,
    slices: Int8[np.ndarray, "slices sites"],
    labels: Int[np.ndarray, "slices sites"],
) -> Forest:
    breakups, n_nodes = clusters.breakups, len(path.bits)
    offered = _Events(*offers(rng, clusters.lottery, time))
    n_offered, n_cuts, cut_rate = len(offered.times) - 1, 0, 0.0
    for index in range(n_offered):
        n_cuts += offered.elements[index] < breakups.n_cuts
    for element in range(breakups.n_cuts):
        cut_rate += breakups.rates[element]

    size = (n_offered + len(path.times)) * clusters.widest + 1
    elements, below, above = (
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty(size, np.int32),
    )
    graphs = Graphs(np.empty(size), elements, np.empty(size, np.uint8), below, above)
    bits, stops = path.bits.copy(), np.empty(len(slices) + 1, np.int64)
    kinks = _on_kinks(rng, path, breakups)
    n_events = _place(rng, offered, kinks, breakups, setting, bits, graphs, stops, slices)

    parents, pieces = np.empty(n_nodes + size, np.int32), np.empty(n_nodes, np.int32)
    parents = parents[: _link(graphs, breakups.elements, stops, parents, pieces, labels)]
    spares = n_cuts - cut_rate * time, n_offered - clusters.lottery.total * time
    return Forest(graphs, stops[-1], parents, bits, pieces, n_events - n_cuts, *spares)


@inner
def flipped(
    path: Path, forest: Forest, breakups: Breakups, ghost: int, flips: UInt8[np.ndarray, " pieces"]
) -> tuple[Path, float]:
    """The new path, which takes the forest's arrays, and its kinks' excess over their mean."""
    graphs, bits = forest.graphs, forest.last_bits
    for node in range(len(bits)):
        bits[node] = path.bits[node] ^ flips[node] * (node != ghost)
    count, surplus = _flip(graphs, forest.n_graphs, breakups.elements, forest.parents, flips)
    return Path(bits, graphs.times[:count], graphs.elements[:count]), surplus


@inner
def _on_kinks(rng: Counter, path: Path, breakups: Breakups) -> _Events:
    count, first, chances = len(path.times), len(breakups.rates), breakups.first_choice
    times, elements = np.empty(count + 1), np.empty(count + 1, np.int32)
    counter = reserve(rng, count)
    for kink in range(count):
        group, times[kink] = path.groups[kink], path.times[kink]
        elements[kink] = first + 2 * group + (fraction(word_at(counter, kink)) > chances[at(group)])
    times[count], elements[count] = 2.0, 0
    return _Events(times, elements)


@in_place
def _place(
    rng: Counter,
    offered: _Events,
    kinks: _Events,
    breakups: Breakups,
    setting: Setting,
    bits: Int8[np.ndarray, " nodes"],
    graphs: Graphs,
    stops: Int[np.ndarray, " slices+1"],
    slices: Int8[np.ndarray, "slices sites"],
) -> int:
    """Carry `bits` through time and keep the graphs that they allow. Return the events kept.

    Whether an event is a kink, or is kept, cannot be predicted, so neither is a branch.
    """
    table, offer, kink, count, n_pins = breakups.elements, 0, 0, 0, 0
    # Positive floats are ordered as their bits are, and integers are quicker to compare.
    offer_times, kink_times = offered.times.view(np.int64), kinks.times.view(np.int64)
    graph_times = graphs.times.view(np.int64)
    for row in range(len(stops)):
        stop = np.float64(setting.slice_times[row] if row < len(slices) else 1.5).view(np.int64)
        while True:
            now = min(offer_times[at(offer)], kink_times[at(kink)])
            if now >= stop:
                break
            is_kink = signed(kink_times[at(kink)] < offer_times[at(offer)])
            element = offered.elements[at(offer)]
            element += (kinks.elements[at(kink)] - element) & -is_kink
            offer, kink = offer + 1 - is_kink, kink + is_kink
            first, second = at(table[at(element), FIRST]), at(table[at(element), SECOND])
            one, other = bits[first], bits[second]
            kind = table[at(element), KINDS] >> (16 * one + 8 * other) & 255
            if kind == WIDE:
                pins = _pin(rng, breakups, setting.sites, element, is_kink, bits, graphs, count)
                count, n_pins, kind = count + pins, n_pins + pins, FREEZE * (pins > 0)
            else:
                bits[first], bits[second] = one ^ is_kink, other ^ is_kink
            graph_times[at(count)], graphs.elements[at(count)] = now, element
            graphs.kinds[at(count)] = kind + KINK * is_kink + FIRST_BIT * one + SECOND_BIT * other
            count += kind & PLACED
        stops[row] = count
        if row < len(slices):
            for site in range(setting.n_sites):
                slices[row, site] = bits[site]
    return count - n_pins


@in_place
def _pin(
    rng: Counter,
    breakups: Breakups,
    sites: Rows,
    element: int,
    is_kink: int,
    bits: Int8[np.ndarray, " nodes"],
    graphs: Graphs,
    count: int,
) -> int:
    """Freeze the nodes of a WIDE element to the ghost, if it is kept. Return how many."""
    owner, wide = breakups.elements[element, GROUP], breakups.wide
    if is_kink:
        flip(bits, sites, owner)
    elif uniform(rng) * wide.highest[owner] < value_of(wide, owner, bits):
        return 0
    starts, nodes = breakups.support if is_kink else wide.nodes
    pins, size = (
        len(breakups.rates) + 2 * len(breakups.first_choice),
        starts[owner + 1] - starts[owner],
    )
    for index in range(size):
        graphs.elements[count + index] = pins + nodes[starts[owner] + index]
        graphs.kinds[count + index] = FREEZE
    return size


@in_place
def _link(
    graphs: Graphs,
    table: Int[np.ndarray, "elements 4"],
    stops: Int[np.ndarray, " slices+1"],
    parents: Int[np.ndarray, " pieces"],
    pieces: Int[np.ndarray, " nodes"],
    labels: Int[np.ndarray, "slices sites"],
) -> int:
    """Follow the piece that each node is on, and join pieces. Return their number."""
    fresh, start = len(pieces), 0
    for node in range(len(pieces)):
        pieces[node] = parents[node] = node
    for row in range(len(stops)):
        for index in range(start, stops[row]):
            element, kind = at(graphs.elements[at(index)]), graphs.kinds[at(index)]
            first, second = at(table[element, FIRST]), at(table[element, SECOND])
            one, other = root(parents, pieces[first]), root(parents, pieces[second])
            lower, higher = min(one, other), max(one, other)
            parents[at(higher)] = lower if kind & JOINS else higher
            parents[at(fresh)] = fresh
            one, other = (lower, lower) if kind & JOINS else (one, other)
            graphs.below[at(index)] = one
            one, other = (fresh, fresh) if kind & OPENS else (one, other)
            graphs.above[at(index)] = pieces[first] = other
            pieces[second] = one
            fresh += (kind & OPENS) != 0
        start = stops[row]
        if row < len(labels):
            for site in range(labels.shape[1]):
                labels[row, site] = pieces[site]
    return fresh


@in_place
def tie_ends(
    rng: Counter,
    ends: Ends,
    ghost: int,
    first_bits: Int8[np.ndarray, " nodes"],
    last_bits: Int8[np.ndarray, " nodes"],
    parents: Int[np.ndarray, " pieces"],
    last_pieces: Int[np.ndarray, " nodes"],
) -> None:
    """A factor freezes its nodes with the share of its weight that exceeds its least."""
    for site in range(ghost if ends.is_periodic else 0):
        join(parents, site, last_pieces[site])
    factors = ends.factors
    starts, nodes = factors.nodes
    for factor in range(len(factors.highest)):
        is_last = 2 * factor >= len(factors.highest)
        energy = value_of(factors, factor, last_bits if is_last else first_bits)
        if uniform(rng) > np.exp(energy - factors.highest[factor]):
            anchor = -1 if factors.is_even[factor] else ghost
            for item in range(starts[factor], starts[factor + 1]):
                piece = last_pieces[nodes[item]] if is_last else nodes[item]
                anchor = piece if anchor < 0 else join(parents, anchor, piece)


@inner
def match_ends(
    rng: Counter, pairs: np.ndarray, bits: np.ndarray, parents: np.ndarray, pieces: np.ndarray
) -> None:
    """Join each first node of the `pairs` to a random second one with the opposite bit."""
    waiting, counts = np.empty((2, len(pairs)), np.int32), np.zeros(2, np.int64)
    for node in pairs[1::2]:
        waiting[bits[node], counts[bits[node]]] = node
        counts[bits[node]] += 1
    for node in pairs[::2]:
        bit = 1 - bits[node]
        chosen = int(uniform(rng) * counts[bit])
        join(parents, pieces[node], pieces[waiting[bit, chosen]])
        counts[bit] -= 1
        waiting[bit, chosen] = waiting[bit, counts[bit]]


@inner
def freeze_charged(bits: np.ndarray, ghost: int, parents: Int[np.ndarray, " pieces"]) -> None:
    """Clusters whose flip would change the number of ones join the ghost."""
    charges, roots = np.zeros(ghost, np.int64), np.empty(ghost, np.int32)
    for site in range(ghost):
        roots[site] = root(parents, site)
        charges[roots[site]] += 2 * bits[site] - 1
    for site in range(ghost):
        if charges[roots[site]]:
            join(parents, site, ghost)


@in_place
def _flip(
    graphs: Graphs,
    n_graphs: int,
    table: Int[np.ndarray, "elements 4"],
    clusters: Int[np.ndarray, " pieces"],
    flips: UInt8[np.ndarray, " pieces"],
) -> tuple[int, float]:
    """Move the new kinks to the front. Return their number, and its excess over the mean."""
    count, doubled_excess = 0, 0
    for index in range(n_graphs):
        below, above = at(graphs.below[index]), at(graphs.above[index])
        is_kink = signed(graphs.kinds[index] & KINK != 0) ^ flips[below] ^ flips[above]
        doubled_excess += (2 * is_kink - 1) * (clusters[below] != clusters[above])
        graphs.times[at(count)] = graphs.times[index]
        graphs.elements[at(count)] = table[at(graphs.elements[index]), GROUP]
        count += is_kink
    return count, doubled_excess / 2


@inner
def _name_clusters(
    labels: Int[np.ndarray, "slices sites"], clusters: np.ndarray, fixed: int
) -> None:
    """Replace each piece by a site of its cluster, or by the number of sites if that is fixed."""
    names, n_sites = np.empty(len(clusters), np.int32), labels.shape[1]
    for row in range(len(labels)):
        for site in range(n_sites):
            labels[row, site] = cluster = clusters[at(labels[row, site])]
            names[at(cluster)] = n_sites if cluster == fixed else site
        for site in range(n_sites):
            labels[row, site] = names[at(labels[row, site])]
