"""Correlation along one stored series of draws. `stats.chains` serves many chains as they run."""

import numpy as np
from jaxtyping import Float, Float32, Int, Real
from scipy import fft

from stoqjax.stats.estimate import Estimate


def autocorrelation(values: Real[np.ndarray, " draws *quantities"]) -> Float[np.ndarray, " draws"]:
    """At every lag, pooled over the quantities. It is 0 throughout if they are constant."""
    count = len(values)
    size = fft.next_fast_len(2 * count, real=True)
    spectrum = fft.rfft((values - values.mean(axis=0)).reshape(count, -1).T, size)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=0), size)[:count]
    return covariance / covariance[0] if covariance[0] > 0 else np.zeros(count)


def autocorrelation_time(values: Real[np.ndarray, " draws *quantities"]) -> float:
    """Draws per independent draw, at least 1, by Geyer's initial monotone sequence."""
    curve = autocorrelation(values)
    pairs = curve[: len(curve) // 2 * 2].reshape(-1, 2).sum(axis=1)
    # Pairs within the noise of independent draws would only add noise.
    if not len(pairs) or pairs[0] - 1 < 3 / np.sqrt(len(curve)):
        return 1.0
    positive = pairs[: np.argmax(np.append(pairs, np.zeros(1)) <= 0)]
    return max(1.0, 2 * float(np.minimum.accumulate(positive).sum()) - 1)


def centred(
    values: Real[np.ndarray, "draws quantities"], lengths: Int[np.ndarray, " stretches"]
) -> Float32[np.ndarray, "draws quantities"]:
    """With the mean of each stretch removed. The stretches may run past the last draw."""
    parts = np.split(values.astype(np.float32), np.cumsum(lengths)[:-1])
    return np.concatenate([part - part.mean(axis=0) for part in parts if len(part)])


def successive_correlation(
    values: Real[np.ndarray, "draws quantities"], lengths: Int[np.ndarray, " stretches"]
) -> Estimate[float]:
    """Of each draw with the next, within stretches that have means of their own.

    Without correlation the products of neighbours are uncorrelated, which gives the error.
    """
    deviations = centred(values, lengths)
    variance = float(np.einsum("ij,ij", deviations, deviations))
    if not variance:
        return Estimate(0.0, np.inf)
    products = np.einsum("ij,ij->i", deviations[1:], deviations[:-1]).astype(float)
    # Removing a stretch's own mean takes one draw's variance from the sum.
    stretches = np.searchsorted(np.cumsum(lengths[lengths > 0]), len(values)) + 1
    value = products.sum() / variance + stretches / len(values)
    return Estimate(float(value), float(np.linalg.norm(products) / variance))


def interleaved_chains(values: Real[np.ndarray, "draws quantities"]) -> int:
    """How many chains took turns, if some later lag is clearly more correlated than the first."""
    curve = autocorrelation(values)[1 : len(values) // 3]
    if not len(curve):
        return 1
    noise = max(1.5 * np.median(np.abs(curve)), 1 / np.sqrt(values.size))
    return 1 + int(curve.argmax()) if curve.max() > max(curve[0], 0) + 6 * noise else 1


def by_chain(draws: int, chains: int) -> Int[np.ndarray, " draws"]:
    """The order that lists chains which took turns one after another."""
    return np.argsort(np.arange(draws) % max(chains, 1), kind="stable")
