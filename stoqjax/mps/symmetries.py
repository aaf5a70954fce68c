"""The charge that a Hamiltonian conserves, by which tensors split into blocks."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax import graphs
from stoqjax.mps.strings import LADDER, PAULI, Letters, String
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.scales import flips_freely


class Symmetry(NamedTuple):
    """A site's charge is its bit in the `basis`, whose columns are states in the Z basis.

    Charges add up modulo `modulus`, or freely if that is 0. `shifts` is what each letter adds.
    """

    modulus: int
    letters: Letters
    shifts: tuple[int, int, int, int]
    basis: Float[np.ndarray, "2 2"]

    def reduced(self, charge: int) -> int:
        return charge % self.modulus if self.modulus else charge

    def shift(self, string: String) -> int:
        return self.reduced(sum(self.shifts[letter] for _, letter in string))


ONES = Symmetry(0, LADDER, (0, 0, 1, -1), np.eye(2))
PARITY = Symmetry(2, PAULI, (0, 0, 1, 1), np.eye(2))
# Flipping every site is a parity in the X basis, where |+> is the state of no charge.
FLIP = Symmetry(2, PAULI, (0, 1, 0, 1), np.array([[1, 1], [1, -1]]) / np.sqrt(2))
NONE = Symmetry(1, PAULI, (0, 0, 0, 0), np.eye(2))


def is_irreducible(stoquastic: Hamiltonian, symmetry: Symmetry) -> bool:
    """Whether single flips or flips of pairs join all states of a charge.

    Each sector then has one ground state, and no further conserved quantity can trap a search.
    """
    if symmetry is not ONES and symmetry is not PARITY:
        return flips_freely(stoquastic)
    pairs = [np.zeros((0, 2), int)]
    for sites, n_flipped, values in stoquastic.flips():
        if n_flipped == 2:
            by_pair = values.reshape(len(sites), 4, -1)
            needed = by_pair[:, 1:3] if symmetry is ONES else by_pair
            pairs.append(sites[needed.max(axis=(1, 2)) < 0, :2])
    return not np.ptp(graphs.components(stoquastic.n_sites, np.concatenate(pairs)))
