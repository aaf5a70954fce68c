"""Operators that flip sites, read from kinks: a kink stands in for the operator.

Where the Hamiltonian has no such flip, nearby single flips of the sites are gathered at one time.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.qmc.world_lines.factors import Factors
from stoqjax.qmc.world_lines.host.kinks import Kinks, amplitude, before, log_weight, read
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.runtime.sequential import Counter, in_place, uniform

_KINKS_PER_OPERATOR = 8
# Gathered kinks lie this far apart, so that their order is defined.
_INSTANT = 2.0**-50


class Insertions(NamedTuple):
    """Each factor flips the sites of a group, and adds to an entry of the results.

    Kinks are gathered from within its `reach`, a time in which little happens to those sites.
    """

    values: Factors
    groups: Int[np.ndarray, " factors"]
    entries: Int[np.ndarray, " factors"]
    reaches: Float[np.ndarray, " factors"]


@in_place
def add_insertions(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    setting: Setting,
    time: float,
    insertions: Insertions,
    found: Float[np.ndarray, " entries"],
) -> None:
    for factor, group in enumerate(insertions.groups):
        is_direct = tables.highest[group] > 0
        lead = group if is_direct else tables.sites.items[tables.sites.starts[group]]
        first = before(kinks, lead, setting.margin)
        count = before(kinks, lead, 1 - setting.margin) - first
        stride, total = 1 + count // _KINKS_PER_OPERATOR, 0.0
        for kink in range(first + int(uniform(rng) * stride), first + count, stride):
            now = kinks.times[kinks.starts[lead] + kink]
            if is_direct:
                value = read(kinks, tables, insertions.values, factor, now)[0]
                total += value / amplitude(kinks, tables, group, now)[0]
            else:
                reach = insertions.reaches[factor] / time
                total += _gathered(rng, kinks, tables, insertions, factor, now, reach, time)
        found[insertions.entries[factor]] += total * stride / (time * (1 - 2 * setting.margin))


@in_place
def _gathered(
    rng: Counter,
    kinks: Kinks,
    tables: Neighbourhoods,
    insertions: Insertions,
    factor: int,
    now: float,
    reach: float,
    time: float,
) -> float:
    """Move a kink of each further site to `now`, and weigh the result against the path.

    The kink could have come from anywhere in the `room` between its neighbours.
    """
    group = insertions.groups[factor]
    sites = tables.sites.items[tables.sites.starts[group] : tables.sites.starts[group + 1]]
    first, last = max(now - reach, 0.0), min(now + reach, 1.0)
    for item in range(tables.near.starts[group], tables.near.starts[group + 1]):
        # A kink that can be forbidden must not be crossed.
        other = tables.near.items[item]
        if not tables.lowest[other]:
            place = before(kinks, other, now)
            first, last = _narrowed(kinks, other, place - 1, place, first, last)
    moments, places = kinks.change_times[-len(sites) :], kinks.change_masks[-len(sites) :]
    weight = 1.0
    for index in range(1, len(sites)):
        site = sites[index]
        kink = before(kinks, site, now) - (uniform(rng) < 0.5)
        places[index] = kinks.starts[site] + kink
        if not (0 <= kink < kinks.counts[site] and first < kinks.times[places[index]] < last):
            return 0.0
        low, high = _narrowed(kinks, site, kink - 1, kink + 1, first, last)
        moments[index], weight = kinks.times[places[index]], weight * 2 / (time * (high - low))
    gain = -log_weight(kinks, tables, group, first + _INSTANT, last, time)
    for index in range(1, len(sites)):
        kinks.times[places[index]] = now + index * _INSTANT
    gain += log_weight(kinks, tables, group, first + _INSTANT, last, time)
    weight *= np.exp(gain) * read(kinks, tables, insertions.values, factor, now)[0]
    for index, site in enumerate(sites):
        weight /= amplitude(kinks, tables, site, now + index * _INSTANT)[0]
    for index in range(1, len(sites)):
        kinks.times[places[index]] = moments[index]
    return weight


@in_place
def _narrowed(
    kinks: Kinks, group: int, earlier: int, later: int, first: float, last: float
) -> tuple[float, float]:
    """The part of an interval between two of a group's kinks, which need not exist."""
    if earlier >= 0:
        first = max(first, kinks.times[kinks.starts[group] + earlier])
    if later < kinks.counts[group]:
        last = min(last, kinks.times[kinks.starts[group] + later])
    return first, last
