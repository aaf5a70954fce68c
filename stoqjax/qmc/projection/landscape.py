"""What could trap walkers: conserved sectors, and rival basins of the diagonal energy.

A fitted guide favours the basin that its walkers are in, so it can hide a better one. Only tame
models are safe from that in every phase.
"""

from functools import cached_property

import numpy as np

from stoqjax import graphs
from stoqjax.machines import HBM
from stoqjax.machines.spins import quadratic_part
from stoqjax.quantum.local_energy import LocalEnergy
from stoqjax.quantum.scales import Scales
from stoqjax.sampling.energies import energies
from stoqjax.sampling.starts import dispersed_starts
from stoqjax.sampling.targets import Target

# Bonds and uneven fields up to this share of a site's rate; the Heisenberg model has a half.
_WEAK = 0.6
# A site is stiff if flipping it can cost this many times its rate, as in a Rydberg blockade.
_STIFF = 20
# Spins are ordered if a pattern has a susceptibility above this number plus this share of them.
_ORDER = 3.0, 0.05


class Landscape:
    """`scales` are in the units of `local` and `classical`. `ones` fixes the conserved count.

    It `is_connected` if each site can flip alone in every state.
    """

    def __init__(
        self, local: LocalEnergy, classical: HBM, scales: Scales, is_connected: bool
    ) -> None:
        self.local, self.classical, self.scales = local, classical, scales
        self.is_connected = is_connected
        self.ones: int | None = None
        self.ising = quadratic_part(classical.topology, classical.groups, 0.0)
        self.is_pairwise = all(len(terms.sites) <= 2 for terms in local.diagonal)

    @property
    def needs_search(self) -> bool:
        return not self.is_connected and self.ones is None

    @cached_property
    def is_easy_plane(self) -> bool:
        """Whether hopping makes an unfrustrated XXZ magnet with anisotropies from 0 to 1.

        Without a field, its ground state is half filled.
        """
        ising = self.ising
        if not self.is_tame or self.n_conserved > 1 or np.any(ising.J < 0):
            return False
        hops: dict[tuple, float] = {}
        for terms in self.local.moves:
            hops |= dict(zip(map(tuple, terms.flipped.T), terms.tables.max(axis=0), strict=True))
        rates = np.array([hops.get(tuple(edge), 0) for edge in ising.edges])
        is_pairs = all(terms.n_flipped == 2 for terms in self.local.moves)
        return is_pairs and bool(self.scales.rate.all() and np.all(0.50001 * rates >= ising.J))

    def in_sector(self, rng: np.random.Generator, spins: np.ndarray) -> np.ndarray:
        """The states, with as few random flips as give them the fixed count."""
        if self.ones is None:
            return spins
        ranks = (rng.random(spins.shape) - spins).argsort(axis=0).argsort(axis=0)
        return np.where(ranks < self.ones, 1, -1).astype(np.int8)

    @cached_property
    def n_conserved(self) -> int:
        """About how many numbers are conserved: one a group of sites in which none flips alone."""
        moves, n_sites = self.local.moves, self.classical.n_nodes
        groups = graphs.components(
            n_sites, graphs.clique_edges([np.transpose(t.flipped) for t in moves])
        )
        loose = [groups[terms.sites[0]] for terms in moves if terms.n_flipped == 1]
        felt = groups[self.scales.frequency > 0]
        return max(1, len(np.setdiff1d(felt, np.concatenate([[-1], *loose]))))

    @cached_property
    def is_tame(self) -> bool:
        """Whether fields and bonds can all be satisfied, or are too weak to freeze anything."""
        if not self.is_pairwise or any(len(t.sites) > t.n_flipped for t in self.local.moves):
            return False
        h, edges, couplings = self.ising.h, self.ising.edges, np.abs(self.ising.J)
        bonds = np.bincount(edges.ravel(), np.repeat(couplings, 2), len(h))
        is_weak = np.all(bonds + np.abs(h - np.median(h)) <= _WEAK * self.scales.rate)
        return self._satisfying(with_fields=not is_weak) is not None

    @cached_property
    def has_one_basin(self) -> bool:
        return self.is_connected and self.is_tame and self._satisfying(True) is not None

    @property
    def is_rugged(self) -> bool:
        """Whether rival basins may lie behind barriers that walkers seldom cross."""
        is_stiff = np.any(self.scales.swing > _STIFF * self.scales.rate)
        return not self.is_pairwise or bool(is_stiff and not self.is_tame)

    @property
    def is_disordered(self) -> bool:
        """Whether bonds or rates differ enough to make rare, slow clusters."""
        sizes = np.abs(self.ising.J), self.scales.rate
        return any(len(part) and part.max() > 2 * part.min() for part in sizes)

    def is_frozen(self, spins: np.ndarray) -> bool:
        """Whether walkers of a model that is not tame have settled on a pattern."""
        if self.is_tame:
            return False
        pattern = spins - spins.mean()
        susceptibility = np.linalg.eigvalsh(pattern @ pattern.T)[-1] / spins.shape[1]
        return bool(susceptibility > _ORDER[0] + _ORDER[1] * len(spins))

    def ordered_spins(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Spins (sites, count) at the bottom of as many basins as can be found."""
        if self.has_one_basin:
            return np.repeat(np.asarray(self._satisfying(True))[:, None], count, axis=1)
        spins = 2 * dispersed_starts(rng, Target.of(self.classical, None), 2 * count)[:, 1::2] - 1
        if (aligned := self._satisfying(with_fields=False)) is not None:
            spins[:, -count // 4 :] = aligned[:, None] * rng.choice([-1, 1], (1, count // 4))
        return spins

    def pinning(self, spins: np.ndarray) -> np.ndarray:
        """The biases of the product state that suits the lowest of these states."""
        best = spins[:, [energies(self.classical, (spins > 0).astype(np.int8)).argmin()]]
        nearby = (best > 0) ^ np.eye(len(best), len(best) + 1, dtype=bool)
        found = energies(self.classical, nearby.astype(np.int8))
        return best[:, 0] * flip_cost(found[:-1] - found[-1], self.scales.rate) / 2

    def _satisfying(self, with_fields: bool) -> np.ndarray | None:
        """A two-colouring. Fields are bonds to one more spin, and aligning bonds get a midpoint."""
        ising, extra = self.ising, self.classical.n_nodes
        felt = np.abs(ising.h) > 1e-12 * np.abs(ising.J).max(initial=0)
        sites = np.flatnonzero(felt & with_fields)
        edges = np.concatenate([ising.edges, np.stack([sites, 0 * sites + extra], axis=1)])
        aligning = np.append(ising.J, ising.h[sites]) < 0
        midpoints = extra + 1 + np.arange(aligning.sum())
        halves = [np.stack([ends, midpoints], axis=1) for ends in edges[aligning].T]
        n_nodes = extra + 1 + len(midpoints)
        colours = graphs.colour(n_nodes, np.concatenate([edges[~aligning], *halves]))
        if colours.max() > 1:
            return None
        return np.where(colours[:extra] == colours[extra], 1, -1).astype(np.int8)


def flip_cost(energy: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Minus the logarithm of a lone spin's amplitude ratio, if flipping it costs `energy`."""
    return np.arcsinh(energy / np.maximum(2 * rate, 1e-3 * np.abs(energy) + 1e-12))
