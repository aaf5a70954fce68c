"""The raw averages of responses: sums along a path, kept apart by cluster."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int8

from stoqjax.qmc.world_lines.breakups import FIRST, GROUP, JOINS, SECOND
from stoqjax.qmc.world_lines.host.paths import FIRST_BIT, KINK, SECOND_BIT, Graphs, Path, at
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.plan import Plan
from stoqjax.qmc.world_lines.responses import N_MOMENTS, PER_INTEGRAL, Integrals, Probes
from stoqjax.runtime.sequential import in_place, inner


def _signs() -> Float[np.ndarray, "kinds 4"]:
    """The spin that leaves less the one that enters: of either site, below and above a graph."""
    kinds = np.arange(2 * SECOND_BIT)
    first, second, turn = (
        np.where(kinds & bit, -1.0, 1.0) for bit in (FIRST_BIT, SECOND_BIT, KINK)
    )
    others = np.where(kinds & JOINS, [second, -second * turn], [-second * turn, second])
    return np.stack([first, others[0], -first * turn, others[1]], axis=1)


_SIGNS = _signs()


class Tallies(NamedTuple):
    """`weights` are each integral's on the two sites of an element.

    One that `is_conserved` is changed by no graph.
    """

    integrals: Integrals
    probes: Probes
    weights: Float[np.ndarray, "integrals elements 2"]
    is_conserved: Bool[np.ndarray, " integrals"]

    @classmethod
    def of(cls, plan: Plan, probes: Probes) -> "Tallies | None":
        (fields, hops), model = plan.responses.integrals, plan.model
        if not (plan.responses.integrals.size or len(probes.pairs)):
            return None
        first, second, group = plan.breakups.elements[:, [FIRST, SECOND, GROUP]].T
        on_sites = np.pad(fields, ((0, 1), (0, 0))).T
        on_groups = np.pad(hops, ((0, 1), (0, 0))).T.take(group, axis=1, mode="wrap") / 2
        weights = np.concatenate(
            [
                np.stack([on_sites[:, first], on_sites[:, second] * (first != second)], axis=2),
                np.stack([on_groups, 0 * on_groups], axis=2),
            ]
        )
        is_conserved = np.array([*map(model.conserves, fields.T)] + [False] * hops.shape[1], bool)
        return cls(plan.responses.integrals, probes, np.ascontiguousarray(weights), is_conserved)


@inner
def tally_clusters(
    graphs: Graphs,
    n_graphs: int,
    last_bits: Int8[np.ndarray, " nodes"],
    last_pieces: Int[np.ndarray, " nodes"],
    clusters: Int[np.ndarray, " pieces"],
    fixed: int,
    tallies: Tallies,
    margin: float,
    raw: Float[np.ndarray, " raw"],
) -> None:
    """Integrals by parts: the value at the end, plus each change times its time.

    Cluster `fixed` cannot flip, unless it is -1.
    """
    fields = tallies.integrals.fields
    for index, weights in enumerate(tallies.weights):
        whole, is_field = np.zeros(len(clusters)), index < fields.shape[1]
        count = 0 if tallies.is_conserved[index] else n_graphs
        for site in range(len(fields) * is_field):
            value = fields[site, index] * (1 - 2 * last_bits[site])
            whole[at(clusters[at(last_pieces[site])])] += value
        inside = whole.copy() if margin else whole
        _add_changes(graphs, count, clusters, weights, is_field, 0.0, whole)
        if margin:
            _add_changes(graphs, count, clusters, weights, is_field, margin, inside)
        first, even, odd = N_MOMENTS + PER_INTEGRAL * index, 0.0, 0.0
        for cluster in range(1, len(whole), 2):
            even += inside[cluster - 1] * whole[cluster - 1]
            odd += inside[cluster] * whole[cluster]
        raw[first + 2] = even + odd + inside[-1] * whole[-1] * (len(whole) & 1)
        if fixed >= 0:
            raw[first], raw[first + 1] = inside[fixed], whole[fixed]


@in_place
def _add_changes(
    graphs: Graphs,
    count: int,
    clusters: Int[np.ndarray, " pieces"],
    weights: Float[np.ndarray, "elements 2"],
    is_field: bool,
    margin: float,
    sums: Float[np.ndarray, " pieces"],
) -> None:
    for index in range(count):
        element, kind = at(graphs.elements[index]), at(graphs.kinds[index])
        share = _share(graphs.times[index], is_field, margin)
        first, second = share * weights[element, 0], share * weights[element, 1]
        below, above = at(clusters[at(graphs.below[index])]), at(clusters[at(graphs.above[index])])
        sums[below] += first * _SIGNS[kind, 0] + second * _SIGNS[kind, 1]
        sums[above] += first * _SIGNS[kind, 2] + second * _SIGNS[kind, 3]


@in_place
def _share(time: float, is_field: bool, margin: float) -> float:
    """For a field, the part of the window before this time. For a hop, its weight in the window."""
    scale = 1 / (1 - 2 * margin)
    if is_field:
        return min(max((time - margin) * scale, 0.0), 1.0)
    return scale * ((margin <= time) & (time <= 1 - margin))


@inner
def tally_path(
    path: Path, slices: np.ndarray, tallies: Tallies, setting: Setting, raw: np.ndarray
) -> None:
    """The whole path as one cluster."""
    pieces, fixed = np.zeros(slices.shape, np.int32), -1 if setting.is_even else 0
    correlate(slices, pieces, pieces[0], fixed, tallies.probes, raw)
    (fields, hops), (starts, sites) = tallies.integrals, setting.sites
    for index in range(len(tallies.weights)):
        bits, inside, whole, is_field = path.bits.copy(), 0.0, 0.0, index < fields.shape[1]
        for kink, group in enumerate(path.groups):
            step = 0.0
            for site in sites[starts[group] : starts[group + 1]]:
                if is_field:
                    step += fields[site, index] * (2 - 4 * bits[site])
                else:  # The two bits differ, so the later one tells the direction.
                    step = hops[group, index - fields.shape[1]] * (1 - 2 * bits[site])
                bits[site] ^= 1
            inside += step * _share(path.times[kink], is_field, setting.margin)
            whole += step * _share(path.times[kink], is_field, 0.0)
        for site in range(len(fields) * is_field):
            value = fields[site, index] * (1 - 2 * bits[site])
            inside, whole = inside + value, whole + value
        first = N_MOMENTS + PER_INTEGRAL * index
        raw[first + 2] = inside * whole
        if not setting.is_even:
            raw[first], raw[first + 1] = inside, whole


@inner
def correlate(
    bits: Int8[np.ndarray, "slices sites"],
    pieces: Int[np.ndarray, "slices sites"],
    clusters: Int[np.ndarray, " pieces"],
    fixed: int,
    probes: Probes,
    raw: Float[np.ndarray, " raw"],
) -> None:
    n_sites, share, widest = bits.shape[1], 1 / probes.n_origins, 0
    for pair in range(len(probes.pairs)):
        widest = max(widest, probes.pairs[pair, -1])
    # A cluster's sums on the second slice lie in the row of its first site there.
    rows, sums = np.full(len(clusters) * (widest > 0), -1, np.int32), np.empty((n_sites, widest))
    for one, other, matrix, means, products, size in probes.pairs:
        pattern, classes = probes.patterns[matrix], probes.classes[matrix]
        for site in range(n_sites):
            cluster = clusters[at(pieces[other, site])]
            value = pattern[site] * (1 - 2 * bits[other, site])
            if rows[at(cluster)] < 0:
                rows[at(cluster)] = site
                for own in range(size):
                    sums[site, own] = 0.0
            sums[at(rows[at(cluster)]), at(classes[site])] += value
            raw[at(means + classes[site])] += share / 2 * value * (cluster == fixed)
        for site in range(n_sites):
            cluster = clusters[at(pieces[one, site])]
            row, value = rows[at(cluster)], share * pattern[site] * (1 - 2 * bits[one, site])
            raw[at(means + classes[site])] += value / 2 * (cluster == fixed)
            for own in range(size if row >= 0 else 0):
                raw[at(products + size * classes[site] + own)] += value * sums[at(row), own]
        for site in range(n_sites):
            rows[at(clusters[at(pieces[other, site])])] = -1
