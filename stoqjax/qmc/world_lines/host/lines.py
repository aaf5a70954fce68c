"""Whole-line updates: cut one group's world lines, and redraw each piece given all the rest.

This is Rieger and Kawashima's move (1999) for any flip. Strong terms are integrated exactly. Weak
ones veto a flip at random times, at a cost that follows their summed strength.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from stoqjax.qmc.world_lines.host.kinks import (
    Kinks,
    amplitude,
    before,
    changes,
    insert,
    integral,
    log_weight,
    read,
    remove,
)
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.paths import at, count_before, exponential, flip, offers
from stoqjax.qmc.world_lines.host.readings import Reading, Setting
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform


class Pieces(NamedTuple):
    """Piece c ends at `cuts[c]`. `costs` are what flipping each takes from the log weight."""

    cuts: Float[np.ndarray, " room"]
    is_kink: Bool[np.ndarray, " room"]
    costs: Float[np.ndarray, " room"]
    steps: Float[np.ndarray, " room"]


@inner
def line_moves(
    rng: Counter, kinks: Kinks, tables: Neighbourhoods, setting: Setting, time: float
) -> Reading:
    pieces = room_for_pieces(kinks, tables)
    times, terms = offers(rng, tables.sampled, time)
    return _move_all(rng, kinks, tables, setting, time, pieces, times[:-1], terms)


@inner
def room_for_pieces(kinks: Kinks, tables: Neighbourhoods) -> Pieces:
    room = 2
    for group in tables.updated:
        room = max(room, kinks.starts[group + 1] - kinks.starts[group] + 2)
    return Pieces(np.empty(room), np.empty(room, np.bool_), np.empty(room), np.empty(room))


@in_place
def _move_all(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    setting: Setting,
    time: float,
    pieces: Pieces,
    times: Float[np.ndarray, " offers"],
    terms: Int[np.ndarray, " offers"],
) -> Reading:
    """In the reading, weak `terms` offered at these `times` are operators of a series expansion."""
    spare_cuts, spare_kinks = 0.0, 0.0
    for group in tables.updated:
        n_cuts, n_offered = weigh(rng, kinks, tables, setting, group, time, pieces)
        spare_kinks += redraw(rng, kinks, tables, setting.ends.is_periodic, group, pieces, n_cuts)
        spare_cuts += n_offered - tables.highest[group] * time
    for group in tables.cycled:
        cycle(rng, kinks, tables, group, time, setting.reach)

    potential, events = tables.sampled.total, 0
    for term, is_integrated in enumerate(tables.integrated):
        if is_integrated:
            potential += integral(kinks, tables, term, 0.0, 1.0)
    for count in kinks.counts:
        events += count
    for offer, now in enumerate(times):
        energy = read(kinks, tables, tables.terms, terms[offer], now)[0]
        events += uniform(rng) * tables.terms.highest[terms[offer]] > energy
    spare_offers = len(times) - tables.sampled.total * time
    return Reading(potential, events, (spare_cuts, spare_offers, spare_kinks))


@in_place
def weigh(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    setting: Setting,
    group: int,
    time: float,
    pieces: Pieces,
) -> tuple[int, int]:
    """Cut the group's lines into `pieces`, and find their costs. Count the cuts and the offers."""
    flip(kinks.marked, tables.sites, group)
    n_cuts, n_offered = _cut(rng, kinks, tables, group, time, pieces)
    _integrate_terms(kinks, tables, group, time, pieces, n_cuts)
    _add_instants(rng, kinks, tables, setting, group, time, pieces, n_cuts)
    flip(kinks.marked, tables.sites, group)
    return n_cuts, n_offered


@in_place
def _cut(
    rng: Counter, kinks: Kinks, tables: Neighbourhoods, group: int, time: float, pieces: Pieces
) -> tuple[int, int]:
    """Every kink is a cut, and more fall at the amplitude's rate. Count them, and the offers."""
    highest, start, n_kinks = tables.highest[group], kinks.starts[group], kinks.counts[group]
    is_constant, count, kink, now, n_offered = tables.lowest[group] == highest, 0, 0, 0.0, 0
    while now < 1:
        now += exponential(rng) / (highest * time)
        while kink < n_kinks and kinks.times[at(start + kink)] < now:
            pieces.cuts[at(count)], pieces.is_kink[at(count)] = kinks.times[at(start + kink)], True
            count, kink = count + 1, kink + 1
        pieces.cuts[at(count)], pieces.is_kink[at(count)] = min(now, 1.0), False
        if now < 1:
            count += is_constant or uniform(rng) * highest < amplitude(kinks, tables, group, now)[0]
            n_offered += 1
    return count, n_offered


@in_place
def _integrate_terms(
    kinks: Kinks, tables: Neighbourhoods, group: int, time: float, pieces: Pieces, n_cuts: int
) -> None:
    """The energy of a flip is a step function. The group's own kinks only change its sign."""
    cuts, _, costs, steps = pieces
    for piece in range(n_cuts + 2):
        costs[piece] = steps[piece] = 0.0
    first, values = tables.terms_of.starts[group], tables.terms.values
    for item in range(first, first + tables.n_strong_of[group]):
        term = tables.terms_of.items[at(item)]
        state, mask, count = changes(kinks, tables, term, group, 0.0, 1.0)
        offset = tables.terms.offsets[at(term)]
        old = values[at(offset + (state ^ mask))] - values[at(offset + state)]
        steps[0] += old
        for change in range(count):
            now, state = kinks.change_times[change], state ^ kinks.change_masks[change]
            new = values[at(offset + (state ^ mask))] - values[at(offset + state)]
            piece = count_before(cuts, 0, n_cuts, now)
            costs[at(piece)] += (new - old) * (cuts[at(piece)] - now)
            steps[at(piece + 1)] += new - old
            old = new
    height, start, scale = 0.0, 0.0, time
    for piece in range(n_cuts + 1):
        height += steps[piece]
        costs[piece] = scale * (costs[piece] + height * (cuts[piece] - start))
        start, scale = cuts[piece], -scale if pieces.is_kink[piece] else scale


