"""The search for modes that forward annealing misses, and for how much they may hold.

A reverse run from such a mode outweighs every forward run. That alone is no fault, since the mode
may be too light to matter. So it is also weighed: by its entropy, and on a layered machine by
annealing from its own marginals.
"""

import math

import numpy as np

from stoqjax.sampling.annealing import SEGMENTS, Schedule
from stoqjax.sampling.peaks import Known, Peaks
from stoqjax.sampling.starts import completed, dispersed_starts
from stoqjax.sampling.walks import Walks, base_near

_COLDEST_QUENCH = 4.0
_VISITS, _VISIT_STRIDE = 48, 8
# Margins for what no scout has found: on one mode's bound, and on the sum of the annealed modes.
_LIKE_MODES, _LIKE_SUMS = 30, 2


def settled(walks: Walks, steps: float, rows: np.ndarray | None) -> np.ndarray:
    """States that have come to rest in many different modes, half of them from `rows` if given."""
    target, rng = walks.target, walks.rng
    bits = np.tile(dispersed_starts(rng, target, walks.chains // walks.cases), walks.cases)
    if rows is not None:
        bits[:, ::2] = completed(rng, target, rng.choice(rows, walks.chains // 2).T)
    knots = np.maximum(np.linspace(_COLDEST_QUENCH, -2 * _COLDEST_QUENCH, SEGMENTS + 1), 1)
    return walks.run(Schedule.of(knots, steps), target.with_clamps(bits))[0]


def ceilings(
    walks: Walks, peaks: Peaks, known: Known, bits: np.ndarray, is_heavy: np.ndarray, steps: int
) -> np.ndarray:
    """For each scout that `is_heavy`, the most that modes like its own add to the known sum."""
    from scipy.special import entr

    still, means = Schedule.of(np.ones(SEGMENTS + 1), 1), np.zeros(bits.shape)
    log_weights, outside = np.zeros((2, walks.chains))
    for _ in range(_VISITS):
        bits = walks.run(still, bits, _VISIT_STRIDE)[0]
        means += bits
        log_weights[is_heavy] += peaks.log_weights(bits[:, is_heavy]) / _VISITS
        outside += known.lacks(peaks.keys(bits)) / _VISITS
    means /= _VISITS
    # log Z is the mean log-weight plus the entropy, which is at most that of independent nodes.
    entropies = (entr(means) + entr(1 - means))[peaks.nodes]
    # Few draws make an entropy look smaller than it is.
    entropies += (entropies > 0) * 2 / _VISITS
    is_heavy = is_heavy & (outside > 0.5)
    bounds = np.where(is_heavy, log_weights + entropies.sum(axis=0), -np.inf)
    bounds += math.log(_LIKE_MODES)
    if not (walks.layers and is_heavy.any()):
        return bounds

    bases = base_near(means)
    ends, gains = walks.forward(Schedule.of(np.linspace(0, 1, SEGMENTS + 1), steps), bases)
    # A state belongs to the scout whose marginals suit it best, so that no mode counts twice.
    owners = (bases.T @ ends - np.logaddexp(0, bases).sum(axis=0)[:, None]).argmax(axis=0)
    counts = is_heavy & is_heavy[owners] & known.lacks(peaks.keys(ends))
    masses = np.where(counts, walks.log_weights(gains, bases)[0], -np.inf)
    total = np.logaddexp.reduce(masses[owners == np.arange(walks.chains)], initial=-np.inf)
    # Scouts that drift into the forward runs' modes show nothing about their own.
    if not counts.any():
        return bounds
    return np.minimum(bounds, max(total, masses.max()) + math.log(_LIKE_SUMS))
