"""The breakups and the ends, in the form that a card reads."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from stoqjax.arrays import Array
from stoqjax.qmc.world_lines.breakups import FIRST, SECOND, Breakups
from stoqjax.qmc.world_lines.ends import Ends
from stoqjax.runtime.ops import pad_rows


class Elements(NamedTuple):
    """The columns of `Breakups.elements`, and one more element, which places nothing.

    A cut has the ghost as its second node. Offers are drawn from an alias table whose length is a
    power of two. Chances are in units of 2**-31.
    """

    first: Int[Array, " elements"]
    second: Int[Array, " elements"]
    kinds: Int[Array, " elements"]
    group: Int[Array, " elements"]
    thresholds: UInt32[Array, " lots"]
    aliases: Int[Array, " lots"]
    first_choice: UInt32[Array, " groups"]
    n_offered: Int[Array, ""]
    n_cuts: Int[Array, ""]

    @classmethod
    def of(cls, breakups: Breakups, ghost: int) -> "Elements":
        from stoqjax.qmc.world_lines.host.paths import lottery

        table = np.append(breakups.elements, [[ghost, ghost, 0, 0]], axis=0).astype(np.int32)
        table[table[:, FIRST] == table[:, SECOND], SECOND] = ghost
        first, second, kinds, group = table.T.copy()
        rates = breakups.rates if len(breakups.rates) else np.ones(1)
        offers = lottery(pad_rows(rates, 1 << (len(rates) - 1).bit_length()))
        return cls(
            first,
            second,
            kinds,
            group,
            _whole(offers.thresholds),
            offers.aliases[:, 1],
            _whole(breakups.first_choice),
            np.array(len(breakups.rates), np.int32),
            np.array(breakups.n_cuts, np.int32),
        )


class Ties(NamedTuple):
    """Edges between `tips`, which are the nodes at time 0, and then those at time 1.

    The ties of one factor are cut together, with the chance in `looseness` that lies at their
    `offset` plus the state of the tips that they `read`.
    """

    tips: Int[Array, "ties 2"]
    reads: Int[Array, "ties arity"]
    offsets: Int[Array, " ties"]
    looseness: Float[Array, " entries"]
    is_shuffled: Bool[Array, ""]

    @classmethod
    def of(cls, ends: Ends, ghost: int, n_nodes: int) -> "Ties":
        """Entry 0 is for ties that always hold, and the ghost's bit pads what a factor reads."""
        factors, (starts, items) = ends.factors, ends.factors.nodes
        sizes, count = factors.nodes.sizes, len(factors.highest)
        owners = np.repeat(np.arange(count), sizes)
        tips = items + n_nodes * (2 * owners >= count)
        anchors = np.where(factors.is_even[owners], tips[starts[owners]], ghost)
        places = starts[1:, None] + np.arange(-sizes.max(initial=0), 0)[None]
        reads = np.where(places >= starts[:-1, None], tips[places], ghost)
        highest = np.repeat(factors.highest, np.diff(factors.offsets))
        is_lower = factors.values < highest
        gains = np.subtract(factors.values, highest, np.zeros(len(highest)), where=is_lower)
        kept, closed = tips != anchors, np.arange(ghost * ends.is_periodic)
        return cls(
            np.stack([np.r_[tips[kept], closed], np.r_[anchors[kept], n_nodes + closed]], axis=1),
            np.pad(reads[owners[kept]], ((0, len(closed)), (0, 0)), constant_values=ghost),
            pad_rows(1 + factors.offsets[owners[kept]], kept.sum() + len(closed)),
            np.append(0, np.exp(gains)),
            np.array(ends.is_shuffled),
        )

    def padded(self, others: "list[Ties]", ghost: int) -> "Ties":
        """In the shapes of the largest, so that all kinds of ends share their programs."""
        count, arity = np.max([ties.reads.shape for ties in others], axis=0)
        widths = (0, count - len(self.reads)), (arity - self.reads.shape[1], 0)
        return Ties(
            pad_rows(self.tips, count).astype(np.int32),
            np.pad(self.reads, widths, constant_values=ghost).astype(np.int32),
            pad_rows(self.offsets, count).astype(np.int32),
            pad_rows(self.looseness, max(len(ties.looseness) for ties in others)),
            self.is_shuffled,
        )


def _whole(chances: Float[np.ndarray, " chances"]) -> UInt32[np.ndarray, " chances"]:
    return np.rint(np.clip(chances, 0, 1) * 2**31).astype(np.uint32)
