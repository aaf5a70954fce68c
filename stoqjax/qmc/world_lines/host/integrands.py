"""Integrals of terms along a path, in equal segments of its time."""

from typing import Any

import numpy as np

from stoqjax.qmc.world_lines.derivatives import Integrands, Integrated
from stoqjax.qmc.world_lines.host.paths import Path, at, bits_at, value_of
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.runtime.sequential import Counter, in_place, inner, uniform


@inner
def integrate(
    rng: Counter, path: Path, time: float, setting: Setting, integrated: Integrated, row: int
) -> None:
    """Where all bits may flip at once they do so at random, since not every move can."""
    turned, bits = setting.is_even and uniform(rng) < 0.5, path.bits.copy()
    for site in range(setting.n_sites):
        bits[site] ^= turned
    path = Path(bits, path.times, path.groups)
    if len(integrated.slice_times):
        for index, own in enumerate(bits_at(path, setting.sites, integrated.slice_times)):
            for site in range(setting.n_sites):
                integrated.bits[row, index, site] = own[site]
    states = np.zeros(len(integrated.integrands.entries), np.int64)
    _follow(path, time, setting, integrated.integrands, states, integrated.sums[row])


@in_place
def _follow(
    path: Path, time: float, setting: Setting, terms: Integrands, states: Any, sums: np.ndarray
) -> None:
    """A change of a diagonal term counts for the rest of its segment. This uses up the bits."""
    bits, (starts, sites), (touch_starts, touched) = path.bits, setting.sites, terms.touched
    offsets, values, entries = terms.diagonal.offsets, terms.diagonal.values, terms.entries
    for site in range(setting.n_sites):
        for item in range(touch_starts[site], touch_starts[site + 1]):
            states[at(touched[at(item)])] += terms.masks[at(item)] * bits[site]
    kink, length = 0, time / len(sums)
    for segment in range(len(sums)):
        end = (segment + 1) / len(sums)
        for term in range(len(states)):
            sums[segment, at(entries[term])] += length * values[at(offsets[term] + states[term])]
        while kink < len(path.times) and path.times[at(kink)] < end:
            group, left = at(path.groups[at(kink)]), time * (end - path.times[at(kink)])
            first, last, kink = terms.read_starts[group], terms.read_starts[group + at(1)], kink + 1
            amplitude = 0.0
            for item in range(terms.parts.starts[group], terms.parts.starts[group + at(1)]):
                amplitude += value_of(terms.amplitudes, terms.parts.items[item], bits)
            for read in range(first, last):
                weight = value_of(terms.flips, terms.reads[read, 1], bits) / amplitude
                if terms.reads[read, 2] >= 0:
                    weight *= value_of(terms.flips, terms.reads[read, 2], bits) / amplitude
                sums[segment, terms.reads[read, 0]] += weight
            for member in range(starts[group], starts[group + at(1)]):
                node = at(sites[at(member)])
                bits[node] ^= 1
                for item in range(touch_starts[node], touch_starts[node + at(1)]):
                    own = at(touched[at(item)])
                    before = values[at(offsets[own] + states[own])]
                    states[own] ^= terms.masks[at(item)]
                    after = values[at(offsets[own] + states[own])]
                    sums[segment, at(entries[own])] += left * (after - before)
