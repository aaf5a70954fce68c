"""Values and errors at zero discarded weight, from the two largest bonds that were tried."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, " entries"]

# Before a second bond is known: the energy lies two or three times truncation's cost too high.
_LOSSES = 2.5
# Less progress than this between two bonds is noise, and must not stretch the extrapolation.
_WORST_RATIO = 0.8
# A gap this far below the largest coupling comes from a weak link.
_WEAK, _SLACK = 1e-2, 3
# One this small can be that of clusters far apart.
_FAR = 1e-3


class Rung(NamedTuple):
    """A state after its sweeps at one bond. The last sweep gave `discarded` and `loss`.

    `remainder` is what further sweeps might take off the energy. `worst` is the most that any of
    the sweeps discarded.
    """

    bond: int
    energy: float
    discarded: float
    loss: float
    remainder: float
    worst: float


def remainder(energies: Sequence[float]) -> float:
    """The rest of a geometric series of gains, which is taken to fall no faster than by thirds."""
    gains = np.abs(np.diff(energies[-3:]))
    ratio = np.clip(gains[-1] / (gains[0] + 1e-300) if len(gains) > 1 else 0.5, 1 / 3, 0.9)
    return float(gains[-1] * ratio / (1 - ratio))


def energy(rungs: Sequence[Rung]) -> tuple[float, float]:
    """The energy is linear in the discarded weight. Its error is a third of the extrapolation."""
    last = rungs[-1]
    if len(rungs) < 2:
        return last.energy - _LOSSES * last.loss, _LOSSES * last.loss + last.remainder
    ratio = _ratio(rungs)
    drop = max(rungs[-2].energy - last.energy, 0) * ratio / (1 - ratio)
    # A gain that truncation's cost cannot explain was a rearrangement, and will not come again.
    return last.energy - min(drop, 2 * _LOSSES * last.loss), max(
        drop, 2 * last.loss
    ) / 3 + last.remainder


def reading(rungs: Sequence[Rung], before: Values, now: Values) -> tuple[Values, Values]:
    """Other values are linear in the discarded weight too, or at worst in its square root.

    The first gives the value and the second the error. An entry may stand still by chance, so it is
    taken to have changed as much as the typical one at least.
    """
    ratio, change = _ratio(rungs), now - before
    changes = np.maximum(np.abs(change), np.sqrt(np.mean(change**2)))
    return now + change * ratio / (1 - ratio), changes * still_to_come(rungs)


def unseen(rungs: Sequence[Rung], gap: float) -> float:
    """The change in a reading of size 1 that both bonds may have missed alike.

    That is the discarded weight, unless a weak link makes the gap small. Its share of the state
    must be built up beside the rest, so the last bond shows it only as finely as the one before
    showed the rest. It is at most the residual over the gap.
    """
    before, last = (rung.discarded for rung in rungs[-2:])
    if gap > _WEAK:
        return last
    most = math.sqrt(last) / (gap + 1e-300)
    return max(min(_SLACK * math.sqrt(before), most), unlinked(rungs, gap))


def unlinked(rungs: Sequence[Rung], gap: float) -> float:
    """The correlation `c` of two far clusters that truncation can hide.

    Their link is `c * gap`, which midway between them is a product of two amplitudes of about its
    root. Those belong to a part of the state of weight `c**2`, so they go with `c**3 * gap`.
    What one sweep has dropped, later ones may not find again.
    """
    worst, gap = rungs[-1].worst, gap + 1e-300
    return min(math.cbrt(worst / gap), math.sqrt(worst) / gap, 1) if gap < _FAR else 0.0


def still_to_come(rungs: Sequence[Rung]) -> float:
    """The state's error over its last change, if it falls as the root of the discarded weight."""
    root = max(math.sqrt(_ratio(rungs)), 1 / 3)
    return root / (1 - root)


def decay(rungs: Sequence[Rung]) -> float:
    """The power of the bond with which the discarded weight falls."""
    return math.log(max(_ratio(rungs), 1e-6)) / math.log(rungs[-2].bond / rungs[-1].bond)


def _ratio(rungs: Sequence[Rung]) -> float:
    return min(rungs[-1].discarded / (rungs[-2].discarded + 1e-300), _WORST_RATIO)
