"""Additive charges that the flips of a Hamiltonian conserve: numbers of ones, parities and so on.

Each flip adds a vector of -1, 0 and 1 to a string. Two strings agree in every such charge if and
only if their difference is a whole combination of these vectors.
"""

import numpy as np
from jaxtyping import Int

from stoqjax.quantum.projectors import GroundSpaces

# Entries that the elimination may touch: a few seconds.
_MAX_WORK = 3e7

# The entries that are not 0, by site.
_Vector = dict[int, int]


def share_charges(spaces: list[GroundSpaces], strings: Int[np.ndarray, "strings sites"]) -> bool:
    """Whether the strings are shown to agree in every charge that the ground spaces conserve."""
    flips = _flips(spaces)
    # A site that can flip alone carries no charge.
    is_free = np.zeros(strings.shape[1], bool)
    for sites, steps in flips:
        is_free[sites[:, 0]] |= len(steps) == 1
    differences = (strings[1:].astype(np.int8) - strings[0].astype(np.int8)) * ~is_free
    if not differences.any():
        return True
    vectors = [
        {site: entry for site, entry in zip(row, entries, strict=True) if entry}
        for sites, steps in flips
        for row, entries in zip(sites.tolist(), (steps * ~is_free[sites]).tolist(), strict=True)
    ]
    lattice = _Lattice()
    # In the order of the sites, a remainder meets few vectors of the basis.
    for vector in sorted(vectors, key=sorted):
        lattice.add(vector)
        if lattice.work > _MAX_WORK:
            return False
    return all(map(lattice.holds, differences))


def _flips(spaces: list[GroundSpaces]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each kind of flip, the rows of sites that it changes, and what it adds to them."""
    found = []
    for batch in spaces:
        shifts = np.arange(batch.sites.shape[1])[::-1]
        size = 1 << len(shifts)
        term, state = np.nonzero((batch.amplitudes > 0) & (batch.leaders != np.arange(size)))
        kinds = state * size + batch.leaders[term, state]
        for kind in np.unique(kinds):
            steps = (kind // size >> shifts & 1) - (kind % size >> shifts & 1)
            sites = batch.sites[np.isin(batch.which, term[kinds == kind])]
            found.append((sites[:, steps != 0], steps[steps != 0]))
    return found


class _Lattice:
    """The whole combinations of some vectors, as a basis in which no two start at the same site."""

    def __init__(self) -> None:
        self._basis: dict[int, _Vector] = {}
        self.work = 0

    def add(self, vector: _Vector) -> None:
        """Euclid's algorithm on the first entries."""
        while vector:
            if (site := min(vector)) not in self._basis:
                self._basis[site] = vector
                return
            pivot = self._basis[site]
            if abs(vector[site]) <= abs(pivot[site]):
                self._basis[site], pivot, vector = vector, vector, pivot
            self.work += len(vector) + len(pivot) * (1 + abs(pivot[site]).bit_length() // 64)
            _subtract(vector, pivot, vector[site] // pivot[site])

    def holds(self, entries: np.ndarray) -> bool:
        vector = {site: entry for site, entry in enumerate(entries.tolist()) if entry}
        for site in range(len(entries)):
            if site in vector and (pivot := self._basis.get(site)):
                _subtract(vector, pivot, vector[site] // pivot[site])
            if site in vector:
                return False
        return True


def _subtract(vector: _Vector, other: _Vector, times: int) -> None:
    for site, entry in other.items():
        if left := vector.pop(site, 0) - times * entry:
            vector[site] = left
