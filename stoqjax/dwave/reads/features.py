"""The functions of a read whose sums the verdict compares."""

import numpy as np
from jaxtyping import Float, Int

from stoqjax.dwave.reads.energies import (
    Bits,
    distinct_rows,
    energies,
    field_matrix,
    node_pairs,
    product_sums,
    scaled,
    spins_and_fields,
)
from stoqjax.dwave.reads.flips import read_scores, residual_sums
from stoqjax.machines import Ising

_MOST_EDGES, _OTHER_PAIRS, _MOST_STATES, _ENERGY_BINS = 4096, 512, 256, 12


class Features:
    """Of the reads and the reference together, so that nothing depends on which is which."""

    def __init__(self, ising: Ising, bits: Bits, beta: float, rng: np.random.Generator) -> None:
        self.bits, self.energy = bits, energies(ising, bits)
        self.model, self.edges = scaled(ising, beta), rng.permutation(ising.edges)[:_MOST_EDGES]
        self._matrix = field_matrix(self.model)
        others = rng.integers(0, ising.n_nodes, (min(_OTHER_PAIRS, ising.n_nodes**2), 2))
        others = np.unique(np.sort(others[others[:, 0] != others[:, 1]], axis=1), axis=0)
        pairs = {
            "the means of spins": node_pairs(ising.n_nodes),
            "the correlations on edges": self.edges,
            "the correlations of other pairs": others,
        }
        self.pairs = np.concatenate(list(pairs.values()))
        self.energy_column = len(self.pairs)
        shifted = self.energy - self.energy.mean()
        self.columns = [self.energy, shifted**2, read_scores(ising, bits, beta)]
        rounded = np.round(self.energy / (np.abs(self.energy).max() or 1), 9)
        cuts = np.quantile(rounded, np.arange(1, _ENERGY_BINS) / _ENERGY_BINS, method="lower")
        self.levels = np.searchsorted(cuts, rounded)
        # Choosing states by their counts would favour those that correlated reads repeat.
        first, state, _ = distinct_rows(bits)
        common = np.argsort(self.energy[first], kind="stable")[:_MOST_STATES]
        number = np.full(len(first), len(common))
        number[common] = np.arange(len(common))
        self.states, self.n_states = number[state], len(common) + 1
        sizes = {name: len(rows) for name, rows in pairs.items()} | {
            "the energies": len(self.columns) + _ENERGY_BINS,
            "the likeliest states": self.n_states,
            # Unlike plain means, these are free of the noise of slow, collective modes.
            "the fields on spins": ising.n_nodes,
            "the couplings": len(self.edges),
        }
        ends = np.cumsum(list(sizes.values()))
        self.families = {
            name: slice(end - size, end)
            for (name, size), end in zip(sizes.items(), ends, strict=True)
            if size
        }

    def sums(
        self, groups: Int[np.ndarray, " reads"], count: int
    ) -> Float[np.ndarray, "groups features"]:
        order = np.argsort(groups.astype(np.int16), kind="stable")
        parts = np.split(order, np.cumsum(np.bincount(groups, minlength=count))[:-1])
        tallies = (
            np.bincount(groups * size + kinds, minlength=count * size).reshape(count, size)
            for kinds, size in ((self.levels, _ENERGY_BINS), (self.states, self.n_states))
        )
        products = np.array([product_sums(self.bits[rows], self.pairs) for rows in parts])
        columns = (np.bincount(groups, column, count) for column in self.columns)
        residuals = np.array([self._residuals(self.bits[rows]) for rows in parts])
        return np.column_stack([products, *columns, *tallies, residuals])

    def _residuals(self, bits: Bits) -> np.ndarray:
        parts = spins_and_fields(self.model, bits, self._matrix)
        return np.sum([residual_sums(s, s + np.tanh(f), self.edges) for s, f in parts], axis=0)

    def slopes(self) -> np.ndarray:
        """Of each feature against the energy, from the means on the energy levels."""
        sizes = np.bincount(self.levels, minlength=_ENERGY_BINS)
        shifted = np.bincount(self.levels, self.energy - self.energy.mean(), _ENERGY_BINS)
        means = shifted / np.maximum(sizes, 1)
        spread = means @ shifted if np.count_nonzero(sizes) > 1 else np.inf
        return means @ self.sums(self.levels, _ENERGY_BINS) / spread
