"""The total times that tempering runs side by side, and paths made to suit new ones."""

import numpy as np
from jaxtyping import Float

from stoqjax.qmc.world_lines.host.sweeps import Ladder
from stoqjax.qmc.world_lines.host.worms import HISTORY
from stoqjax.qmc.world_lines.model import Model

# Neighbouring rungs differ by about this many standard deviations of the log weight.
_RUNG_SPACING = 1.2


def total_times(model: Model, time: float) -> Float[np.ndarray, " rungs"]:
    """Total times down to one at which nothing is ordered, evenly spaced for swaps.

    The log weight's variance is about the number of kinks, plus a classical specific heat.
    """
    times = np.geomspace(time, min(time, 1 / model.frequency), 200)
    heat = model.n_sites / 2 * np.minimum(times * model.frequency / 6, 1) ** 2
    spreads = np.sqrt(times * model.groups.highest.sum() / 2 + heat)
    lengths = np.append(0, np.cumsum(spreads[1:] * np.log(times[:-1] / times[1:])))
    count = 1 + int(np.ceil(lengths[-1] / _RUNG_SPACING))
    if count == 1:
        return times[:1]
    return np.interp(np.linspace(0, lengths[-1], count), lengths, times)


def doubled(ladder: Ladder, rung: int, doublings: int) -> tuple[np.ndarray, np.ndarray]:
    """The times and groups of a rung's kinks, after its middle half has been run back and forth.

    That doubles an open path and keeps it typical. Stretching it would leave too few slow changes,
    in all chains alike.
    """
    own = slice(*ladder.starts[rung : rung + 2])
    times, groups = ladder.times[own], ladder.groups[own]
    for _ in range(doublings):
        low, high = np.searchsorted(times, [0.25, 0.75])
        times = np.concatenate([times[:high], 1.5 - times[low:high][::-1], 1 + times[low:]]) / 2
        groups = np.concatenate([groups[:high], groups[low:high][::-1], groups[low:]])
    return np.minimum(times, 1 - 2.0**-53), groups


def restarted(ladder: Ladder, doublings: int, rungs: int) -> Ladder:
    """The measured path on every rung, doubled so often."""
    times, groups = doubled(ladder, 0, doublings)
    return Ladder(
        ladder.rng,
        np.tile(ladder.bits[0], (rungs, 1)),
        len(times) * np.arange(rungs + 1),
        np.tile(times, rungs),
        np.tile(groups, rungs),
        np.ones((rungs, HISTORY)),
    )
