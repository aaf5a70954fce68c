"""Block Gibbs: each node, or each whole path, is drawn exactly given all other nodes.

A CPU runs through `tapes` of short rows, and an accelerator draws whole `colours` at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import Array
from stoqjax.machines.topology import Topology
from stoqjax.runtime.hardware import hardware
from stoqjax.sampling.kernels.dense_layout import LayerPlan
from stoqjax.sampling.kernels.gibbs.colour_layout import ColoursPlan, plan_colours
from stoqjax.sampling.kernels.gibbs.colours import Colours
from stoqjax.sampling.kernels.gibbs.factors import Views, conditional_tables, find_views
from stoqjax.sampling.kernels.gibbs.tape_layout import TapePlan, plan_tapes
from stoqjax.sampling.kernels.gibbs.tapes import Tape
from stoqjax.sampling.kernels.paths import Paths

__all__ = ["Colours", "SweepPlan", "Tape", "bind_sweep", "plan_sweep"]


class SweepPlan(NamedTuple):
    """`slots[node]` is the node's row in the state. Clamped nodes come first, and never move."""

    slots: np.ndarray
    n_slots: int
    n_clamped: int
    views: Views
    tapes: Sequence[TapePlan | ColoursPlan]
    layers: LayerPlan | None = None


def plan_sweep(
    topology: Topology, paths: Paths, clamped: np.ndarray, colours: np.ndarray | None = None
) -> SweepPlan:
    """Lay out a sweep. Clamped nodes must be paths of their own; `colours` has one per path."""
    path, position = paths.locate()
    free = np.ones(len(paths.lengths), bool)
    free[path[clamped]] = False
    views = find_views(topology, path, position, free)
    lay_out = plan_tapes if hardware().is_cpu else plan_colours
    slots, n_slots, tapes = lay_out(topology, paths, free, views, colours)
    return SweepPlan(slots, n_slots, len(clamped), views, tapes)


def bind_sweep(plan: SweepPlan, tables: tuple[Array, ...]) -> tuple[Tape | Colours, ...]:
    """Fill a plan with the tables of an HBM."""
    by_kind = {kind: conditional_tables(kind, views, tables) for kind, views in plan.views.items()}
    return tuple(tape.bind(by_kind) for tape in plan.tapes)
