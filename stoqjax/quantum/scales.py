"""Local energy scales of a Hamiltonian, from which time steps are chosen."""

from typing import NamedTuple

import numpy as np

from stoqjax.quantum.hamiltonian import Hamiltonian


class Scales(NamedTuple):
    """Per site, bounds on the rate at which it flips and on the diagonal energy that this changes.

    `swing_squares` adds the terms' changes in quadrature instead.
    """

    rate: np.ndarray
    swing: np.ndarray
    swing_squares: np.ndarray

    @property
    def frequency(self) -> np.ndarray:
        """About the largest energy of a local excitation."""
        return np.hypot(self.swing, 2 * self.rate)


def site_scales(hamiltonian: Hamiltonian) -> Scales:
    rate, swing, swing_squares = np.zeros((3, hamiltonian.n_sites))
    for batch in hamiltonian.batches():
        locality = batch.sites.shape[1]
        states = np.arange(1 << locality)
        diagonal = batch.matrices[:, states, states]
        for position, sites in enumerate(batch.sites.T):
            bit = 1 << (locality - 1 - position)
            flips = (states[:, None] ^ states) & bit != 0
            change = np.abs(diagonal - diagonal[:, states ^ bit]).max(axis=1)
            np.add.at(rate, sites, np.abs(batch.matrices * flips).sum(axis=2).max(axis=1))
            np.add.at(swing, sites, change)
            np.add.at(swing_squares, sites, change**2)
    return Scales(rate, swing, swing_squares)
