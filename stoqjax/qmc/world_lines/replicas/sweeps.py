"""Sweeps of one chain of replicas: each move in turn, on each rung of a ladder of chances."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.clusters import Clusters
from stoqjax.qmc.world_lines.host.paths import Path, value_of
from stoqjax.qmc.world_lines.host.patterns import fall
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.host.sweeps import Ladder, packed
from stoqjax.qmc.world_lines.host.worms import Worms, worm_moves
from stoqjax.qmc.world_lines.replicas.clusters import anchored, followed, glued_cluster_move
from stoqjax.qmc.world_lines.replicas.lines import Lines, glued_line_moves
from stoqjax.qmc.world_lines.replicas.seams import Gluing, Seam, bra_of, glue, last_bits_of
from stoqjax.qmc.world_lines.replicas.symmetries import Symmetries, turned
from stoqjax.qmc.world_lines.replicas.windows import (
    BRAS,
    OTHER_KETS,
    Window,
    far_bits_of,
    spliced,
    split,
)
from stoqjax.runtime.sequential import Counter, compiled, inner, uniform

WHOLE, WINDOW = 0, 1


class Stage(NamedTuple):
    """The whole path or its window.

    Clusters move in every `cluster_period`-th sweep, with so many `passes` over the region.
    """

    setting: Setting
    seam: Seam
    clusters: Clusters
    cluster_period: int
    passes: int


class Schedule(NamedTuple):
    """Sweeps are numbered from `first`, and `size` of them share a bin, of which `done` are past.

    Each has so many `repeats` in the window, whose far ends are tied if clusters suffice. Each rung
    has its chance and its time. The first `n_hot` have shorter times, and only help the others mix.
    """

    first: int
    sweeps: int
    size: int
    done: int
    repeats: int
    has_labels: bool
    n_hot: int
    chances: Float[np.ndarray, " rungs"]
    times: Float[np.ndarray, " rungs"]


class Potential(NamedTuple):
    """The diagonal terms of the whole path, and those on each site."""

    terms: Factors
    terms_of: Rows


@compiled
def sweep(
    ladder: Ladder,
    schedule: Schedule,
    stages: tuple[Stage, Stage],
    window: Window,
    lines: tuple[Lines, Lines] | None,
    worms: tuple[Worms, Worms] | None,
    symmetries: Symmetries,
    potential: Potential,
    probes: Factors,
    totals: Float[np.ndarray, "bins quantities"],
) -> Ladder:
    """`totals` add up the tallies, and then each probe at the least and at the greatest chance.

    Moves whose tables are None are not compiled.
    """
    rng, history, starts = ladder.rng.copy(), ladder.worm_history.copy(), ladder.starts
    paths = [
        Path(ladder.bits[rung], ladder.times[starts[rung] : end], ladder.groups[starts[rung] : end])
        for rung, end in enumerate(starts[1:])
    ]
    setting, seam, clusters, _, _ = stages[WHOLE]
    crossed, unread = np.zeros((len(paths), seam.n_sites + 1), np.int64), totals[0].copy()
    for rung, path in enumerate(paths):
        gluing = Gluing(schedule.chances[rung], crossed[rung], unread)
        glue(rng, seam, gluing, path.bits, last_bits_of(path, setting.sites))
    pins = np.full(4 * seam.n_sites, 4 * seam.n_sites, np.int32)
    for number in range(schedule.sweeps):
        step, row = schedule.first + number + 1, (schedule.done + number) // schedule.size
        for rung, path in enumerate(paths):
            is_hot, time = rung < schedule.n_hot, schedule.times[rung]
            gluing = Gluing(
                schedule.chances[rung], crossed[rung], unread if is_hot else totals[row]
            )
            repeats, own = 0 if is_hot else schedule.repeats, history[2 * rung : 2 * rung + 2]
            if len(symmetries.nodes) and not gluing.crossed[-1]:
                path = turned(rng, path, symmetries)
            if not (repeats and schedule.has_labels):
                steps = range(step, step + 1)
                path = _moved(rng, path, time, steps, stages, lines, worms, gluing, own, pins[:0])
            if repeats:
                (near, rest), anchors = split(path, window, setting, seam), pins
                if schedule.has_labels:  # The rest's clusters stand in for the whole path's move.
                    low, high = window.spans[OTHER_KETS]
                    forest, anchors = anchored(
                        rng, rest, time * (high - low), clusters, setting, seam
                    )
                time, steps = (
                    time * window.spans[BRAS, 1],
                    range(step * repeats, (step + 1) * repeats),
                )
                near = _moved(rng, near, time, steps, stages, lines, worms, gluing, own, anchors)
                if schedule.has_labels:
                    far_bits = far_bits_of(near, stages[WINDOW].setting)
                    rest = followed(rng, rest, forest, clusters, setting, seam, far_bits)
                path = spliced(near, rest, window, seam)
            paths[rung] = path
        for probe in range(len(probes.highest)):
            column = 2 * (len(seam.region) + probe)
            totals[row, column] += value_of(probes, probe, paths[schedule.n_hot].bits)
            totals[row, column + 1] += value_of(probes, probe, paths[-1].bits)
        for low in range(step % 2, len(paths) - 1, 2):
            one, other = paths[low], paths[low + 1]
            if _swaps(rng, one, other, low, crossed, schedule, potential, setting.sites):
                paths[low], paths[low + 1] = other, one
    return packed(rng, paths, history)


@inner
def _moved(
    rng: Counter,
    path: Path,
    time: float,
    steps: range,
    stages: tuple[Stage, Stage],
    lines: tuple[Lines, Lines] | None,
    worms: tuple[Worms, Worms] | None,
    gluing: Gluing,
    history: Float[np.ndarray, "stages history"],
    anchors: Int[np.ndarray, " window_nodes"],
) -> Path:
    """Each move in turn, in the window if there are anchors."""
    index = WINDOW if len(anchors) else WHOLE
    (setting, seam, clusters, period, passes), by_clusters = stages[index], gluing
    if lines is not None:  # Clusters are then mostly frozen, and their tallies would add noise.
        by_clusters = Gluing(gluing.chance, gluing.crossed, gluing.tallies.copy())
    for step in steps:
        if step % period == 0:
            path = glued_cluster_move(
                rng, path, time, clusters, setting, seam, by_clusters, passes, anchors
            )
        if worms is not None:
            own = history[index]
            path = _glued_worm_moves(rng, path, time, worms[index], setting, seam, gluing, own)
        if lines is not None:
            path = glued_line_moves(rng, path, time, lines[index], setting, seam, gluing)
    return path


@inner
def _glued_worm_moves(
    rng: Counter,
    path: Path,
    time: float,
    worms: Worms,
    setting: Setting,
    seam: Seam,
    gluing: Gluing,
    history: Float[np.ndarray, " history"],
) -> Path:
    """Worms keep the number of ones in all, so a trade between copies is rejected here."""
    onward, n_sites = np.full(worms.onward.shape, -1, np.int32), seam.n_sites
    for site in range(n_sites):
        for replica in range(2):
            ket, bra = site + replica * n_sites, bra_of(seam, site, replica, gluing.crossed[site])
            onward[0, bra], onward[1, ket] = ket, bra
    glued = Worms(worms.weights, worms.hoppers, worms.ends_of, onward, worms.sightings)
    moved = worm_moves(rng, path, time, glued, setting, history, np.empty(0))[0]
    traded = 0
    for site in range(setting.n_sites * setting.keeps_ones):
        if traded and site % n_sites == 0:
            return path
        traded += moved.bits[site] - path.bits[site]
    return moved


@inner
def _swaps(
    rng: Counter,
    one: Path,
    other: Path,
    low: int,
    crossed: Int[np.ndarray, "rungs sites+1"],
    schedule: Schedule,
    potential: Potential,
    sites: Rows,
) -> bool:
    """Whether the paths of rung `low` and the next trade places. If so, their gluings have."""
    (chance, next_chance), (time, next_time) = (
        schedule.chances[low : low + 2],
        schedule.times[low : low + 2],
    )
    odds = next_chance * (1 - chance) / (chance * (1 - next_chance))
    gain = (crossed[low, -1] - crossed[low + 1, -1]) * np.log(odds)
    if time != next_time:
        excess = _mean_energy(one, potential, sites) - _mean_energy(other, potential, sites)
        gain += (len(one.times) - len(other.times)) * np.log(next_time / time)
        gain -= excess * (next_time - time)
    is_accepted = np.log(uniform(rng)) < gain
    for site in range(crossed.shape[1] * is_accepted):
        crossed[low, site], crossed[low + 1, site] = crossed[low + 1, site], crossed[low, site]
    return is_accepted


@inner
def _mean_energy(path: Path, potential: Potential, sites: Rows) -> float:
    bits, energy = path.bits.copy(), 0.0
    for term in range(len(potential.terms.highest)):
        energy += value_of(potential.terms, term, bits)
    for kink, group in enumerate(path.groups):
        for item in range(sites.starts[group], sites.starts[group + 1]):
            change = fall(potential.terms, potential.terms_of, sites.items[item], bits)
            energy -= change * (1 - path.times[kink])
    return energy
