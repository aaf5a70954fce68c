"""A search for ordered modes that a boundary state has lost.

Fields near both ends can make one order so rare there that both sweeps drop it, though the bulk
prefers it. Such a mode has an importance weight far above those of the boundary's own draws.
"""

from itertools import combinations

import numpy as np
from jaxtyping import Float, Int8

from stoqjax import graphs
from stoqjax.arrays import bit_table
from stoqjax.machines import HBM
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.sampling.targets import Target

_ROUNDS = 8
# Mean field falls short of an ordered mode's log weight by less than this for each node.
_SHORTFALL = 0.05
# In nats: the excess weight of a state that is lost, and the deficit of a mode that cannot matter.
_LOST, _NEGLIGIBLE = 10.0, 25.0

_States = Int8[np.ndarray, "nodes states"]


class Scouts:
    """Mean-field states, relaxed from both constant states and from the couplings' own order."""

    def __init__(self, target: Target) -> None:
        self._machine, hbm = target.softened(), target.hbm
        lowest = sum(np.minimum(t, FORBIDDEN).min(axis=1).sum() for t in hbm.tables)
        self._offset, order = float(hbm.offset + lowest), _ordered(self._machine)
        starts = np.stack([order, ~order, order & False, order | True], axis=1)
        self._modes, self._log_masses = self._relaxed(starts)

    def within_reach(self, log_z: float) -> _States:
        """The modes that may hold some of Z."""
        least = log_z + self._offset - _SHORTFALL * len(self._modes) - _NEGLIGIBLE
        self._near = self._log_masses > least
        return self._modes[:, self._near]

    def show_a_loss(self, bits: _States, log_weights: Float[np.ndarray, " states"]) -> bool:
        """From the states `within_reach`, followed by some of the boundary's own draws."""
        count = self._near.sum()
        is_lost = log_weights[:count] > log_weights[count:].max() + _LOST
        if not is_lost.any():
            return False
        own = self._relaxed(bits[:, count:])[1].max()
        return bool(self._log_masses[self._near][is_lost].max() > own - _NEGLIGIBLE)

    def _relaxed(self, starts: np.ndarray) -> tuple[_States, Float[np.ndarray, " states"]]:
        """The likeliest bits, and the mean-field bound on the log weight, after some rounds."""
        from scipy.special import entr, expit

        means = starts.astype(float)
        for _ in range(_ROUNDS):
            means += 0.7 * (expit(-_mean_energy(self._machine, means)[1]) - means)
        entropies = (entr(means) + entr(1 - means)).sum(axis=0)
        return (means > 0.5).astype(np.int8), entropies - _mean_energy(self._machine, means)[0]


def _mean_energy(machine: HBM, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of independent bits with these means (nodes, states), and its gradient."""
    total, gradient = np.zeros(means.shape[1]), np.zeros(means.shape)
    for nodes, tables in machine.groups:
        members = means[nodes.T].transpose(0, 2, 1)
        for own, column in enumerate(nodes.T):
            table = np.moveaxis(np.asarray(tables).T.reshape(*[2] * len(members), 1, -1), own, -3)
            for other in np.delete(members, own, axis=0):
                table = table[0] + other * (table[1] - table[0])
            slopes = np.broadcast_to(table[1] - table[0], members[own].shape)
            gradient += np.stack([np.bincount(column, row, len(means)) for row in slopes], axis=1)
        total += (table[0] + members[-1] * slopes).sum(axis=1)
    return total, gradient


def _ordered(machine: HBM) -> np.ndarray:
    """Bits that satisfy a spanning tree of the strongest pair couplings."""
    from scipy import sparse

    size = machine.n_nodes
    couplings = sparse.csr_array((size, size))
    for nodes, tables in machine.groups:
        spins = 2.0 * bit_table(nodes.shape[1]) - 1
        for pair in combinations(range(nodes.shape[1]), 2):
            values = tables @ spins[:, pair].prod(axis=1) / len(spins)
            couplings += sparse.csr_array((values, tuple(np.sort(nodes[:, pair]).T)), (size, size))
    first, second = sparse.csgraph.minimum_spanning_tree(-abs(couplings)).nonzero()
    if not len(first):
        return np.zeros(size, bool)
    opposed = (couplings + couplings.T)[first, second] > 0
    # Node i + size stands for node i with its bit flipped.
    links = [np.stack([first + size * k, second + size * (opposed ^ k)], axis=1) for k in (0, 1)]
    labels = graphs.components(2 * size, np.concatenate(links))
    return labels[:size] < labels[size:]
