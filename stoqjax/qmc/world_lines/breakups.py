"""Each term as a sum of graphs, which tie pieces of world lines into clusters and loops.

This is the decomposition of Kawashima and Gubernatis (1995) in continuous time, with Rieger and
Kawashima's cuts for single flips. What has no graph is frozen to a ghost, which never flips.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.qmc.world_lines.factors import ROUNDING, Factors, Rows
from stoqjax.qmc.world_lines.model import Model

# A graph that `JOINS` ties the two lines below it, and one that `OPENS` starts a new piece on
# both. One that does not open swaps them. A cut is a horizontal graph on one line.
PLACED, JOINS, OPENS, WIDE = 1, 2, 4, 8
CROSS, FREEZE, HORIZONTAL = PLACED, PLACED | JOINS, PLACED | JOINS | OPENS
# The columns of `Breakups.elements`.
FIRST, SECOND, KINDS, GROUP = range(4)


class Breakups(NamedTuple):
    """An element has two nodes, a graph for each value of their bits, and the group that it flips.

    Byte `2 * first + second` of KINDS is the graph, or 0 where none may be placed. The first
    elements are offered at `rates`, and the first `n_cuts` of those are cuts. Then come two for a
    kink of each group, of which it takes the first with the chance `first_choice`. Last, one for
    each site freezes it to the ghost.

    A WIDE element freezes all nodes of a `wide` term, whose number stands in GROUP, or of a
    group's `support`. The energy is `level` less the graphs per unit of time, bar the offered cuts.
    """

    elements: Int[np.ndarray, "elements 4"]
    rates: Float[np.ndarray, " offered"]
    n_cuts: int
    first_choice: Float[np.ndarray, " groups"]
    wide: Factors
    support: Rows
    level: float

    @classmethod
    def of(cls, model: Model) -> "Breakups":
        bonds, groups, ghost = model.bonds, model.groups, model.n_sites
        sites, (first, second) = np.arange(ghost), bonds.pairs.T
        pairing, hopping = bonds.amplitudes.T
        # Flips take up as much of the coupling as they can, and the rest freezes.
        gap, room = 2 * bonds.couplings, pairing + hopping
        taken = np.where(np.abs(gap) < (1 - ROUNDING) * room, gap, np.sign(gap) * room)
        share = (1 + taken / np.where(room > 0, room, 1)) / 2
        rest = (gap - taken) * (np.abs(gap - taken) > ROUNDING * room)

        def on_pairs(parallel: int, opposite: int) -> np.ndarray:
            return _elements(first, second, [parallel, opposite, opposite, parallel], bonds.groups)

        wide = Factors.of(model.wide)
        parallel = [
            (on_pairs(CROSS, 0), hopping * (1 - share)),
            (on_pairs(HORIZONTAL, 0), pairing * (1 - share)),
            (on_pairs(FREEZE, 0), np.maximum(-rest, 0)),
        ]
        offered = [
            (_elements(sites, sites, [HORIZONTAL] * 4, sites), groups.amplitudes[:ghost, 0]),
            *parallel,
            (on_pairs(0, HORIZONTAL), hopping * share),
            (on_pairs(0, CROSS), pairing * share),
            (on_pairs(0, FREEZE), np.maximum(rest, 0)),
            (_elements(sites, ghost, [FREEZE, 0, 0, 0], -1), np.maximum(-2 * bonds.fields, 0)),
            (_elements(sites, ghost, [0, 0, FREEZE, 0], -1), np.maximum(2 * bonds.fields, 0)),
            (_elements(ghost, ghost, [WIDE] * 4, np.arange(len(wide.highest))), wide.highest),
        ]
        elements, rates = (np.concatenate(column) for column in zip(*offered, strict=True))
        first_choice = np.ones(len(groups.highest))
        first_choice[bonds.groups[bonds.flips]] = share[bonds.flips]
        level = bonds.level + bonds.couplings.sum() + sum(rate.sum() for _, rate in parallel)
        pins = _elements(sites, ghost, [FREEZE] * 4, -1)
        return cls(
            np.concatenate([elements[rates > 0], _kink_elements(model), pins]),
            rates[rates > 0],
            int(np.count_nonzero(offered[0][1])),
            first_choice,
            wide,
            model.support,
            float(level + np.abs(bonds.fields).sum() + wide.highest.sum()),
        )

    @property
    def widest(self) -> int:
        """The most graphs that one event places."""
        kinds = self.elements[len(self.rates) :: 2][: len(self.first_choice), KINDS]
        sizes = np.append(self.wide.nodes.sizes, self.support.sizes[kinds & WIDE > 0])
        return 1 + int(sizes.max(initial=0))

    @property
    def makes_loops(self) -> bool:
        """Whether every graph leaves each piece of a world line with two neighbours."""
        offered = self.elements[: len(self.rates)]
        kinds = np.ascontiguousarray(offered[:, KINDS]).view(np.uint8)
        return not self.n_cuts and bool(np.isin(kinds, (0, CROSS, HORIZONTAL)).all())


def _kink_elements(model: Model) -> Int[np.ndarray, "elements 4"]:
    groups, ghost = model.groups, model.n_sites
    starts, items = groups.sites
    first, second, numbers = items[starts[:-1]], items[starts[1:] - 1], np.arange(len(starts) - 1)
    choices = np.stack(
        [
            _elements(first, second, [CROSS, HORIZONTAL, HORIZONTAL, CROSS], numbers),
            _elements(first, second, [HORIZONTAL, CROSS, CROSS, HORIZONTAL], numbers),
        ]
    )
    choices[0, :ghost] = choices[1, :ghost]
    choices[:, ~groups.is_simple] = _elements(ghost, ghost, [WIDE] * 4, numbers)[~groups.is_simple]
    return choices.swapaxes(0, 1).reshape(-1, 4)


def _elements(
    first: np.ndarray | int, second: np.ndarray | int, kinds: list[int], group: np.ndarray | int
) -> Int[np.ndarray, "elements 4"]:
    packed = sum(kind << 8 * state for state, kind in enumerate(kinds))
    return np.stack(np.broadcast_arrays(first, second, packed, group), axis=1).astype(np.int32)
