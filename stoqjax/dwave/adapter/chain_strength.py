"""A chain strength that suits the temperature.

Discarding broken reads is exact at any strength, and a real device freezes strong chains early.
So the aim is the weakest chains that leave most reads whole.
"""

import math

import numpy as np

from stoqjax.dwave.adapter.layout import Layout
from stoqjax.dwave.reads.energies import coupling_spreads
from stoqjax.machines import Ising

# Breaks a read, aimed at and tolerated.
_AIM, _TOLERATED = 0.1, 0.25
_MOST_ADDED = 4.0


class ChainStrength:
    """In units of the temperature, a bond of strength K breaks with odds `exp(-2K)` or so."""

    def __init__(self, layout: Layout) -> None:
        self._bonds = layout.lengths.reshape(layout.copies, -1).mean(axis=0) - 1
        self._added = 0.0

    def thermal(self, ising: Ising) -> float:
        if not self._bonds.any():
            return 0.0
        # Neighbours pull the two sides of a bond apart, by about this much.
        spreads = coupling_spreads(ising)[self._bonds > 0]
        pulls = np.minimum(spreads**2 / 4, spreads / 2) + np.log(self._bonds[self._bonds > 0])
        return (float(np.logaddexp.reduce(pulls)) - math.log(_AIM)) / 2 + self._added

    def adapt(self, intact: np.ndarray) -> None:
        """Strengthen the chains if too many of these reads broke."""
        breaks = -math.log((intact.sum() + 1) / (intact.size + 1))
        if breaks > _TOLERATED and intact.size >= 20:
            self._added = min(self._added + math.log(breaks / _AIM) / 2, _MOST_ADDED)
