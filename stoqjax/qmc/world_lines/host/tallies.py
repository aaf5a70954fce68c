"""The raw averages of responses: sums along a path, kept apart by cluster."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8, UInt8

from stoqjax.qmc.world_lines.host.paths import Path, at
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.responses import N_MOMENTS, PER_INTEGRAL, Integrals, Probes
from stoqjax.runtime.sequential import in_place, inner


class Tallies(NamedTuple):
    integrals: Integrals
    probes: Probes


class Changes(NamedTuple):
    """From its time on, a group's first site is in cluster `firsts`, and its others in `others`."""

    times: Float[np.ndarray, " changes"]
    groups: Int[np.ndarray, " changes"]
    is_kink: UInt8[np.ndarray, " changes"]
    firsts: Int[np.ndarray, " changes"]
    others: Int[np.ndarray, " changes"]


class _Lines(NamedTuple):
    """Each site's spin and cluster, and the time since which it has had them."""

    spins: Float[np.ndarray, " sites"]
    clusters: Int[np.ndarray, " sites"]
    since: Float[np.ndarray, " sites"]


@inner
def tally_path(path: Path, tallies: Tallies, setting: Setting, raw: np.ndarray) -> None:
    """The whole path as one cluster."""
    zeros = np.zeros(max(len(path.times), setting.n_sites), np.int32)
    changes = Changes(path.times, path.groups, np.ones(len(path.times), np.uint8), zeros, zeros)
    tally(path.bits, zeros, changes, 1, -1 if setting.is_even else 0, tallies, setting, raw)


@inner
def tally(
    bits: Int8[np.ndarray, " nodes"],
    clusters: Int[np.ndarray, " nodes"],
    changes: Changes,
    n_clusters: int,
    fixed: int,
    tallies: Tallies,
    setting: Setting,
    raw: Float[np.ndarray, " raw"],
) -> None:
    """`bits` and `clusters` are those at time 0. Cluster `fixed` cannot flip, unless it is -1."""
    (integrals, probes), n_sites = tallies, setting.n_sites
    lines = _Lines(np.empty(n_sites), np.empty(n_sites, np.int32), np.zeros(n_sites))
    for site in range(n_sites):
        lines.spins[site], lines.clusters[site] = 1 - 2 * bits[site], clusters[site]
    sums = np.zeros((integrals.fields.shape[1] + integrals.hops.shape[1], n_clusters, 2))
    spins = np.empty((len(probes.times), n_sites), np.int8)
    seen, done = np.empty((len(probes.times), n_sites), np.int32), 0
    for probe, stop in enumerate(probes.times):
        done = _follow(lines, changes, done, stop, integrals, setting, sums)
        for site in range(n_sites):
            spins[probe, site], seen[probe, site] = lines.spins[site], lines.clusters[site]
    _follow(lines, changes, done, 2.0, integrals, setting, sums)
    for site in range(n_sites):
        _integrate(lines, site, 1.0, integrals.fields, setting.margin, sums)
    for index in range(len(sums)):
        first, product, window = N_MOMENTS + PER_INTEGRAL * index, 0.0, 1 - 2 * setting.margin
        for cluster in range(n_clusters):
            product += sums[index, cluster, 0] * sums[index, cluster, 1]
        raw[first + 2] = product / window
        if fixed >= 0:
            raw[first], raw[first + 1] = sums[index, fixed, 0] / window, sums[index, fixed, 1]
    if len(probes.pairs):
        _correlate(spins, seen, n_clusters, fixed, probes, raw)


@in_place
def _follow(
    lines: _Lines,
    changes: Changes,
    index: int,
    stop: float,
    integrals: Integrals,
    setting: Setting,
    sums: Float[np.ndarray, "integrals clusters 2"],
) -> int:
    """Take the changes from this one up to a time, and return the next."""
    (fields, hops), (starts, sites), margin = integrals, setting.sites, setting.margin
    while index < len(changes.times) and changes.times[at(index)] < stop:
        now, group = changes.times[at(index)], at(changes.groups[at(index)])
        sign, cluster = 1.0 - 2 * changes.is_kink[at(index)], changes.firsts[at(index)]
        first, is_inside = at(sites[at(starts[group])]), (margin < now) & (now < 1 - margin)
        for axis in range(hops.shape[1]):
            step, row = hops[group, axis] * lines.spins[first] / 2, at(fields.shape[1] + axis)
            sums[row, at(lines.clusters[first]), 0] -= step * is_inside
            sums[row, at(lines.clusters[first]), 1] -= step
            sums[row, at(cluster), 0] += step * sign * is_inside
            sums[row, at(cluster), 1] += step * sign
        for item in range(starts[group], starts[group + at(1)]):
            site = at(sites[at(item)])
            _integrate(lines, site, now, fields, margin, sums)
            lines.spins[site] *= sign
            lines.clusters[site], cluster = cluster, changes.others[at(index)]
        index += 1
    return index


@in_place
def _integrate(
    lines: _Lines, site: Any, now: float, fields: np.ndarray, margin: float, sums: np.ndarray
) -> None:
    since, lines.since[site] = lines.since[site], now
    inside = max(min(now, 1 - margin) - max(since, margin), 0.0)
    for index in range(fields.shape[1]):
        value = fields[site, index] * lines.spins[site]
        sums[index, at(lines.clusters[site]), 0] += value * inside
        sums[index, at(lines.clusters[site]), 1] += value * (now - since)


@inner
def _correlate(
    spins: Int8[np.ndarray, "probes sites"],
    clusters: Int[np.ndarray, "probes sites"],
    n_clusters: int,
    fixed: int,
    probes: Probes,
    raw: np.ndarray,
) -> None:
    n_sites, share = spins.shape[1], 1 / probes.n_origins
    sizes = np.zeros(len(probes.classes), np.int64)
    for matrix, classes in enumerate(probes.classes):
        for own in classes:
            sizes[matrix] = max(sizes[matrix], own + 1)
    # A cluster's sums at the second probe lie in the row of its first site there.
    rows, sums = np.full(n_clusters, -1, np.int32), np.empty((n_sites, sizes.max()))
    for one, other, matrix, means, products in probes.pairs:
        pattern, classes, size = probes.patterns[matrix], probes.classes[matrix], sizes[matrix]
        for site in range(n_sites):
            cluster, value = at(clusters[other, site]), pattern[site] * spins[other, site]
            if rows[cluster] < 0:
                rows[cluster] = site
                for own in range(size):
                    sums[site, own] = 0.0
            sums[at(rows[cluster]), at(classes[site])] += value
            raw[means + classes[site]] += share / 2 * value * (clusters[other, site] == fixed)
        for site in range(n_sites):
            row, value = rows[at(clusters[one, site])], share * pattern[site] * spins[one, site]
            raw[means + classes[site]] += value / 2 * (clusters[one, site] == fixed)
            for own in range(size if row >= 0 else 0):
                raw[at(products + size * classes[site] + own)] += value * sums[at(row), own]
        for site in range(n_sites):
            rows[at(clusters[other, site])] = -1
