"""Directed loops (Syljuasen and Sandvik, 2002), for hopping in any field.

A worm's two ends are flips of single sites, so where they pass they measure such pairs of flips.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.paths import Path, at, count_before, signed, value_of
from stoqjax.qmc.world_lines.host.readings import Reading, Setting
from stoqjax.qmc.world_lines.host.vertices import (
    OPEN,
    Links,
    Vertices,
    Weights,
    link,
    path_of,
    scatter,
)
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform

# The worms of a sweep visit each vertex about so often.
_VISITS = 2.0
# Starting a worm takes as long as so many visits.
_START = 4
# A worm with so many visits to each vertex has found a lower sector, and would stay there.
_TRAPPED = 400
# A history counts earlier worms and adds up their visits to a vertex: for closed ones, and then for
# those from an end. Last is the share of its leash that a worm is left. It starts as ones.
COUNT, LENGTH, LEASH, HISTORY = 0, 2, 4, 5
# The most particles or holes that a worm may add, on average over the time.
FULL_LEASH = 2.5


class Sightings(NamedTuple):
    """Rows, sorted by `tail * sites + head`, of what a passing worm adds to an entry.

    `values` are for parallel and for opposite bits before the flips.
    """

    keys: Int[np.ndarray, " rows"]
    entries: Int[np.ndarray, " rows"]
    values: Float[np.ndarray, "rows 2"]


class Worms(NamedTuple):
    """Worms begin on the `hoppers`. `ends_of` lists the end factors on each node.

    Before time 0 and after time 1, a site's line goes on as that of a site in `onward`, unless -1.
    """

    weights: Weights
    hoppers: Int[np.ndarray, " hoppers"]
    ends_of: Rows
    onward: Int[np.ndarray, "2 sites"]
    sightings: Sightings


class _Field(NamedTuple):
    """What worms change, and what they add to `found` for each sighting."""

    vertices: Vertices
    links: Links
    first_bits: Int8[np.ndarray, " nodes"]
    last_bits: Int8[np.ndarray, " nodes"]
    found: Float[np.ndarray, " entries"]
    share: float
    leash: float


class _Tail(NamedTuple):
    """Where a worm begins, and whether it sets off upwards. At an end of the time, `time` is -1."""

    site: int
    stretch: int
    rises: bool
    time: float


@inner
def worm_moves(
    rng: Counter,
    path: Path,
    time: float,
    worms: Worms,
    setting: Setting,
    history: Float[np.ndarray, " history"],
    found: Float[np.ndarray, " entries"],
) -> tuple[Path, Reading]:
    vertices, last_bits, events, surplus = scatter(rng, path, worms.weights, setting.sites, time)
    size, links = len(vertices.times) + len(worms.hoppers), link(vertices, setting.n_sites)
    reading, bits = Reading(worms.weights.level, events, (0.0, surplus, 0.0)), path.bits.copy()
    # Open time also takes worms that run from an end to an end, and so change the sector.
    for from_end in range(2 - (setting.ends.is_periodic or setting.ends.is_shuffled)):
        count = int(_VISITS * history[COUNT + from_end] / history[LENGTH + from_end]) + 1
        # Either end of an operator can be the tail.
        share = len(worms.hoppers) / (2 * count * (1 - 2 * setting.margin))
        field = _Field(vertices, links, bits, last_bits, found, share, FULL_LEASH * history[LEASH])
        visits = _run(rng, field, worms, setting, count, from_end > 0)
        if visits < 0:
            history[LEASH] /= 1.5
            history[COUNT + from_end] = history[LENGTH + from_end] = 1.0
            return path, reading
        history[COUNT + from_end] += count
        history[LENGTH + from_end] += visits / size
    return path_of(vertices, bits), reading


@in_place
def _run(
    rng: Counter, field: _Field, worms: Worms, setting: Setting, count: int, from_end: bool
) -> int:
    """Return the visits to vertices, or -1 if a worm was trapped.

    A worm that winds round the time changes the number of ones. If that is fixed, further worms run
    until it is back. They reach the states that worms of the one sector would never sight.
    """
    links, visits, excess, patience = field.links, 0, 0, 0
    while count + abs(excess):
        if not excess:
            count, patience = count - 1, _TRAPPED * (len(links.tops) + 16)
        site, rises = worms.hoppers[int(uniform(rng) * len(worms.hoppers))], uniform(rng) < 0.5
        first, last, visits = links.starts[site], links.starts[site + 1] - 1, visits + _START
        if not from_end:
            origin = uniform(rng)
            stretch = first + count_before(links.top_times, first, last - first, origin)
        elif worms.onward[1 - rises, site] < 0 and _flips_end(
            rng, field, worms, setting.ends.factors, site, not rises
        ):
            origin, stretch = -1.0, first if rises else last
        else:
            continue
        tail = _Tail(signed(site), stretch, rises, origin)
        length, excess = _crawl(rng, field, worms, setting, tail, excess, patience)
        if length < 0:
            return -1
        visits, patience = visits + length, patience - length
    return visits


@in_place
def _crawl(
    rng: Counter,
    field: _Field,
    worms: Worms,
    setting: Setting,
    tail: _Tail,
    excess: int,
    patience: int,
) -> tuple[int, int]:
    """Move the head until it meets the tail, or leaves by an end if it began at one.

    Return the vertices visited, or -1 past `patience`, and the new `excess` over the fixed ones.
    """
    vertices, (starts, tops, top_times, below) = field.vertices, field.links
    (site, stretch, rises, origin), visits, laps = tail, 0, 0
    measures = len(field.found) > 0 and setting.margin < origin < 1 - setting.margin
    # The charge is the bit just before the head in time. At the start it is that after the tail.
    top, under = tops[stretch], tops[stretch - 1]
    if top >= 0:
        bit = vertices.legs[top >> 1] >> (top & 1) & 1
    elif under >= 0:
        bit = vertices.legs[under >> 1] >> (2 + (under & 1)) & 1
    else:
        bit = signed(field.first_bits[site])
    charge = first_charge = bit ^ rises
    wraps, sign = setting.ends.is_periodic, (2 * charge - 1) * setting.keeps_ones
    is_leashed = setting.keeps_ones or (origin > 0 and not wraps)
    centre = (origin if origin > 0 else 1.0 - rises) - sign * excess
    while True:
        visits += 1
        if visits > patience and (is_leashed or not wraps):
            return -1, excess
        top, ahead = tops[at(stretch - 1 + rises)], top_times[at(stretch - 1 + rises)]
        distance = (laps + (ahead if top >= 0 else 1.0 * rises) - centre) * (2 * rises - 1)
        if is_leashed & (distance > field.leash):
            rises = not rises
        elif top >= 0:
            vertex = at(top >> 1)
            entry = (top & 1) + 2 - 2 * rises
            legs, pair = vertices.legs[vertex] ^ 1 << entry, vertices.pairs[vertex]
            if pair >= 0:
                leg = _exit(rng, worms.weights.tables, pair, legs, entry)
            else:
                leg = entry ^ 2 * (pair == OPEN)
            vertices.legs[vertex] = legs = legs ^ 1 << leg
            rises, site = leg >= 2, signed(vertices.sites[vertex, at(leg & 1)])
            stretch, charge = below[vertex, at(leg & 1)] + rises, legs >> leg & 1 ^ (not rises)
        elif worms.onward[at(rises), at(site)] >= 0:
            left, site = site, signed(worms.onward[at(rises), at(site)])
            field.first_bits[site if rises else left] ^= 1
            stretch, laps = starts[site] if rises else starts[site + 1] - 1, laps + 2 * rises - 1
        elif (
            origin < 0
            and not (setting.keeps_ones and rises == tail.rises)
            and _flips_end(rng, field, worms, setting.ends.factors, site, rises)
        ):
            return visits, excess
        else:
            rises = not rises
        bottom = top_times[at(stretch - 1)]
        if (origin > 0) & (origin <= top_times[at(stretch)]) & ((bottom < origin) | (bottom > 1)):
            if stretch == tail.stretch:
                return visits, excess + sign * laps
            if measures and excess + sign * laps == 0:
                key = tail.site * setting.n_sites + site
                _sight(field, worms.sightings, key, charge == first_charge)


@in_place
def _exit(rng: Counter, tables: np.ndarray, pair: int, legs: int, entry: int) -> int:
    """Lay the exits' weights round a circle and take the opposite point, which rarely bounces."""
    row = at(pair)
    first = tables[row, at(legs ^ 1)]
    second = first + tables[row, at(legs ^ 2)]
    third = second + tables[row, at(legs ^ 4)]
    total = third + tables[row, at(legs ^ 8)]
    low = (entry == 1) * first + (entry == 2) * second + (entry == 3) * third
    point = low + uniform(rng) * tables[row, at(legs ^ 1 << entry)] + total / 2
    point -= total * (point >= total)
    return (point >= first) + (point >= second) + (point >= third)


@in_place
def _flips_end(
    rng: Counter, field: _Field, worms: Worms, ends: Factors, site: int, is_last: bool
) -> bool:
    """Try a Metropolis flip of the site at one end of the time."""
    bits, gain = field.last_bits if is_last else field.first_bits, 0.0
    for sign in (1, -1):
        for item in range(worms.ends_of.starts[site], worms.ends_of.starts[site + 1]):
            factor = worms.ends_of.items[item]
            if (2 * factor >= len(ends.highest)) == is_last:
                gain += sign * value_of(ends, factor, bits)
        bits[site] ^= 1
    is_accepted = uniform(rng) < np.exp(gain)
    bits[site] ^= is_accepted
    return is_accepted


@in_place
def _sight(field: _Field, sightings: Sightings, key: int, is_opposite: bool) -> None:
    keys = sightings.keys
    row = count_before(keys, 0, len(keys), key)
    while row < len(keys) and keys[row] == key:
        field.found[sightings.entries[row]] += field.share * sightings.values[row, 1 * is_opposite]
        row += 1