@in_place
def _add_instants(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    setting: Setting,
    group: int,
    time: float,
    pieces: Pieces,
    n_cuts: int,
) -> None:
    """The costs that lie at single times: vetoes, other groups' kinks, and the ends."""
    cuts, costs = pieces.cuts, pieces.costs
    end = tables.terms_of.starts[group + 1]
    first = tables.terms_of.starts[group] + tables.n_strong_of[group]
    if first < end:
        total = tables.summed[end - 1]
        now = exponential(rng) / (total * time)
        while now < 1:
            item = first + count_before(tables.summed, first, end - first, uniform(rng) * total)
            term = tables.terms_of.items[item]
            energy, flipped = read(kinks, tables, tables.terms, term, now)
            if uniform(rng) * tables.terms.highest[term] < flipped - energy:
                costs[count_before(cuts, 0, n_cuts, now)] = np.inf
            now += exponential(rng) / (total * time)
    for item in range(tables.near.starts[group], tables.near.starts[group + 1]):
        other = tables.near.items[item]
        if other != group and tables.lowest[other] < tables.highest[other]:
            for kink in range(kinks.starts[other], kinks.starts[other] + kinks.counts[other]):
                weight, flipped = amplitude(kinks, tables, other, kinks.times[kink])
                costs[count_before(cuts, 0, n_cuts, kinks.times[kink])] += np.log(weight / flipped)
    ends = setting.ends.factors
    for item in range(tables.ends_of.starts[group], tables.ends_of.starts[group + 1]):
        is_last = 2 * tables.ends_of.items[item] >= len(ends.highest)
        energy, flipped = read(kinks, tables, ends, tables.ends_of.items[item], 1.0 * is_last)
        costs[n_cuts * is_last] += flipped - energy


@in_place
def redraw(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    is_periodic: bool,
    group: int,
    pieces: Pieces,
    n_cuts: int,
) -> float:
    """Flip each piece by heat bath. Return the new kinks' excess over their mean."""
    cuts, is_kink, costs, _ = pieces
    if is_periodic and n_cuts:
        costs[0] += costs[n_cuts]
    chance = first_chance = 1 / (1 + np.exp(costs[0]))
    flips = flips_first = uniform(rng) < chance
    if flips_first:
        flip(kinks.bits, tables.sites, group)
    start, count, expected = kinks.starts[group], 0, 0.0
    for cut in range(n_cuts):
        flipped, old_chance, chance = flips, chance, 1 / (1 + np.exp(costs[cut + 1]))
        flips = uniform(rng) < chance
        if is_periodic and cut == n_cuts - 1:
            flips, chance = flips_first, first_chance
        kinks.times[at(start + count)] = cuts[cut]
        count += is_kink[cut] ^ flipped ^ flips
        toggles = (old_chance + chance - 2 * old_chance * chance) * (n_cuts > is_periodic)
        expected += abs(is_kink[cut] - toggles)
    kinks.counts[group] = count
    return count - expected


@in_place
def cycle(
    rng: Counter, kinks: Kinks, tables: Neighbourhoods, group: int, time: float, reach: float
) -> None:
    """Add or remove a kink of the group, together with a nearby single flip of each of its sites.

    The other moves make kinks of one group in pairs, and so keep the parity of their number.
    """
    reach = min(reach * 8 ** uniform(rng) / time, 0.4)
    sites = tables.sites.items[tables.sites.starts[group] : tables.sites.starts[group + 1]]
    adds, count = uniform(rng) < 0.5, kinks.counts[group]
    if not (adds or count):
        return
    if adds:
        centre = reach + (1 - 2 * reach) * uniform(rng)
    else:
        centre = kinks.times[kinks.starts[group] + int(uniform(rng) * count)]
    first, last = centre - reach, centre + reach
    if first < 0 or last > 1:
        return
    moments, odds = kinks.change_times[-len(sites) :], time * (1 - 2 * reach) / (count + adds)
    for index, site in enumerate(sites):
        low = before(kinks, site, first)
        choices = before(kinks, site, last) - low + adds
        if not choices:
            return
        odds *= 2 * reach * time / choices
        if adds:
            moments[index] = first + 2 * reach * uniform(rng)
        else:
            moments[index] = kinks.times[kinks.starts[site] + low + int(uniform(rng) * choices)]
    old = log_weight(kinks, tables, group, first, last, time)
    _toggle(kinks, adds, group, centre, sites, moments)
    gain = log_weight(kinks, tables, group, first, last, time) - old
    if not uniform(rng) < np.exp(gain) * (odds if adds else 1 / odds):
        _toggle(kinks, not adds, group, centre, sites, moments)


@in_place
def _toggle(
    kinks: Kinks, adds: bool, group: int, centre: float, sites: np.ndarray, moments: np.ndarray
) -> None:
    for index in range(len(sites) + 1):
        owner, now = (sites[index], moments[index]) if index < len(sites) else (group, centre)
        if adds:
            insert(kinks, owner, now)
        else:
            remove(kinks, owner, now)
