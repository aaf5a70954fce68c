"""The search for modes that forward annealing misses, and for how much they may hold.

A reverse run from such a mode outweighs every forward run. That alone is no fault, since the mode
may be too light to matter. So it is also weighed: by its entropy, and on a layered machine by
annealing from its own marginals.
"""

import math
from typing import NamedTuple

import numpy as np

from stoqjax.sampling.ais.annealing import SEGMENTS, Schedule
from stoqjax.sampling.ais.heavy_states import HeavyStates, Known
from stoqjax.sampling.ais.runs import Batch, Batches, base_near, likeliest
from stoqjax.sampling.starts import completed, dispersed_starts, farthest_apart

_COLDEST_QUENCH = 4.0
_VISITS, _VISIT_STRIDE = 48, 8
# Margins for what no scout has found: on one mode's bound, and on the sum of the annealed modes.
_LIKE_MODES, _LIKE_SUMS = 30, 2


class Missed(NamedTuple):
    """The most that each scout may add to log Z; the means and log Z of any annealed modes."""

    ceilings: np.ndarray
    means: np.ndarray | None = None
    log_z: float = -math.inf


def settled(batches: Batches, steps: float, rows: np.ndarray | None) -> np.ndarray:
    """States that have come to rest in many different modes, half of them from `rows` if given."""
    target, rng = batches.target, batches.rng
    bits = np.tile(dispersed_starts(rng, target, batches.chains // batches.cases), batches.cases)
    if rows is not None:
        bits[:, ::2] = completed(rng, target, rng.choice(rows, batches.chains // 2).T)
    if batches.bases.any():
        # A tilted base hides modes that annealing from uniform bits would find.
        rising = Schedule.of(np.linspace(0, 1, SEGMENTS + 1) ** 2, steps)
        plain = batches.forward(rising, np.zeros((target.n_nodes, 1)))
        chosen = farthest_apart(plain.bits, -plain.log_z[0], batches.chains // 4)
        bits[:, 1 - 2 * len(chosen) :: 2] = plain.bits[:, chosen]
    knots = np.maximum(np.linspace(_COLDEST_QUENCH, -2 * _COLDEST_QUENCH, SEGMENTS + 1), 1)
    return batches.run(Schedule.of(knots, steps), target.with_clamps(bits))[0]


def weigh(
    batches: Batches,
    heavy: HeavyStates,
    known: Known,
    scouts: Batch,
    seen: np.ndarray,
    schedule: Schedule,
) -> Missed:
    """Weigh the modes of the scouts that outweigh `seen`, the heaviest forward run of each case."""
    from scipy.special import entr

    bits, is_heavy = scouts.bits, (scouts.log_z > seen).ravel()
    still, means = Schedule.of(np.ones(SEGMENTS + 1), 1), np.zeros(bits.shape)
    log_weights, outside = np.zeros((2, batches.chains))
    for _ in range(_VISITS):
        bits = batches.run(still, bits, _VISIT_STRIDE)[0]
        means += bits
        log_weights[is_heavy] += heavy.log_weights(bits[:, is_heavy]) / _VISITS
        outside += known.lacks(heavy.keys(bits)) / _VISITS
    means /= _VISITS
    # log Z is the mean log-weight plus the entropy, which is at most that of independent nodes.
    entropies = (entr(means) + entr(1 - means))[heavy.nodes]
    # Few draws make an entropy look smaller than it is.
    entropies += (entropies > 0) * 2 / _VISITS
    is_heavy = is_heavy & (outside > 0.5)
    bounds = np.where(is_heavy, log_weights + entropies.sum(axis=0), -np.inf)
    bounds += math.log(_LIKE_MODES)
    if not (batches.layers and is_heavy.any()):
        return Missed(bounds)

    bases = base_near(means)
    local = batches.forward(Schedule.of(np.linspace(0, 1, SEGMENTS + 1), schedule.steps), bases)
    # A state belongs to the scout whose marginals suit it best, so that no mode counts twice.
    owners = likeliest(bases, local.bits)
    counts = is_heavy & is_heavy[owners] & known.lacks(heavy.keys(local.bits))
    # A run that drifts to where forward runs go has left a mode too light to hold it.
    counts &= (batches.reverse(schedule, local.bits).log_z > seen).ravel()
    if not counts.any():
        return Missed(np.full(batches.chains, -np.inf))
    masses = np.where(counts, local.log_z[0], -np.inf)
    total = np.logaddexp.reduce(masses[owners == np.arange(batches.chains)], initial=-np.inf)
    total = max(total, masses.max())
    # Each mass comes from a single run, so its root is the safer weight.
    centre = np.average(means, axis=1, weights=np.exp((masses - masses.max()) / 2))
    return Missed(np.minimum(bounds, total + math.log(_LIKE_SUMS)), centre, total)
