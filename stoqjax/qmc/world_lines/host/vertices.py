"""The operators of a series expansion, scattered over a path and linked along each site."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8, UInt8

from stoqjax.arrays import bit_table
from stoqjax.qmc.world_lines.breakups import Breakups
from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.paths import (
    Lottery,
    Path,
    flip,
    lottery,
    offers,
    signed,
    value_of,
)
from stoqjax.qmc.world_lines.model import Model
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform

# In place of a pair's number: vertices on one site that a worm always passes, or never.
OPEN, WALL = -1, -2


class Weights(NamedTuple):
    """Legs 0 and 1 are a pair's sites before a vertex, 2 and 3 after it, and leg l is bit l.

    Pairs and then the `wide` terms are offered at their `highest` diagonal weights. The energy is
    `level` less the vertices per unit of time. `pair_of` is OPEN or WALL if a group is no hop.
    """

    pairs: Int[np.ndarray, "pairs 2"]
    groups: Int[np.ndarray, " pairs"]
    tables: Float[np.ndarray, "pairs 16"]
    highest: Float[np.ndarray, " offered"]
    lottery: Lottery
    pair_of: Int[np.ndarray, " groups"]
    wide: Factors
    support: Rows
    widest: int
    level: float

    @classmethod
    def of(cls, model: Model, breakups: Breakups) -> "Weights":
        bonds, signs = model.bonds, 1 - 2.0 * bit_table(2)[:, ::-1]
        shift = _balancing_field(model)
        level = bonds.level + shift * (model.n_sites - 2 * (model.ones or 0)) - model.floor
        # A site's field is shared among its hops, so that worms can trade one against the other.
        degrees = np.bincount(bonds.pairs[bonds.flips].ravel(), minlength=model.n_sites)
        fields = ((bonds.fields - shift) / np.maximum(degrees, 1))[bonds.pairs] * bonds.flips[
            :, None
        ]
        energies = fields @ signs.T + bonds.couplings[:, None] * signs.prod(axis=1)[None]
        # No diagonal weight may be 0, or worms could not reach every state that they should sight.
        spare = np.where(bonds.flips, bonds.amplitudes.sum(axis=1), np.abs(bonds.couplings))
        ceilings = energies.max(axis=1) + spare / 2
        tables = np.zeros((len(ceilings), 16))
        tables[:, ::5] = ceilings[:, None] - energies
        tables[:, [0b0011, 0b1100, 0b0110, 0b1001]] = bonds.amplitudes[:, [0, 0, 1, 1]]
        pair_of = np.where(model.groups.is_simple, OPEN, WALL)
        pair_of[bonds.groups[bonds.flips]] = np.flatnonzero(bonds.flips)
        highest = np.append(tables[:, ::5].max(axis=1), breakups.wide.highest)
        return cls(
            bonds.pairs.astype(np.int32),
            bonds.groups,
            tables,
            highest,
            lottery(highest),
            pair_of,
            breakups.wide,
            breakups.support,
            breakups.widest,
            float(level + ceilings.sum() + breakups.wide.highest.sum()),
        )


def _balancing_field(model: Model) -> float:
    """The uniform field, a constant at fixed ones, whose removal makes their number the likeliest.

    This is its mean-field value. It keeps worms from favouring a further particle or hole.
    """
    if model.ones is None:
        return 0.0
    bonds, spin = model.bonds, 1 - 2 * model.ones / model.n_sites
    stiffness = (2 * bonds.couplings.sum() + bonds.amplitudes.sum()) / model.n_sites
    return float(np.quantile(bonds.fields, (1 + spin) / 2) + stiffness * spin)


class Vertices(NamedTuple):
    """In order of time. A vertex on one site has -1 as its second."""

    times: Float[np.ndarray, " vertices"]
    pairs: Int[np.ndarray, " vertices"]
    groups: Int[np.ndarray, " vertices"]
    legs: UInt8[np.ndarray, " vertices"]
    sites: Int[np.ndarray, "vertices 2"]


class Links(NamedTuple):
    """The stretches of each site between its vertices, in order from `starts[site]` on.

    A stretch ends at the side `tops % 2` of vertex `tops // 2`, or at the last time, where `tops`
    is -1. `below` holds the stretch under each side.
    """

    starts: Int[np.ndarray, " sites+1"]
    tops: Int[np.ndarray, " stretches"]
    top_times: Float[np.ndarray, " stretches"]
    below: Int[np.ndarray, "vertices 2"]


@inner
def scatter(
    rng: Counter, path: Path, weights: Weights, sites: Rows, time: float
) -> tuple[Vertices, Int8[np.ndarray, " nodes"], int, float]:
    """The vertices, the last bits, the number of operators, and the offers beyond their mean."""
    times, offered = offers(rng, weights.lottery, time)
    size = (len(times) + len(path.times)) * weights.widest
    pairs, groups, places = (
        np.empty(size, np.int32),
        np.empty(size, np.int32),
        np.empty((size, 2), np.int32),
    )
    room, bits = (
        Vertices(np.empty(size), pairs, groups, np.empty(size, np.uint8), places),
        path.bits.copy(),
    )
    count, events = _fill(rng, path, times, offered, weights, sites, bits, room)
    vertices = Vertices(
        room.times[:count], pairs[:count], groups[:count], room.legs[:count], places[:count]
    )
    return vertices, bits, events, len(times) - 1 - weights.lottery.total * time


@in_place
def _fill(
    rng: Counter,
    path: Path,
    times: np.ndarray,
    offered: np.ndarray,
    weights: Weights,
    sites: Rows,
    bits: np.ndarray,
    room: Vertices,
) -> tuple[int, int]:
    count, events, offer, kink, n_pairs = 0, 0, 0, 0, len(weights.pairs)
    for _ in range(len(times) - 1 + len(path.times)):
        is_kink = kink < len(path.times) and path.times[kink] < times[offer]
        if is_kink:
            now, owner = path.times[kink], signed(path.groups[kink])
            pair, kink = weights.pair_of[owner], kink + 1
        else:
            now, owner, offer = times[offer], signed(offered[offer]), offer + 1
            pair, least = owner, uniform(rng) * weights.highest[owner]
            if owner >= n_pairs:
                pair, owner = WALL, owner - n_pairs
                if least < value_of(weights.wide, owner, bits):
                    continue
        if pair >= 0:
            first, second = weights.pairs[pair, 0], weights.pairs[pair, 1]
            legs = 5 * (bits[first] + 2 * bits[second]) ^ 12 * is_kink
            bits[first] ^= is_kink
            bits[second] ^= is_kink
            room.times[count], room.pairs[count], room.legs[count] = now, pair, legs
            room.sites[count, 0], room.sites[count, 1] = first, second
            room.groups[count] = weights.groups[pair]
            is_kept = is_kink or least < weights.tables[pair, legs]
            count, events = count + is_kept, events + is_kept
            continue
        starts, nodes = weights.support if is_kink else weights.wide.nodes
        size = starts[owner + 1] - starts[owner]
        for index in range(size):
            site, vertex = nodes[starts[owner] + index], count + index
            room.times[vertex], room.pairs[vertex], room.legs[vertex] = now, pair, bits[site]
            room.sites[vertex, 0], room.sites[vertex, 1] = site, -1
            room.groups[vertex] = owner if is_kink and not index else -1
        if is_kink:
            flip(bits, sites, owner)
        for vertex in range(count, count + size):
            room.legs[vertex] += 4 * bits[room.sites[vertex, 0]]
        count, events = count + size, events + 1
    return count, events


@inner
def link(vertices: Vertices, n_sites: int) -> Links:
    # Stretch 0 belongs to no site, so that the first site's first stretch has one below it.
    starts, sites = np.ones(n_sites + 1, np.int64), vertices.sites
    for vertex in range(len(sites)):
        for side in range(1 + (sites[vertex, 1] >= 0)):
            starts[sites[vertex, side] + 1] += 1
    for site in range(n_sites):
        starts[site + 1] += starts[site]
    tops, top_times = np.full(starts[-1], -1, np.int32), np.full(starts[-1], 2.0)
    below, filled = np.empty(sites.shape, np.int32), starts.copy()
    for vertex in range(len(sites)):
        for side in range(1 + (sites[vertex, 1] >= 0)):
            below[vertex, side] = stretch = filled[sites[vertex, side]]
            tops[stretch], top_times[stretch] = 2 * vertex + side, vertices.times[vertex]
            filled[sites[vertex, side]] += 1
    return Links(starts, tops, top_times, below)


@inner
def path_of(vertices: Vertices, bits: Int8[np.ndarray, " nodes"]) -> Path:
    times, groups, count = vertices.times, vertices.groups, 0
    for vertex, legs in enumerate(vertices.legs):
        times[count], groups[count] = times[vertex], groups[vertex]
        count += (groups[vertex] >= 0) & ((vertices.pairs[vertex] < 0) | (legs ^ legs >> 2) & 1)
    return Path(bits, times[:count], groups[:count])
