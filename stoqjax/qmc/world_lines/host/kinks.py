"""A path sorted by group, from which any term can be read at any time."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.qmc.world_lines.factors import Factors
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.paths import Path, at, count_before, most_events, signed
from stoqjax.quantum.terms import MAX_LOCALITY
from stoqjax.runtime.sequential import in_place, inner


class Kinks(NamedTuple):
    """Group g has `counts[g]` sorted times from `starts[g]` on, and room up to the next start.

    `marked` are the nodes whose flip is being weighed. The last two are room for `changes`,
    and end with a spare place for each site of a group.
    """

    bits: Int8[np.ndarray, " nodes"]
    starts: Int[np.ndarray, " groups+1"]
    counts: Int[np.ndarray, " groups"]
    times: Float[np.ndarray, " room"]
    marked: Int8[np.ndarray, " nodes"]
    change_times: Float[np.ndarray, " changes"]
    change_masks: Int[np.ndarray, " changes"]


@inner
def by_group(path: Path, tables: Neighbourhoods, time: float) -> Kinks:
    n_groups = len(tables.highest)
    counts, starts = np.zeros(n_groups, np.int64), np.zeros(n_groups + 1, np.int64)
    for group in path.groups:
        counts[group] += 1
    for group in tables.updated:
        starts[group + 1] = most_events(tables.highest[group] * time)
    for group in tables.cycled:
        starts[group + 1] += 1
        for item in range(tables.sites.starts[group], tables.sites.starts[group + 1]):
            starts[tables.sites.items[item] + 1] += 1
    for group in range(n_groups):
        starts[group + 1] += starts[group] + counts[group]
        counts[group] = 0
    times, room = np.empty(starts[-1]), starts[-1] * tables.widest + MAX_LOCALITY
    for kink, group in enumerate(path.groups):
        times[starts[group] + counts[group]] = path.times[kink]
        counts[group] += 1
    marked = np.zeros(len(path.bits), np.int8)
    return Kinks(
        path.bits.copy(), starts, counts, times, marked, np.empty(room), np.empty(room, np.int32)
    )


@inner
def by_time(kinks: Kinks) -> Path:
    """A bucket sort, since the times are spread evenly."""
    total = 0
    for count in kinks.counts:
        total += count
    filled = np.zeros(total + 2, np.int64)
    for group, count in enumerate(kinks.counts):
        for kink in range(kinks.starts[group], kinks.starts[group] + count):
            filled[int(kinks.times[kink] * total) + 1] += 1
    for bucket in range(total):
        filled[bucket + 1] += filled[bucket]
    times, groups = np.empty(total), np.empty(total, np.int32)
    for group, count in enumerate(kinks.counts):
        for kink in range(kinks.starts[group], kinks.starts[group] + count):
            bucket = int(kinks.times[kink] * total)
            times[filled[bucket]], groups[filled[bucket]] = kinks.times[kink], group
            filled[bucket] += 1
    for kink in range(1, total):
        while kink and times[kink] < times[kink - 1]:
            times[kink - 1], times[kink] = times[kink], times[kink - 1]
            groups[kink - 1], groups[kink] = groups[kink], groups[kink - 1]
            kink -= 1
    return Path(kinks.bits, times, groups)


@in_place
def before(kinks: Kinks, group: int, time: float) -> int:
    """How many of the group's kinks come before this time."""
    if time <= 0 or time >= 1:
        return kinks.counts[at(group)] * (time >= 1)
    return count_before(kinks.times, kinks.starts[at(group)], kinks.counts[at(group)], time)


@in_place
def insert(kinks: Kinks, group: int, time: float) -> None:
    place = kinks.starts[group] + kinks.counts[group]
    while place > kinks.starts[group] and kinks.times[place - 1] > time:
        kinks.times[place], place = kinks.times[place - 1], place - 1
    kinks.times[place] = time
    kinks.counts[group] += 1


@in_place
def remove(kinks: Kinks, group: int, time: float) -> None:
    first = kinks.starts[group]
    for place in range(first + before(kinks, group, time), first + kinks.counts[group] - 1):
        kinks.times[place] = kinks.times[place + 1]
    kinks.counts[group] -= 1


