"""Sweeps of one chain: each move in turn, on each rung of a ladder of total times."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.qmc.world_lines.derivatives import Integrated
from stoqjax.qmc.world_lines.estimators import Snapshots
from stoqjax.qmc.world_lines.host.clusters import Clusters, cluster_move
from stoqjax.qmc.world_lines.host.insertions import Insertions, add_insertions
from stoqjax.qmc.world_lines.host.integrands import integrate
from stoqjax.qmc.world_lines.host.kinks import by_group, by_time
from stoqjax.qmc.world_lines.host.lines import line_moves
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.paths import Path, bits_at
from stoqjax.qmc.world_lines.host.readings import Reading, Setting
from stoqjax.qmc.world_lines.host.tallies import Tallies, tally_path
from stoqjax.qmc.world_lines.host.worms import Worms, worm_moves
from stoqjax.runtime.sequential import Counter, compiled, in_place, inner, uniform


class Ladder(NamedTuple):
    """The path on rung r has the kinks from `starts[r]` on. Rung 0 is the one that is measured."""

    rng: Counter
    bits: Int8[np.ndarray, "rungs nodes"]
    starts: Int[np.ndarray, " rungs+1"]
    times: Float[np.ndarray, " kinks"]
    groups: Int[np.ndarray, " kinks"]
    worm_history: Float[np.ndarray, "rungs history"]


class Schedule(NamedTuple):
    """Sweeps are numbered from `first`, and every `stride`-th is recorded.

    Beside other moves, clusters move in every `cluster_period`-th sweep.
    """

    first: int
    sweeps: int
    stride: int
    cluster_period: int
    total_times: Float[np.ndarray, " rungs"]


@compiled
def sweep(
    ladder: Ladder,
    schedule: Schedule,
    setting: Setting,
    clusters: Clusters,
    lines: Neighbourhoods | None,
    insertions: Insertions | None,
    worms: Worms | None,
    tallies: Tallies | None,
    records: Snapshots,
    integrated: Integrated | None,
) -> Ladder:
    """Moves whose tables are None are not compiled. `records` must start as zeros."""
    rng, history, starts = ladder.rng.copy(), ladder.worm_history.copy(), ladder.starts
    paths = [
        Path(ladder.bits[rung], ladder.times[starts[rung] : end], ladder.groups[starts[rung] : end])
        for rung, end in enumerate(starts[1:])
    ]
    readings = [Reading(0.0, 0, (0.0, 0.0, 0.0)) for _ in paths]
    for number in range(schedule.sweeps):
        step = schedule.first + number + 1
        row, is_due = number // schedule.stride, (number + 1) % schedule.stride == 0
        for rung, time in enumerate(schedule.total_times):
            path, is_read = paths[rung], rung == 0 and is_due
            place = row * is_read
            bits: Any = records.bits[place]
            labels: Any = records.labels[place]
            found: Any = records.found[place, : records.found.shape[1] * is_read]
            raw: Any = records.raw[place]
            if step % schedule.cluster_period == 0:
                wanted = len(labels) * is_read
                path, readings[rung] = cluster_move(
                    rng, path, time, clusters, setting, bits[:wanted], labels[:wanted], tallies, raw
                )
            if worms is not None:
                path, readings[rung] = worm_moves(
                    rng, path, time, worms, setting, history[rung], found
                )
            if lines is not None:
                kinks = by_group(path, lines, time)
                readings[rung] = line_moves(rng, kinks, lines, setting, time)
                path = by_time(kinks)
                if insertions is not None:  # noqa: SIM102
                    if is_read:
                        add_insertions(rng, kinks, lines, setting, time, insertions, found)
            if is_read:
                _record(rng, path, readings[rung], time, setting, records, row)
            if tallies is not None:  # noqa: SIM102
                if is_read and not len(labels):
                    tally_path(path, bits, tallies, setting, raw)
            if integrated is not None:  # noqa: SIM102
                if is_read:
                    integrate(rng, path, time, setting, integrated, row)
            paths[rung] = path
        for rung in range(step % 2, len(paths) - 1, 2):
            times = schedule.total_times
            if _swaps(rng, readings[rung], readings[rung + 1], times[rung], times[rung + 1]):
                paths[rung], paths[rung + 1] = paths[rung + 1], paths[rung]
    return packed(rng, paths, history)


@inner
def _record(
    rng: Counter,
    path: Path,
    reading: Reading,
    time: float,
    setting: Setting,
    records: Snapshots,
    row: int,
) -> None:
    records.energy[row] = reading.potential - reading.events / time
    if records.raw.shape[1]:
        records.raw[row, 0] = records.energy[row]
        records.raw[row, 1] = records.energy[row] ** 2 - reading.events / time**2
    for index, noise in enumerate(reading.noises):
        records.noises[row, index] = noise
    if not records.labels.shape[1]:
        bits = bits_at(path, setting.sites, setting.slice_times)
        turned = setting.is_even and uniform(rng) < 0.5
        for index in range(len(bits)):
            for site in range(setting.n_sites):
                records.bits[row, index, site] = bits[index, site] ^ turned
    if records.kinks.shape[1]:
        for kink, now in enumerate(path.times):
            records.kinks[row, path.groups[kink]] += setting.margin < now < 1 - setting.margin


@in_place
def _swaps(rng: Counter, one: Reading, other: Reading, time: float, other_time: float) -> bool:
    gain = (one.events - other.events) * np.log(other_time / time)
    return np.log(uniform(rng)) < gain - (one.potential - other.potential) * (other_time - time)


@inner
def packed(rng: Counter, paths: list[Path], history: np.ndarray) -> Ladder:
    starts = np.zeros(len(paths) + 1, np.int64)
    for rung, path in enumerate(paths):
        starts[rung + 1] = starts[rung] + len(path.times)
    bits = np.empty((len(paths), len(paths[0].bits)), np.int8)
    times, groups = np.empty(starts[-1]), np.empty(starts[-1], np.int32)
    for rung, path in enumerate(paths):
        for node, bit in enumerate(path.bits):
            bits[rung, node] = bit
        for kink, now in enumerate(path.times):
            times[starts[rung] + kink], groups[starts[rung] + kink] = now, path.groups[kink]
    return Ladder(rng, bits, starts, times, groups, history)
