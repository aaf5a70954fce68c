"""Data that is held in memory: weighted rows of bits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.arrays import unique_rows

# Wider rows seldom repeat, so they are not searched for repeats.
_WIDEST_MERGED = 64


@dataclass(frozen=True)
class Rows:
    """`counts` says how many observations each row stands for.

    With `is_exact`, the rows are a distribution and not a sample of one, so they cannot be overfit.
    """

    bits: Int8[np.ndarray, "rows visible"]
    counts: Float[np.ndarray, " rows"]
    is_exact: bool = False

    def __len__(self) -> int:
        return len(self.bits)

    @property
    def size(self) -> float:
        """The number of observations."""
        return np.inf if self.is_exact else float(self.counts.sum())

    @property
    def shares(self) -> np.ndarray:
        return self.counts / self.counts.sum()

    @cached_property
    def means(self) -> np.ndarray:
        """Each column's mean, with half an observation added to either value."""
        if self.counts.min() == self.counts.max():
            means = self.bits.sum(axis=0, dtype=np.int32) / len(self)
        else:
            means = np.einsum("r,rc->c", self.shares, self.bits)
        return means + (0.5 - means) / (min(self.size, 1e6) + 1)

    @property
    def independent_score(self) -> float:
        return self.score_of(self)

    def score_of(self, other: "Rows") -> float:
        """The mean log-likelihood of `other` for a machine that knows only our columns' means."""
        return float(other.means @ np.log(self.means) + (1 - other.means) @ np.log1p(-self.means))

    @property
    def has_correlated_pair(self) -> bool:
        """Whether two columns covary by more than four times what chance gives."""
        centred = self.bits - self.shares @ self.bits
        covariances = np.triu((centred.T * self.shares) @ centred, 1)
        return bool(np.abs(covariances).max() > 1e-4 + self.size**-0.5)

    def merged(self) -> "Rows":
        """The same data without repeated or weightless rows."""
        bits, counts = self.bits, self.counts
        if bits.shape[1] <= _WIDEST_MERGED:
            packed, inverse = unique_rows(np.packbits(bits, axis=1))
            bits = np.unpackbits(packed, axis=1, count=bits.shape[1]).view(np.int8)
            counts = np.bincount(inverse, counts)
        if not counts.all():
            bits, counts = bits[counts > 0], counts[counts > 0]
        return Rows(bits, counts, self.is_exact)

    def folds(
        self, rng: np.random.Generator, share: float, count: int
    ) -> list[tuple["Rows", "Rows"]]:
        """Pairs of kept and held-out observations. Each holds out another `share` of them."""
        copies = np.maximum(np.rint(self.counts), 1).astype(np.int64)
        left, pairs = copies.copy(), []
        for _ in range(count):
            if copies.sum() < 10**9:
                held = rng.multivariate_hypergeometric(left, max(int(share * copies.sum()), 1))
            else:
                held = rng.binomial(left, share)
            left -= held
            counts = self.counts * held / copies
            kept = Rows(self.bits, np.where(held == copies, 0, self.counts - counts))
            pairs.append((kept, Rows(self.bits[held > 0], counts[held > 0])))
        return pairs

    def sample(self, rng: np.random.Generator, count: int) -> "Rows":
        """At most `count` rows that stand for all."""
        if len(self) <= count:
            return self
        return Rows(self.bits[self.spread(rng, count)], np.ones(count))

    def spread(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """`count` row numbers in random order, each as often as its share allows, to within one."""
        order = rng.permutation(len(self))
        ends = np.cumsum(self.counts[order])
        marks = (np.arange(count) + rng.uniform(0.001, 0.999)) * (ends[-1] / count)
        return rng.permutation(order[np.searchsorted(ends, marks)])


class Shuffled:
    """Endless epochs of rows. A batch may span two epochs, so that no row is dropped."""

    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self._rows, self._rng, self._queue = rows, rng, np.zeros(0, int)
        self._epoch = int(min(rows.size, 1 << 20)) if rows.counts.max() > 1 else 0
        self._epoch = max(self._epoch, int(np.count_nonzero(rows.counts)))

    def numbers(self, count: int) -> np.ndarray:
        while len(self._queue) < count:
            self._queue = np.append(self._queue, self._rows.spread(self._rng, self._epoch))
        taken, self._queue = self._queue[:count], self._queue[count:]
        return taken

    def take(self, count: int, progress: float) -> np.ndarray:
        return self._rows.bits[self.numbers(count)]
