"""The moves that one replica would take, with their tables for all copies, and their rhythm."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from stoqjax.qmc.world_lines.ends import Ends
from stoqjax.qmc.world_lines.factors import Factors, Rows
from stoqjax.qmc.world_lines.host.clusters import Clusters
from stoqjax.qmc.world_lines.host.moves import Moves, worms_of
from stoqjax.qmc.world_lines.host.neighbourhoods import Neighbourhoods
from stoqjax.qmc.world_lines.host.paths import lottery
from stoqjax.qmc.world_lines.host.readings import Setting
from stoqjax.qmc.world_lines.host.worms import Worms
from stoqjax.qmc.world_lines.replicas.copies import Copies
from stoqjax.qmc.world_lines.replicas.lines import Lines
from stoqjax.qmc.world_lines.replicas.plan import Replicas
from stoqjax.qmc.world_lines.replicas.seams import Seam
from stoqjax.qmc.world_lines.replicas.sweeps import WHOLE, WINDOW, Potential, Stage
from stoqjax.qmc.world_lines.replicas.symmetries import Symmetries, held, turning
from stoqjax.qmc.world_lines.replicas.windows import BRAS, KETS, OTHER_BRAS, OTHER_KETS, Window

# Passes over the region take about this share of a cluster move, and soon see nothing new in it.
_PASS_SHARE, _MOST_PASSES = 0.3, 8
# The window's time on each side of the seam is the geometric mean of the path's and this much over
# the typical frequency. Its repeats take so many times the work of the whole path's sweep.
_WINDOW_TIME, _WINDOW_WORK = 0.5, 1.5
_FEWEST_REPEATS = 3


class Rhythm(NamedTuple):
    """A copy spans `time`, and `events` are those of a rung's sweep with its `repeats`."""

    time: float
    stages: tuple[Stage, Stage]
    window: Window
    repeats: int
    events: float


class _Tables(NamedTuple):
    """Of the whole path, or of its window."""

    n_copies: int
    setting: Setting
    seam: Seam
    clusters: Clusters
    lines: Lines | None
    worms: Worms | None


class GluedMoves:
    """`tables` are the arguments of a sweep that do not depend on the time."""

    def __init__(
        self, replicas: Replicas, region: Int[np.ndarray, " region"], is_ordered: bool, count: int
    ) -> None:
        """`trial` has `count` states."""
        (plan, whole, window), trial = replicas, replicas.plan.trial(is_ordered, count)
        self._replicas, self._region, self.single = replicas, region, Moves.of(plan, trial)
        is_turning = is_ordered and plan.half is None and len(plan.permutations) > 1
        self.trial = trial = turning(plan, trial) if is_turning else trial
        nodes, no_pairs = whole.nodes(trial), np.empty((0, 2), int)
        ends = Ends(plan.beta is not None, trial.is_shuffled, whole.factors(trial))
        pairs = held(plan.model, nodes) if is_turning else no_pairs
        # Ends that are periodic and have no factors are left alone by every move.
        pinned = Ends(True, False, Factors.of([]))
        far = self._tables(whole, ends, nodes.size + 1, pairs, False)
        near = self._tables(window, pinned, window.model.n_sites + 1, no_pairs, True)
        self._parts, to_bras = (far, near), far.seam.to_bras
        lines = (far.lines, near.lines) if far.lines and near.lines else None
        worms = (far.worms, near.worms) if far.worms and near.worms else None
        probes = Factors.of([(p.sites + to_bras, np.asarray(p.values)) for p in plan.probes])
        symmetries = Symmetries.of(plan, whole, trial, is_turning)
        terms = Factors.of(whole.model.diagonal)
        potential = Potential(terms, Rows.of(terms.nodes.matrix(whole.model.n_sites).T))
        self.tables = lines, worms, symmetries, potential, probes
        self._numbers = _renumberings(replicas)

    def _tables(
        self, copies: Copies, ends: Ends, n_nodes: int, pairs: np.ndarray, is_pinned: bool
    ) -> _Tables:
        model, breakups, single, region = copies.model, copies.breakups, self.single, self._region
        setting = single.setting._replace(
            n_sites=model.n_sites,
            sites=model.groups.sites,
            ends=ends,
            keeps_ones=single.setting.keeps_ones and not is_pinned,
        )
        n_sites, lines = copies.single.n_sites, None
        is_inside = np.isin(np.arange(n_sites), region)
        seam = Seam(n_sites, model.n_sites - 2 * n_sites, region, is_inside, pairs)
        if single.lines:
            tables = Neighbourhoods.of(model, ends, n_nodes, [])
            # Every site of the region is updated, since the tallies must weigh them alike.
            is_updated = np.isin(copies.groups[0], np.append(tables.updated, region))
            hidden = tables.updated[(tables.updated >= copies.groups.size) & (not len(pairs))]
            lines = Lines(tables, copies.groups.T[is_updated].copy(), hidden, is_pinned)
        worms = single.worms and worms_of(model, breakups, ends, n_nodes, single.worms.sightings)
        clusters = Clusters(breakups, lottery(breakups.rates), breakups.widest)
        return _Tables(copies.count, setting, seam, clusters, lines, worms)

    def at(self, time: float) -> Rhythm:
        plan = self._replicas.plan
        near = math.sqrt(_WINDOW_TIME / plan.model.frequency * time / 2)
        own = time if plan.beta else time / 2
        (whole, events), (window, near_events) = self._stage(WHOLE, own), self._stage(WINDOW, near)
        repeats, share = round(_WINDOW_WORK * events / near_events), near / own
        repeats *= repeats >= _FEWEST_REPEATS and share < 0.4
        spans = np.empty((4, 2))
        spans[KETS], spans[BRAS] = (1 - share, 1), (0, share)
        spans[OTHER_KETS], spans[OTHER_BRAS] = (share if plan.beta else 0, 1 - share), (share, 1)
        cut = Window(spans, *self._numbers)
        return Rhythm(own, (whole, window), cut, repeats, events + repeats * near_events)

    def hot_events(self, times: np.ndarray) -> float:
        return sum(self._stage(WHOLE, time)[1] for time in times)

    def _stage(self, index: int, time: float) -> tuple[Stage, float]:
        """With the events of its sweep. Without lines, only clusters redraw the gluing."""
        count, setting, seam, clusters, _, _ = self._parts[index]
        single, size = self.single, len(self._region)
        of_clusters, of_pass = count * single.of_clusters(time), 2 * size * (2 + math.log2(size))
        period, passes = 1, int(np.clip(_PASS_SHARE * of_clusters / of_pass, 1, _MOST_PASSES))
        if single.lines:
            period, passes = single.cluster_period(time), 1
        events = (of_clusters + passes * of_pass) / period + count * single.of_others(time)
        return Stage(setting, seam, clusters, period, passes), events


def _renumberings(replicas: Replicas) -> tuple[np.ndarray, np.ndarray]:
    """A window's `inward` and `outward` numbers."""
    whole, window = replicas.whole.groups, replicas.window.groups
    inward, outward = np.full((2, 4, window.size), -1, np.int32)
    for part, old, new in (
        (KETS, whole[:2], window[:2]),
        (BRAS, whole[-2:], window[2:]),
        (OTHER_KETS, whole[:2], whole[:2]),
        (OTHER_BRAS, whole[2:], whole[2:]),
    ):
        inward[part, old], outward[part, new] = new, old
    return inward, outward
