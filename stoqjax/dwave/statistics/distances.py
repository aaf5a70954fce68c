"""Distances from the machine's distribution, each beside that of a perfect sampler."""

from typing import NamedTuple

import jax
import numpy as np
from scipy.special import gammaln, xlog1py, xlogy

from stoqjax import exact
from stoqjax.dwave.statistics.energies import moments, scaled
from stoqjax.dwave.statistics.reference import Reference
from stoqjax.storage import storable

_MOST_VISIBLE = 20


@storable
class Distance(NamedTuple):
    """`floor` is what as many exact, independent samples give on average."""

    value: float
    floor: float


def target_moments(reference: Reference) -> np.ndarray | None:
    if reference.is_exact:
        return reference.moments(1.0)
    bits = reference.samples(1.0)
    return None if bits is None else moments(reference.ising, bits)


def moment_distances(
    reference: Reference, measured: np.ndarray, target: np.ndarray
) -> dict[str, Distance]:
    """Root mean square errors. The noise of a target from samples joins the floor."""
    variances = np.maximum(1 - target**2, 0) * (1 if reference.is_exact else 2) / reference.count
    n_nodes = reference.ising.n_nodes
    parts = {"first moments": slice(n_nodes), "second moments": slice(n_nodes, None)}
    return {
        name: Distance(
            float(np.sqrt(np.mean((measured[part] - target[part]) ** 2))),
            float(np.sqrt(variances[part].mean())),
        )
        for name, part in parts.items()
        if len(target[part])
    }


def visible_distance(reference: Reference, bits: np.ndarray, beta: float) -> Distance | None:
    """The total variation over the visible nodes, if they are few enough to list."""
    n_visible, count = reference.ising.n_visible, len(bits)
    if not (reference.is_exact and 0 < n_visible <= _MOST_VISIBLE and np.isfinite(beta)):
        return None
    with jax.enable_x64(True):
        chances = np.minimum(np.asarray(exact.probabilities(scaled(reference.ising, beta))), 1)
    states = bits[:, :n_visible] @ (1 << np.arange(n_visible)[::-1])
    shares = np.bincount(states, minlength=len(chances)) / count
    # De Moivre's mean absolute deviation of a binomial count.
    k = np.minimum(np.floor(count * chances) + 1, count)
    ways = gammaln(count + 1) - gammaln(k + 1) - gammaln(count - k + 1)
    deviations = 2 * k * np.exp(ways + xlogy(k, chances) + xlog1py(count - k + 1, -chances))
    return Distance(float(np.abs(shares - chances).sum() / 2), float(deviations.sum() / count / 2))
