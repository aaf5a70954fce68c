"""Whether the draws of many chains are nearly independent.

A block is 32 draws of every chain, with each node's draws packed into one word. That makes it cheap
to watch every node, the agreement of pairs of nodes, and a few totals such as the energy. Pairs
show the modes that a flip of all nodes hides from the nodes themselves.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int8, UInt32

from stoqjax.arrays import Array
from stoqjax.stats.chains import Moments, summarise

DRAWS = 32
_HALF = DRAWS // 2
_MAX_PAIRS = 1 << 16
# Standard deviations of noise that are allowed for in the scatter of a total between chains.
_TOTAL_SIGMAS = 3.0


class Block(NamedTuple):
    """The last draw is the lowest bit of a word, and the last row of the totals."""

    words: UInt32[Array, "nodes chains"]
    totals: Float[Array, "draws totals chains"]

    def bits(self, n_nodes: int, count: int | None = None) -> Int8[np.ndarray, "count nodes"]:
        """The last `count` rows, or all: the chains of each draw in turn, in order of time."""
        words, chains = np.ascontiguousarray(self.words[:n_nodes].T), self.words.shape[1]
        count = DRAWS * chains if count is None else count
        bits = np.empty((-(-count // chains), chains, n_nodes), np.int8)
        for age, plane in enumerate(bits[::-1]):
            plane[...] = (words >> age) & 1
        return bits.reshape(len(bits) * chains, n_nodes)[len(bits) * chains - count :]


class Verdict(NamedTuple):
    """`correlation` is between successive draws, and all are those of the worst quantity."""

    correlation: float
    r_hat: float
    ess_per_draw: float


def watched_pairs(
    rng: np.random.Generator, n_nodes: int, factors: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Pairs of nodes that share a factor, and pairs at random, each of shape (2, pairs)."""
    near = [np.zeros((0, 2), np.int32)]
    for nodes in factors:
        if nodes.shape[1] > 1:
            rows = nodes[rng.permutation(len(nodes))[:_MAX_PAIRS]]
            near.append(rng.permuted(rows, axis=1)[:, :2])
    count = min(max(n_nodes, 256), _MAX_PAIRS)
    far = rng.integers(0, n_nodes, (2, count)) if n_nodes else near[0].T
    return [rng.permutation(np.concatenate(near))[: 2 * count].T, far]


class Tally:
    """Counts over consecutive blocks. `ones` has shape (2 halves of a block, bits, chains)."""

    def __init__(self, pairs: list[np.ndarray]) -> None:
        self.pairs = pairs
        self.totals: list[np.ndarray] = []
        self.ones: np.ndarray = np.zeros((), np.int32)
        self.flips: np.ndarray = np.zeros((), np.int64)

    def add(self, block: Block) -> None:
        families = [block.words, *(block.words[a] ^ block.words[b] for a, b in self.pairs)]
        self._ends = np.cumsum([len(family) for family in families])
        words = np.concatenate(families)
        halves = np.stack([np.bitwise_count(words >> _HALF), np.bitwise_count(words << _HALF)])
        flips = np.bitwise_count((words ^ words >> 1) << 1).sum(axis=1, dtype=np.int64)
        self.ones, self.flips = np.add(self.ones, halves, dtype=np.int32), self.flips + flips
        self.totals.append(np.asarray(block.totals, float))

    def verdict(self) -> Verdict:
        totals = np.stack(self.totals)
        # Squares show a slow size of the magnetisation under a quick sign.
        centred = totals - totals.mean(axis=(0, 1, 3), keepdims=True)
        totals = np.concatenate([totals, centred**2], axis=2)
        of_bits, of_families = self._of_bits()
        correlation = max(of_bits.max(initial=0), of_families.max(), _of_totals(totals).max())

        worst = np.argsort(of_bits)[-1:]
        draws, halves = _HALF * len(totals), []
        for ones, series in zip(self.ones[:, worst], np.split(totals, 2, axis=1), strict=True):
            mean = np.concatenate([ones / draws, series.mean(axis=(0, 1))])
            squares = np.concatenate([ones * (1 - ones / draws), draws * series.var(axis=(0, 1))])
            halves.append(Moments(draws, mean, squares))
        summary = summarise(*halves)
        share = (1 - correlation) / (1 + correlation) if summary.ess.min() else 0.0
        return Verdict(float(correlation), float(summary.r_hat.max()), float(share))

    def _of_bits(self) -> tuple[np.ndarray, np.ndarray]:
        """The correlation of each bit, less what noise can give to one of so many; and pooled."""
        counts, draws = self.ones.sum(axis=0, dtype=np.int32), DRAWS * len(self.totals)
        n_bits, chains = counts.shape
        size, mean = draws * chains, counts.mean(axis=1) / draws
        variance = mean * (1 - mean)
        covariance = variance - self.flips / (2 * size * (1 - 1 / DRAWS))
        between = counts.var(axis=1, ddof=1) / draws

        # Bernstein's inequality, whose second term is for bits that are nearly constant.
        sigmas = math.sqrt(2 * math.log(n_bits + 100)) + 0.5
        noise = sigmas * variance / math.sqrt(size) + sigmas**2 / (3 * size)
        floor = variance + sigmas**2 / size
        each = _worse(covariance - noise, variance - noise, between / floor, chains, sigmas)

        sums = [np.split(x, self._ends[:-1]) for x in (covariance, variance, between)]
        covariance, variance, between = (np.array([x.sum() for x in parts]) for parts in sums)
        variance += 8 / size
        return each, _worse(covariance, variance, between / variance, chains, _TOTAL_SIGMAS)


def _of_totals(totals: np.ndarray) -> np.ndarray:
    """`totals` has shape (blocks, draws, totals, chains)."""
    blocks, _, _, chains = totals.shape
    totals = totals - totals[:1, :1, :, :1]  # A constant now has a variance of exactly 0.
    variance = totals.var(axis=(0, 1, 3))
    covariance = variance - np.mean(np.diff(totals, axis=1) ** 2, axis=(0, 1, 3)) / 2
    between = totals.mean(axis=(0, 1)).var(axis=1, ddof=1) * blocks * DRAWS
    return _worse(covariance, variance, _ratio(between, variance), chains, _TOTAL_SIGMAS)


def _worse(
    covariance: np.ndarray, variance: np.ndarray, time: np.ndarray, chains: int, sigmas: float
) -> np.ndarray:
    """The correlation at lag 1, or the one that explains the autocorrelation `time`, if higher.

    That time comes from the scatter of the chains' means, so it sees slow modes of small amplitude.
    It is divided by its chi-squared quantile, in Wilson and Hilferty's form.
    """
    spread = 2 / (9 * (chains - 1))
    time = time / (1 - spread + sigmas * math.sqrt(spread)) ** 3
    return np.maximum(_ratio(covariance, variance), (time - 1) / (time + 1)).clip(0, 1)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