@in_place
def read(
    kinks: Kinks, tables: Neighbourhoods, factors: Factors, factor: int, time: float
) -> tuple[float, float]:
    """A factor's value just before this time, and its value with the marked nodes flipped."""
    state, mask, touching = 0, 0, tables.touching
    for item in range(factors.nodes.starts[factor], factors.nodes.starts[factor + 1]):
        node = factors.nodes.items[item]
        bit = signed(kinks.bits[node])
        for entry in range(touching.starts[node], touching.starts[node + 1]):
            bit += before(kinks, touching.items[entry], time)
        state, mask = 2 * state + (bit & 1), 2 * mask + kinks.marked[node]
    offset = factors.offsets[factor]
    return factors.values[offset + state], factors.values[offset + (state ^ mask)]


@in_place
def amplitude(kinks: Kinks, tables: Neighbourhoods, group: int, time: float) -> tuple[float, float]:
    """Like `read`, for a flip of this group."""
    if tables.lowest[group] == tables.highest[group]:
        return tables.highest[group], tables.highest[group]
    now, flipped = 0.0, 0.0
    for item in range(tables.parts.starts[group], tables.parts.starts[group + 1]):
        values = read(kinks, tables, tables.amplitudes, tables.parts.items[item], time)
        now, flipped = now + values[0], flipped + values[1]
    return now, flipped


@in_place
def changes(
    kinks: Kinks, tables: Neighbourhoods, term: int, ignored: int, first: float, last: float
) -> tuple[int, int, int]:
    """List the changes of a term's bits between two times, as if one group had no kinks.

    Return the bits at the first time, the marked ones among them, and the number of changes.
    """
    nodes, touching, times, masks = (
        tables.terms.nodes,
        tables.touching,
        kinks.change_times,
        kinks.change_masks,
    )
    state, marked, count, end = 0, 0, 0, nodes.starts[at(term + 1)]
    for item in range(nodes.starts[at(term)], end):
        node, mask = nodes.items[at(item)], 1 << (end - 1 - item)
        state, marked = state | mask * kinks.bits[at(node)], marked | mask * kinks.marked[at(node)]
        for entry in range(touching.starts[at(node)], touching.starts[at(node + 1)]):
            group = touching.items[at(entry)]
            if group == ignored:
                continue
            low, high, old = before(kinks, group, first), before(kinks, group, last), count
            state, count = state ^ mask * (low & 1), count + high - low
            for added in range(high - low - 1, -1, -1):
                time = kinks.times[at(kinks.starts[at(group)] + low + added)]
                for _ in range(old):
                    if times[at(old - 1)] <= time:
                        break
                    times[old + added], masks[old + added] = times[old - 1], masks[old - 1]
                    old -= 1
                times[at(old + added)], masks[at(old + added)] = time, mask
    return state, marked, count


@in_place
def integral(kinks: Kinks, tables: Neighbourhoods, term: int, first: float, last: float) -> float:
    state, _, count = changes(kinks, tables, term, -1, first, last)
    offset, total, values = tables.terms.offsets[term], 0.0, tables.terms.values
    for change in range(count):
        total += values[at(offset + state)] * (kinks.change_times[change] - first)
        first, state = kinks.change_times[change], state ^ kinks.change_masks[change]
    return total + values[offset + state] * (last - first)


@in_place
def log_weight(
    kinks: Kinks, tables: Neighbourhoods, group: int, first: float, last: float, time: float
) -> float:
    """The part of the path's log weight that a group's sites affect between two times."""
    total = 0.0
    for item in range(tables.terms_of.starts[group], tables.terms_of.starts[group + 1]):
        total -= time * integral(kinks, tables, tables.terms_of.items[item], first, last)
    for item in range(tables.near.starts[group], tables.near.starts[group + 1]):
        other = tables.near.items[item]
        for kink in range(before(kinks, other, first), before(kinks, other, last)):
            now = kinks.times[kinks.starts[other] + kink]
            total += np.log(amplitude(kinks, tables, other, now)[0])
    return total
