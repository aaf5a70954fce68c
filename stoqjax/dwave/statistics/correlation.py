"""Correlation between successive reads, and between jobs."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from stoqjax.dwave.statistics.energies import energies, node_pairs, product_sums
from stoqjax.dwave.statistics.reads import Reads
from stoqjax.machines import Ising
from stoqjax.stats import Estimate
from stoqjax.storage import storable

_WATCHED_SPINS, _WATCHED_READS, _SHUFFLES = 64, 1 << 15, 500


@storable
class Correlations(NamedTuple):
    """Of the spins. Each is None if the reads do not show the order, or the jobs, that it needs.

    `reads` and `jobs` correlate each with the next, and are 0 for independent ones. `job_scatter`
    is the variance of the jobs' means over that of independent reads, so ideally 1.
    """

    reads: Estimate | None
    jobs: Estimate | None
    job_scatter: Estimate | None


def correlations(reads: Reads, rng: np.random.Generator) -> Correlations:
    successive = read_correlation(reads) if reads.in_time_order else None
    return Correlations(successive, *_between_jobs(reads, rng))


def read_correlation(reads: Reads) -> Estimate:
    """Without correlation the products of neighbours are uncorrelated, which gives the error."""
    spins = centred(reads.bits[:_WATCHED_READS, :_WATCHED_SPINS], reads.series)
    variance = float(np.einsum("ij,ij", spins, spins))
    if not variance:
        return Estimate(0.0, np.inf)
    products = np.einsum("ij,ij->i", spins[1:], spins[:-1]).astype(float)
    # Each series' own mean was removed, which takes one read's variance from the sum.
    n_series = np.searchsorted(np.cumsum(reads.series[reads.series > 0]), len(spins)) + 1
    value = products.sum() / variance + n_series / len(spins)
    return Estimate(float(value), float(np.linalg.norm(products) / variance))


def centred(values: np.ndarray, series: np.ndarray) -> np.ndarray:
    """The first rows of the reads, as float32, with the mean of each series removed."""
    parts = np.split(values.astype(np.float32), np.cumsum(series)[:-1])
    return np.concatenate([part - part.mean(axis=0) for part in parts if len(part)])


def _between_jobs(
    reads: Reads, rng: np.random.Generator
) -> tuple[Estimate | None, Estimate | None]:
    sizes = np.add.reduceat(reads.series, np.arange(0, len(reads.series), reads.copies))
    sizes, pairs = sizes[sizes > 0], node_pairs(reads.bits.shape[1])
    if len(sizes) < 4:
        return None, None
    jobs = np.split(reads.bits, np.cumsum(sizes)[:-1])
    sums = np.array([product_sums(job, pairs) for job in jobs])
    mean = sums.sum(axis=0) / sizes.sum()
    deviations = (sums - np.outer(sizes, mean)) / np.sqrt(sizes)[:, None]
    overlaps = deviations @ deviations.T
    if (total := np.trace(overlaps)) < 1e-12:
        return None, None
    orders = np.tile(np.arange(len(sizes)), (_SHUFFLES, 1))
    shuffled = rng.permuted(orders, axis=1)
    null = overlaps[shuffled[:, 1:], shuffled[:, :-1]].sum(axis=1) / total
    successive = Estimate(float(np.trace(overlaps, 1) / total - null.mean()), float(null.std()))
    each = np.diag(overlaps) / (1 - sizes / sizes.sum()) / (1 - mean**2).sum()
    return successive, Estimate(float(each.mean()), float(each.std(ddof=1) / np.sqrt(len(each))))


def _autocorrelation(values: np.ndarray) -> np.ndarray:
    """At every lag, pooled over the columns of values (reads, quantities)."""
    count = len(values)
    size = fft.next_fast_len(2 * count, real=True)
    spectrum = fft.rfft((values - values.mean(axis=0)).T, size)
    covariance = fft.irfft((spectrum.real**2 + spectrum.imag**2).sum(axis=0), size)[:count]
    return covariance / covariance[0] if covariance[0] > 0 else np.zeros(count)


def autocorrelation_time(values: np.ndarray) -> float:
    """Reads per independent read, at least 1, by Geyer's initial monotone sequence."""
    curve = _autocorrelation(values.reshape(len(values), -1))
    pairs = curve[: len(curve) // 2 * 2].reshape(-1, 2).sum(axis=1)
    # Pairs within the noise of independent reads would only add noise.
    if not len(pairs) or pairs[0] - 1 < 3 / np.sqrt(len(curve)):
        return 1.0
    positive = pairs[: np.argmax(np.append(pairs, np.zeros(1)) <= 0)]
    return max(1.0, 2 * float(np.minimum.accumulate(positive).sum()) - 1)


def effective_reads(ising: Ising, bits: np.ndarray) -> float:
    """The number of independent reads that these are worth, for the slowest watched quantity."""
    if len(bits) < 4:
        return float(len(bits))
    values = _watched_first(ising, bits)
    return len(bits) / max(map(autocorrelation_time, (values[:, 0], values[:, 1], values[:, 2:])))


def _watched_first(ising: Ising, bits: np.ndarray) -> np.ndarray:
    """Nodes that were not read count as 0."""
    first = bits[:_WATCHED_READS]
    padded = np.pad(first, ((0, 0), (0, ising.n_nodes - bits.shape[1])))
    return watched(first, energies(ising, padded))


def watched(bits: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """A few quantities with unit variance, among which the slow ones tend to be."""
    columns = np.unique(np.linspace(0, bits.shape[1] - 1, 6).astype(int))
    values = np.column_stack([energy, bits.sum(axis=1), bits[:, columns]])
    values -= values.mean(axis=0)
    spread = values.std(axis=0)
    return np.where(spread > 1e-9, values / np.maximum(spread, 1e-9), 0).astype(np.float32)


def untangled(ising: Ising, reads: Reads) -> Reads:
    """If the rows come from several chains in turn, list one chain after another."""
    if len(reads.series) > 1 or not reads.in_time_order or len(reads.bits) < 50:
        return reads
    values = _watched_first(ising, reads.bits)
    curve = _autocorrelation(values)[1 : len(values) // 3]
    noise = max(1.5 * np.median(np.abs(curve)), 1 / np.sqrt(values.size))
    if curve.max() <= max(curve[0], 0) + 6 * noise:
        return reads
    return reads._replace(bits=reads.bits[by_chain(len(reads.bits), 1 + int(curve.argmax()))])


def by_chain(count: int, chains: int) -> np.ndarray:
    return np.argsort(np.arange(count) % max(chains, 1), kind="stable")
