"""Correlation between successive reads, and between jobs."""

from typing import NamedTuple

import numpy as np

from stoqjax.dwave.reads.energies import Bits, energies, node_pairs, product_sums
from stoqjax.dwave.reads.records import Reads
from stoqjax.machines import Ising
from stoqjax.stats import Estimate
from stoqjax.stats.autocorrelation import (
    autocorrelation_time,
    by_chain,
    interleaved_chains,
    successive_correlation,
)
from stoqjax.storage import storable

_WATCHED_SPINS, _WATCHED_READS, _SHUFFLES = 64, 1 << 15, 500


@storable
class Correlations(NamedTuple):
    """Of the spins. Each is None if the reads do not show the order, or the jobs, that it needs.

    `reads` and `jobs` correlate each with the next, and are 0 for independent ones. `job_scatter`
    is the variance of the jobs' means over that of independent reads, so ideally 1.
    """

    reads: Estimate[float] | None
    jobs: Estimate[float] | None
    job_scatter: Estimate[float] | None


def correlations(reads: Reads, rng: np.random.Generator) -> Correlations:
    successive = read_correlation(reads) if reads.in_time_order else None
    return Correlations(successive, *_between_jobs(reads, rng))


def read_correlation(reads: Reads) -> Estimate[float]:
    return successive_correlation(reads.bits[:_WATCHED_READS, :_WATCHED_SPINS], reads.series)


def _between_jobs(
    reads: Reads, rng: np.random.Generator
) -> tuple[Estimate[float] | None, Estimate[float] | None]:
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


def effective_reads(ising: Ising, bits: Bits) -> float:
    """The number of independent reads that these are worth, for the slowest watched quantity."""
    if len(bits) < 4:
        return float(len(bits))
    values = _watched_first(ising, bits)
    return len(bits) / max(map(autocorrelation_time, (values[:, 0], values[:, 1], values[:, 2:])))


def _watched_first(ising: Ising, bits: Bits) -> np.ndarray:
    """Nodes that were not read count as 0."""
    first = bits[:_WATCHED_READS]
    padded = np.pad(first, ((0, 0), (0, ising.n_nodes - bits.shape[1])))
    return watched(first, energies(ising, padded))


def watched(bits: Bits, energy: np.ndarray) -> np.ndarray:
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
    chains = interleaved_chains(_watched_first(ising, reads.bits))
    if chains == 1:
        return reads
    return reads._replace(bits=reads.bits[by_chain(len(reads.bits), chains)])
