"""The 2-norm distance between two positive states, as far as their samples show it.

If the amplitudes differ by a share d(x), a function f shifts by `2 cov(f, d)`. So half the
Mahalanobis distance between the means of some features is the norm of the part of d that they span.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.machines import HBM
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.scales import coupling_matrix
from stoqjax.sampling.energies import energies

# Stretches of the samples that count as independent.
_BLOCKS = 16
# A step errs by how it treats its layers. Later ones share these features.
_LAYERS = 8
# Correlations are summed over walks of these lengths along the couplings.
_WALKS = 1, 2, 3, 4, 8, 16
_GLOBAL, _LOCAL_GROUPS, _FAR_PAIRS = 2 * _LAYERS + 5 + len(_WALKS), 96, 16
_SIGNIFICANT = 3.0
_ENTRIES_AT_ONCE = 1 << 21

Table = Float[np.ndarray, "features samples"]


class Contrast(NamedTuple):
    """An unbiased estimate of the squared distance, and its standard deviation."""

    square: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return self.square > _SIGNIFICANT * self.noise

    def bound(self, deviations: float) -> float:
        """The distance, moved by so many standard deviations."""
        return max(max(self.square, 0) + deviations * self.noise, 1e-300) ** 0.5


class Features:
    """The layers' energies, the order along `pattern`, correlations by range, then local ones."""

    def __init__(self, stoquastic: Hamiltonian, splitting: Splitting, pattern: np.ndarray) -> None:
        couplings, n_sites = coupling_matrix(stoquastic), stoquastic.n_sites
        self._signs = (1 - 2.0 * pattern[:, None]).astype(np.float32)
        self._walk = (couplings / (couplings.sum(axis=1).max() or 1)).astype(np.float32)
        first, second = couplings.nonzero()
        self._bonds = first[first < second], second[first < second]
        far = np.linspace(0, n_sites - 1, _FAR_PAIRS).astype(int)
        self._far = far, np.roll(far, _FAR_PAIRS // 2)
        self._energies = [m for k in range(_LAYERS) for m in _layer_energies(splitting, k)]

    def __call__(self, bits: Int8[np.ndarray, "samples sites"]) -> Table:
        parts = np.array_split(bits, 1 + bits.size // _ENTRIES_AT_ONCE)
        return np.hstack([self._of(np.ascontiguousarray(part.T)) for part in parts])

    def _of(self, bits: Int8[np.ndarray, "sites samples"]) -> Table:
        spins = 1 - 2 * bits.astype(np.float32)
        mean, order = spins.mean(axis=0), (walked := (aligned := spins * self._signs)).mean(axis=0)
        rows = [energies(machine, bits) for machine in self._energies]
        rows += [order, order**2, np.abs(order), mean, mean**2]
        for length in range(1, _WALKS[-1] + 1):
            walked = self._walk @ walked
            rows += [np.einsum("ns,ns->s", aligned, walked)] * (length in _WALKS)
        bonds, far = (
            aligned[first] * aligned[second] for first, second in (self._bonds, self._far)
        )
        return np.vstack([*rows, far, _grouped(aligned), _grouped(bonds)], dtype=float)


def _layer_energies(splitting: Splitting, layer: int) -> list[HBM]:
    """The diagonal of a layer's terms, and the summed amplitudes of their flips."""
    diagonals, flips = [], []
    for sites, _, blocks, layers in splitting.generators:
        rows = layers % _LAYERS == layer
        parts = np.diagonal(blocks, axis1=2, axis2=3), np.sum(blocks, axis=2)
        own, sums = (part.swapaxes(1, 2).reshape(len(sites), -1)[rows] for part in parts)
        diagonals.append((sites[rows], own))
        flips.append((sites[rows], sums - own))
    return [HBM.from_groups(splitting.n_sites, 0, groups) for groups in (diagonals, flips)]


def _grouped(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _LOCAL_GROUPS:
        return rows
    return np.add.reduceat(rows, np.arange(_LOCAL_GROUPS) * len(rows) // _LOCAL_GROUPS)


def contrast(first: Table, second: Table, is_thorough: bool = False) -> Contrast:
    """Samples that are correlated must lie next to each other.

    Local features are many and noisy. Unless it `is_thorough`, they count only if they stand out.
    """
    scales = np.hstack([first, second]).std(axis=1) + 1e-9 * np.abs(first).max(axis=1) + 1e-300
    first, second = first / scales[:, None], second / scales[:, None]
    # The ridge keeps features that repeat others, or have never changed, from counting.
    pooled = (np.cov(first) + np.cov(second)) / 2 + 1e-3 * np.eye(len(first))
    means = [
        np.stack([block.mean(axis=1) for block in np.array_split(table, _BLOCKS, axis=1)], axis=1)
        for table in (first, second)
    ]
    # A Cholesky factor whitens each feature against those before it alone.
    shifts = np.linalg.solve(np.linalg.cholesky(pooled), means[0] - means[1]) / 2
    wide, local = _squared_mean(shifts[:_GLOBAL]), _squared_mean(shifts[_GLOBAL:])
    if not (is_thorough or local.is_clear):
        return wide
    return Contrast(wide.square + local.square, float(np.hypot(wide.noise, local.noise)))


def _squared_mean(shifts: Float[np.ndarray, "features blocks"]) -> Contrast:
    """Products of different blocks hold no bias from noise."""
    mean, pairs = shifts.mean(axis=1), _BLOCKS * (_BLOCKS - 1)
    centred = shifts - mean[:, None]
    products = centred.T @ centred
    square = float(mean @ mean - products.trace() / pairs)
    along = np.sum((mean @ centred) ** 2) / pairs * max(square, 0) / max(mean @ mean, 1e-300)
    across = np.sum(np.triu(products, 1) ** 2) * 4 / pairs**2
    return Contrast(square, float(np.sqrt(4 * along + across)))
