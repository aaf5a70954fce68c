"""Three estimates of the inverse temperature of reads, relative to the machine's own."""

import math

import numpy as np
from scipy import interpolate, optimize

from stoqjax import exact
from stoqjax.dwave.keys import next_key
from stoqjax.dwave.statistics.correlation import autocorrelation_time
from stoqjax.dwave.statistics.energies import distinct_rows, energies, scaled
from stoqjax.dwave.statistics.flips import Flips, read_scores
from stoqjax.dwave.statistics.reference import Reference
from stoqjax.machines import Ising
from stoqjax.stats import Estimate

# Every temperature suits a machine without weights.
UNDETERMINED = Estimate(1.0, math.inf)
_MAX_DRAWS, _COLDEST_GUESS = 10, 4.0
_REPLICAS, _MOST_MOVES = 20, 4


def by_pseudo_likelihood(ising: Ising, bits: np.ndarray) -> Estimate:
    """The error is the sandwich's: the spins of one read are not independent evidence."""
    flips = Flips.of(ising, bits)
    if not math.isfinite(beta := flips.best_beta()):
        return UNDETERMINED if math.isnan(beta) else Estimate(beta, math.inf)
    scores = read_scores(ising, bits, beta)
    spread = math.sqrt(scores @ scores * autocorrelation_time(scores))
    return Estimate(beta, spread / flips.information(beta))


def by_likelihood(
    reference: Reference, energy: np.ndarray, guess: float
) -> tuple[Estimate, float] | None:
    """The beta whose mean energy is that of the reads, and one near it that `reference` can draw.

    None if the machine is too wide to contract and its chains do not mix.
    """
    if not reference.energy_spread:
        return UNDETERMINED, 1.0
    noise = autocorrelation_time(energy) / len(energy)
    if reference.is_exact:
        return _by_contraction(reference, energy, noise)
    beta = 1.0
    for turn in range(_MAX_DRAWS):
        if (bits := reference.samples(beta)) is None:
            if turn or not math.isfinite(guess) or abs(guess - 1) < 0.1:
                return None
            beta = guess
            continue
        drawn = energies(reference.ising, bits)
        if (variance := drawn.var()) < 1e-18 * reference.energy_spread**2:
            return None
        step = (drawn.mean() - energy.mean()) / variance
        ours = variance * autocorrelation_time(drawn) / len(drawn)
        error = math.sqrt(max(energy.var(), variance) * noise + ours) / variance
        if abs(step) < 3 * error:
            return Estimate(float(beta + step), float(error)), beta
        if not math.isfinite(guess):
            return None
        # Quenched reads look far colder to the pseudo-likelihood than any chains can reach.
        if not turn and guess < _COLDEST_GUESS:
            beta = guess
        else:
            reach = max(abs(beta) / 2, 0.25)
            beta = float(beta + np.clip(step, -reach, reach))
    return None


def _by_contraction(
    reference: Reference, energy: np.ndarray, noise: float
) -> tuple[Estimate, float]:
    mean, spread = float(energy.mean()), reference.energy_spread
    side = 1.0 if mean < 0 else -1.0
    extreme = np.asarray(exact.most_likely(scaled(reference.ising, side)))
    if abs(mean - energies(reference.ising, extreme[None])[0]) < 1e-12 * spread:
        return Estimate(side * math.inf, math.inf), 1.0
    low, high = 0.0, side
    while side * (reference.mean_energy(high) - mean) > 0 and abs(high) * spread < 1e9:
        low, high = high, 4 * high
    if abs(mean) < 1e-12 * spread:
        beta = 0.0
    else:
        beta = optimize.brentq(lambda b: reference.mean_energy(b) - mean, low, high, rtol=1e-7)
    variance = reference.energy_variance(beta)
    error = math.sqrt(max(energy.var(), variance) * noise) / variance if variance > 0 else math.inf
    return Estimate(float(beta), error), float(beta)


def by_distance(
    reference: Reference, bits: np.ndarray, near: Estimate, moves: int = _MOST_MOVES
) -> Estimate:
    """The beta of least total variation to the reads: equation 10 of Pochart, Jacquot and Mikael.

    Few reads bias it, so the error is the root mean square miss on as many effective samples.
    """
    ising = reference.ising
    reach = max(abs(near.value) / 2, 8 * near.error)
    knots = near.value + reach * np.linspace(-1, 1, 13)
    log_z = interpolate.CubicHermiteSpline(
        knots, [reference.log_z(b) for b in knots], [-reference.mean_energy(b) for b in knots]
    )

    def closest(rows: np.ndarray) -> float:
        first, _, counts = distinct_rows(rows)
        energy, shares = energies(ising, rows[first]), counts / len(rows)

        def distance(beta: float) -> float:
            return 1 - np.minimum(shares, np.exp(np.minimum(-beta * energy - log_z(beta), 0))).sum()

        best = int(np.argmin([distance(beta) for beta in knots]))
        bounds = knots[max(best - 1, 0)], knots[min(best + 1, len(knots) - 1)]
        return float(optimize.minimize_scalar(distance, bounds=bounds, method="bounded").x)

    beta, model = closest(bits), scaled(ising, near.value)
    if abs(beta - near.value) > 0.95 * reach:
        if not moves:
            return Estimate(beta, math.inf)
        return by_distance(reference, bits, Estimate(beta, near.error), moves - 1)
    count = math.ceil(len(bits) / autocorrelation_time(energies(ising, bits)))
    replicas = (
        np.asarray(exact.sample(next_key(reference.rng), model, count, hidden=True))
        for _ in range(_REPLICAS)
    )
    misses = np.array([closest(rows) for rows in replicas]) - near.value
    return Estimate(beta, math.sqrt(np.mean(misses**2)))
