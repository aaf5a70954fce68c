"""A model with a copy of each site for every ket and bra."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Int, Int8

from stoqjax.qmc.world_lines.breakups import Breakups
from stoqjax.qmc.world_lines.ends import Trial
from stoqjax.qmc.world_lines.factors import Factors
from stoqjax.qmc.world_lines.model import Model
from stoqjax.quantum import Hamiltonian


@dataclass(frozen=True, eq=False)
class Copies:
    """Copy c of a site is the node `site + c * n_sites`. Even copies make the first replica.

    Of four copies, two are kets and the next two bras. Of two, each is a ket and a bra at once.
    """

    single: Model
    count: int

    @cached_property
    def model(self) -> Model:
        single = self.single
        batches = [
            batch._replace(sites=batch.sites + copy * single.n_sites)
            for batch in single.hamiltonian.batches()
            for copy in range(self.count)
        ]
        hamiltonian = Hamiltonian.from_batches(batches, self.count * single.n_sites)
        return Model.of(hamiltonian, single.ones and self.count * single.ones)

    @cached_property
    def breakups(self) -> Breakups:
        return Breakups.of(self.model)

    @cached_property
    def groups(self) -> Int[np.ndarray, "copies groups"]:
        """The copies of each group. Those of one size are sorted by their sites, so by copy."""
        sizes = self.single.groups.sites.sizes
        first, last = (np.searchsorted(sizes, sizes, side) for side in ("left", "right"))
        own = np.arange(len(sizes)) + (self.count - 1) * first
        return (own[None] + np.outer(np.arange(self.count), last - first)).astype(np.int32)

    def nodes(self, trial: Trial) -> Int[np.ndarray, "copies nodes"]:
        """The copies of a trial state's nodes. Hidden ones follow all sites and the ghost."""
        n_sites, count = self.single.n_sites, self.count
        hidden = count * n_sites + 1 + np.arange(count * (trial.states.shape[1] - n_sites))
        return np.hstack([np.arange(count * n_sites).reshape(count, -1), hidden.reshape(count, -1)])

    def factors(self, trial: Trial) -> Factors:
        """The trial state where kets begin, and then where bras end."""
        return Factors.of(
            [(own[nodes], tables) for own in self.nodes(trial) for nodes, tables in trial.factors]
        )

    def straight_lines(self, trial: Trial, n_chains: int) -> Int8[np.ndarray, "chains rungs nodes"]:
        """Each replica of each rung takes a state of its own, and nothing is crossed."""
        nodes = self.nodes(trial)
        states = trial.states.reshape(2, -1, n_chains, nodes.shape[1]).swapaxes(1, 2)
        bits = np.zeros((*states.shape[1:3], nodes.size + 1), np.int8)
        for copy, own in enumerate(nodes):
            bits[:, :, own] = states[copy % 2]
        return bits
