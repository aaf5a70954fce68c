"""Reads that lack hidden nodes: those are summed out, or drawn given the nodes that were read."""

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logsumexp, softmax

from stoqjax import graphs
from stoqjax.arrays import bit_table
from stoqjax.dwave.reads.energies import Bits, coupling_matrix, distinct_rows
from stoqjax.errors import TooLarge
from stoqjax.machines import Ising

_MOST_FIELDS = 3e7


class MissingHidden:
    """`bits` hold the machine's first nodes. Results have one entry for each row of them.

    The most unread nodes that share no edge are summed in closed form, and the rest are listed.
    """

    def __init__(self, ising: Ising, bits: Bits) -> None:
        self.bits, self._n_nodes, width = bits, ising.n_nodes, bits.shape[1]
        first, self._state, _ = distinct_rows(bits)
        inner = ising.edges[ising.edges.min(axis=1) >= width] - width
        colours = graphs.colour(ising.n_nodes - width, inner)
        is_free = colours == np.bincount(colours).argmax()
        self._free, self._listed = free, listed = (
            width + np.flatnonzero(is_free),
            width + np.flatnonzero(~is_free),
        )
        if len(first) * len(free) << len(listed) > _MOST_FIELDS:
            raise TooLarge(
                f"summing out {len(colours):,} hidden nodes for {len(first):,} different reads is "
                "too much work; give fewer reads, or record the hidden nodes too"
            )
        matrix, self._table = coupling_matrix(ising), bit_table(len(listed))
        read, tried = 2.0 * bits[first] - 1, 2.0 * self._table - 1
        from_read, from_tried = read @ matrix[:width], tried @ matrix[listed]
        own = (read * (ising.h[:width] + from_read[:, :width] / 2)).sum(axis=1)
        among = (tried * from_tried[:, listed]).sum(axis=1) / 2
        # Axes: the state that was read, the state of the listed nodes, the free nodes.
        self._energies = own[:, None] + (ising.h + from_read)[:, listed] @ tried.T + among
        self._fields = (ising.h + from_read)[:, None, free] + from_tried[:, free]

    def log_weights(self, beta: float) -> Float[np.ndarray, " reads"]:
        return logsumexp(self._log_weights(beta), axis=1)[self._state]

    def mean_energies(self, beta: float) -> Float[np.ndarray, " reads"]:
        means = self._energies - (self._fields * np.tanh(beta * self._fields)).sum(axis=2)
        return (softmax(self._log_weights(beta), axis=1) * means).sum(axis=1)[self._state]

    def completed(self, beta: float, rng: np.random.Generator) -> Bits:
        """Bits of all nodes, which are Boltzmann at `beta` exactly when the reads are."""
        sums = softmax(self._log_weights(beta), axis=1).cumsum(axis=1)
        drawn, choice = rng.random(len(self.bits)), np.zeros(len(self.bits), int)
        for column in sums.T[:-1]:
            choice += column[self._state] < drawn
        bits = np.pad(self.bits, ((0, 0), (0, self._n_nodes - self.bits.shape[1])))
        chances = expit(-2 * beta * self._fields[self._state, choice])
        bits[:, self._listed] = self._table[choice]
        bits[:, self._free] = rng.random(chances.shape) < chances
        return bits

    def _log_weights(self, beta: float) -> np.ndarray:
        fields = beta * self._fields
        return np.logaddexp(fields, -fields).sum(axis=2) - beta * self._energies
