"""A peer's error bar by binning, and its run scaled to the error that was asked for."""

import math
from typing import NamedTuple

import numpy as np

MIN_BINS = 32
# A bin of this many correlated stretches makes the squared error about 6% too small, at most.
STRETCHES_A_BIN = 8


class Binned(NamedTuple):
    """`stretch` is the sweeps that make one independent sample."""

    value: float
    error: float
    stretch: float
    bins: int


def plateau(mean: float, variances: np.ndarray, counts: np.ndarray) -> Binned:
    """From the variances of the means of bins of 1, 2, 4, ... sweeps, and the numbers of bins."""
    for level in np.flatnonzero(counts >= MIN_BINS):
        stretch = 2**level * variances[level] / variances[0]
        if 2**level >= STRETCHES_A_BIN * max(stretch, 1):
            error = math.sqrt(variances[level] / (counts[level] - 1))
            return Binned(float(mean), error, float(stretch), int(counts[level]))
    raise RuntimeError("the error has not levelled off as the bins grew; run more sweeps")


def binned(series: np.ndarray) -> Binned:
    counts = len(series) >> np.arange(len(series).bit_length())
    bins = [series[: count << level].reshape(count, -1) for level, count in enumerate(counts)]
    return plateau(series.mean(), np.array([part.mean(axis=1).var() for part in bins]), counts)


def scaled(
    name: str, found: Binned, rtol: float, seconds: float, warm_up: int, sweeps: int
) -> dict[str, float]:
    """The figures of one observable. The warm-up is charged once, and sweeps as 1 / error**2."""
    needed = sweeps * (found.error / (rtol * found.value)) ** 2
    return {
        name: found.value,
        f"{name} error": found.error,
        f"{name} CPU s": seconds * (warm_up + needed) / (warm_up + sweeps),
        f"{name} sweeps a sample": found.stretch,
        f"{name} bins": found.bins,
    }
