"""Energies, local fields and moments of many reads, on the host. Models come from `spin_model`."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Int8
from scipy import sparse

from stoqjax.arrays import Array
from stoqjax.machines import Ising
from stoqjax.machines.topology import Topology
from stoqjax.sampling import Samples

Bits: TypeAlias = Int8[np.ndarray, "reads nodes"]
Matrix: TypeAlias = Float[np.ndarray, "nodes nodes"] | sparse.csr_array
Spins: TypeAlias = Float[np.ndarray, "nodes reads"]

_CHUNK_ENTRIES = 1 << 17


def reweighed(ising: Ising, h: Float[Array, " nodes"], J: Float[Array, " edges"]) -> Ising:
    """The same graph and labels with other weights, and no constant."""
    return Ising(ising.topology, ising.labels, h, J, np.zeros(()))


def scaled(ising: Ising, factor: float) -> Ising:
    return reweighed(ising, factor * ising.h, factor * ising.J)


def without_zeros(ising: Ising) -> Ising:
    topology = Topology(ising.n_visible, ising.n_hidden, (ising.edges[ising.J != 0],))
    return Ising(topology, ising.labels, ising.h, ising.J[ising.J != 0], ising.offset)


def coupling_matrix(ising: Ising) -> sparse.csr_array:
    half = sparse.csr_array((ising.J, tuple(ising.edges.T)), (ising.n_nodes,) * 2)
    return half + half.T


def coupling_spreads(ising: Ising) -> Float[np.ndarray, " nodes"]:
    """For each node, the root of its summed squared couplings."""
    return np.sqrt(np.bincount(ising.edges.ravel(), np.repeat(ising.J**2, 2), ising.n_nodes))


def idle_nodes(ising: Ising) -> Bool[np.ndarray, " nodes"]:
    """Those without a field or a coupling."""
    return np.logical_and(ising.h == 0, coupling_spreads(ising) == 0)


def field_matrix(ising: Ising) -> Matrix:
    """The couplings as a dense or a sparse matrix, whichever multiplies faster."""
    matrix = coupling_matrix(ising)
    return matrix.toarray() if ising.n_nodes**2 <= 8 * matrix.nnz else matrix


def spins_and_fields(
    ising: Ising, bits: Bits, matrix: Matrix | None = None
) -> Iterator[tuple[Spins, Spins]]:
    """Spins and `h + J s`, for a few reads at a time."""
    matrix = field_matrix(ising) if matrix is None else matrix
    step = max(16, _CHUNK_ENTRIES // max(ising.n_nodes, 1))
    for start in range(0, max(len(bits), 1), step):
        spins = np.ascontiguousarray(2 * bits[start : start + step].T - 1).astype(float)
        fields = matrix @ spins
        fields += ising.h[:, None]
        yield spins, fields


def energies(ising: Ising, bits: Bits) -> Float[np.ndarray, " reads"]:
    """Without the constant."""
    parts = spins_and_fields(ising, bits)
    return np.concatenate([(np.einsum("ij,ij->j", s, f) + ising.h @ s) / 2 for s, f in parts])


def node_pairs(n_nodes: int) -> Int[np.ndarray, "nodes 2"]:
    """For `product_sums`, in which node `n_nodes` is a spin that is always up."""
    return np.stack([np.arange(n_nodes), np.full(n_nodes, n_nodes)], axis=1)


def product_sums(bits: Bits, pairs: Int[np.ndarray, "pairs 2"]) -> Float[np.ndarray, " pairs"]:
    """The sum over the reads of each pair's product of spins, 64 reads to a word."""
    count, n_nodes = bits.shape
    columns = np.zeros((n_nodes + 1, count + -count % 64), np.int8)
    columns[:-1, :count], columns[-1, :count] = bits.T, 1
    words = np.packbits(columns, axis=1).view(np.uint64)
    parts = np.array_split(pairs, 1 + len(pairs) * words.shape[1] // _CHUNK_ENTRIES)
    unequal = [np.bitwise_count(words[p[:, 0]] ^ words[p[:, 1]]).sum(axis=1) for p in parts]
    return count - 2.0 * np.concatenate(unequal)


def moments(ising: Ising, bits: Bits) -> Float[np.ndarray, " nodes+edges"]:
    """The mean of each spin, and then of the product on each edge."""
    return product_sums(bits, np.concatenate([node_pairs(ising.n_nodes), ising.edges])) / len(bits)


def all_nodes(samples: Samples) -> Bits:
    return np.hstack([part for part in (samples.visible, samples.hidden) if part is not None])


def distinct_rows(bits: Bits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A row of each distinct state, the state of each row, and the count of each state."""
    width = max(1, -(-bits.shape[1] // 64))
    packed = np.zeros((len(bits), 8 * width), np.uint8)
    packed[:, : -(-bits.shape[1] // 8)] = np.packbits(bits, axis=1)
    keys = packed.view(np.uint64 if width == 1 else f"V{8 * width}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True, return_counts=True)[1:]
