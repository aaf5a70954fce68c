"""Moving a model onto its chains of qubits, and reads back, with NumPy alone.

Ocean's `embed_bqm` would bond a chain on all its couplers, and its vote turns every tie to +1.
"""

from collections.abc import Hashable

import dimod
import numpy as np
from jaxtyping import Bool, Float, Int, Int8
from scipy import sparse
from scipy.sparse import csgraph

from stoqjax.arrays import ranks_within
from stoqjax.dwave.adapter.device import WorkingGraph
from stoqjax.dwave.adapter.embedding import Chains
from stoqjax.dwave.adapter.limits import Limits
from stoqjax.errors import InvalidInput
from stoqjax.machines import Ising


class Layout:
    """Qubits are listed by copy and then by node. Couplers are the `links`, then the `bonds`.

    A field is spread evenly over its chain, and a coupling over all links between two chains. The
    bonds of a chain form a tree, so that one strength gives every chain a known chance to break.
    """

    def __init__(
        self,
        ising: Ising,
        limits: Limits,
        graph: WorkingGraph | None = None,
        copies: tuple[Chains, ...] = (),
    ) -> None:
        self.limits, self.n_nodes, self.copies = limits, ising.n_nodes, len(copies) or 1
        self.qubits: list[Hashable] = list(ising.labels or ())
        self.lengths = np.ones(self.n_nodes, int)
        self.links, self.bonds = ising.edges, np.zeros((0, 2), int)
        self.edge_of = np.arange(len(ising.edges))
        self.shares = np.ones(len(ising.edges))
        if graph is not None:
            self._place(ising, graph, [chain for chains in copies for chain in chains])
        self.node_of = np.repeat(np.arange(len(self.lengths)) % self.n_nodes, self.lengths)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.couplers = np.concatenate([self.links, self.bonds])
        sums = limits.coupling_sums(self.qubits, self.couplers)
        self._link_sums = sums[:, : len(self.links)]
        self._bond_counts = sums[:, len(self.links) :].sum(axis=1)

    def _place(self, ising: Ising, graph: WorkingGraph, chains: list[tuple[int, ...]]) -> None:
        n_nodes, n_edges = self.n_nodes, len(ising.edges)
        self.lengths = np.array([len(chain) for chain in chains], int)
        used = np.array([at for chain in chains for at in chain], int)
        if not chains or not self.lengths.all() or len(np.unique(used)) < len(used):
            raise InvalidInput("the embedding's chains must not be empty, nor share qubits")
        self.qubits = [graph.qubits[at] for at in used]
        place = np.full(len(graph.qubits), -1)
        place[used] = np.arange(len(used))
        pairs = np.sort(place[graph.couplers], axis=1)
        pairs = np.unique(pairs[pairs[:, 0] >= 0], axis=0)
        chain_of = np.repeat(np.arange(len(chains)), self.lengths)
        first, second = chain_of[pairs].T

        inner = pairs[first == second].astype(np.int32)
        matrix = sparse.csr_array((np.ones(len(inner)), tuple(inner.T)), (len(used),) * 2)
        self.bonds = np.stack(csgraph.minimum_spanning_tree(matrix).nonzero(), axis=1)
        if len(self.bonds) != len(used) - len(chains):
            raise InvalidInput("the embedding has a chain that is not connected on this device")

        # Edges are sorted, and so are their codes.
        codes = ising.edges.astype(np.int64) @ [n_nodes, 1]
        wanted = first % n_nodes * n_nodes + second % n_nodes
        is_link = np.isin(wanted, codes) & (first // n_nodes == second // n_nodes)
        self.links, self.edge_of = pairs[is_link], np.searchsorted(codes, wanted[is_link])
        slots = first[is_link] // n_nodes * n_edges + self.edge_of
        counts = np.bincount(slots, minlength=self.copies * n_edges)
        if not counts.all():
            a, b = ((ising.labels or ())[end] for end in ising.edges[counts.argmin() % n_edges])
            raise InvalidInput(f"the embedding has no coupler between the chains of {a!r}, {b!r}")
        self.shares = 1 / counts[slots]

    def spread(
        self, ising: Ising, gauge: Int[np.ndarray, " nodes"]
    ) -> tuple[Float[np.ndarray, " qubits"], Float[np.ndarray, " links"]]:
        """The qubits' fields and the links' couplings, with the spins multiplied by `gauge`."""
        h = np.multiply(ising.h, gauge)[self.node_of] / np.repeat(self.lengths, self.lengths)
        return h, (ising.J * gauge[ising.edges].prod(axis=1))[self.edge_of] * self.shares

    def loads(self, h: np.ndarray, J: np.ndarray, strength: float) -> dict[str, float]:
        couplings = np.append(J, -strength) if len(self.bonds) else J
        return self.limits.loads(h, couplings, self._link_sums @ J - strength * self._bond_counts)

    def strongest_chains(self, J: np.ndarray) -> float:
        """The largest chain strength that the ranges leave room for."""
        bonded = self._bond_counts > 0
        room = ((self._link_sums @ J)[bonded] - self.limits.sum_range[0]) * (1 - 1e-9)
        return float((room / self._bond_counts[bonded]).min(initial=-self.limits.j_range[0]))

    def bqm(self, h: np.ndarray, J: np.ndarray, strength: float) -> dimod.BinaryQuadraticModel:
        couplings = np.append(J, np.full(len(self.bonds), -strength))
        return dimod.BinaryQuadraticModel.from_numpy_vectors(
            h, (*self.couplers.T, couplings), 0.0, dimod.SPIN, variable_order=self.qubits
        )

    def unembed(
        self, bits: Int8[np.ndarray, "reads qubits"], rng: np.random.Generator
    ) -> tuple[Int8[np.ndarray, "copies reads nodes"], Bool[np.ndarray, "copies reads"]]:
        """The nodes' bits, and which reads have no break.

        A broken chain takes its majority, and a fair coin settles a tie.
        """
        columns = np.ascontiguousarray(bits.T)
        nodes, ranks = columns[self.starts], ranks_within(self.lengths)
        broken = np.zeros(nodes.shape, bool)
        if len(self.bonds):
            ones = nodes.astype(np.int16)
            for rank in range(1, self.lengths.max()):
                ones[self.lengths > rank] += columns[ranks == rank]
            broken = ones != nodes * self.lengths.astype(np.int16)[:, None]
            chain, read = np.nonzero(broken)
            coins = rng.integers(0, 2, len(chain))
            nodes[chain, read] = 2 * ones[chain, read] + coins > self.lengths[chain]
        shape = self.copies, self.n_nodes, len(bits)
        return nodes.reshape(shape).swapaxes(1, 2), np.logical_not(
            broken.reshape(shape).any(axis=1)
        )
