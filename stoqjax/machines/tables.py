"""Host operations on many tables of energies at once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Array, bit_table, is_traced
from stoqjax.errors import InvalidInput
from stoqjax.machines.hbm import HBM, Machine, to_hbm


class Neighbourhoods(NamedTuple):
    """The sum of all factors on each centre, as a table over a sorted row of `nodes`.

    The centre is column `positions` of its row.
    """

    nodes: np.ndarray
    positions: np.ndarray
    tables: np.ndarray


def on_host(machine: Machine) -> HBM:
    """The HBM with checked float64 weights, for functions that decide from them."""
    if np.ndim(getattr(machine, "offset", 0.0)):
        raise InvalidInput("expected one machine, not a stack of them")
    hbm = to_hbm(machine)
    if is_traced(hbm):
        raise InvalidInput("this conversion decides from values; call it outside jit, vmap or grad")
    tables = tuple(np.asarray(table, float) for table in hbm.tables)
    if not (all(np.all(table > -np.inf) for table in tables) and np.isfinite(hbm.offset)):
        raise InvalidInput("the machine has a weight that is NaN or infinite")
    for nodes, table in zip(hbm.topology.factors, tables, strict=True):
        if (impossible := np.isinf(table).all(axis=1)).any():
            culprit = tuple(nodes[impossible.argmax()].tolist())
            raise InvalidInput(f"every state is forbidden by the factor on nodes {culprit}")
    return HBM(hbm.topology, tables, np.asarray(hbm.offset, float))


def without_constants(hbm: HBM) -> HBM:
    """Constant factors, such as the zeros of a dense weight matrix, join the offset."""
    groups, offset = [], hbm.offset
    for nodes, tables in hbm.groups:
        varies = (tables != tables[:, :1]).any(axis=1)
        groups.append((nodes[varies], tables[varies]))
        offset = offset + tables[~varies, 0].sum()
    return HBM.from_groups(hbm.n_visible, hbm.n_hidden, groups, offset)


def walsh(tables: Array) -> np.ndarray:
    """Coefficients of the products of spins `2x - 1`. A product's index marks its spins as bits."""
    size = tables.shape[1]
    columns = np.array(tables.T, order="C") / size
    for level in range(size.bit_length() - 1):
        low, high = columns.reshape(1 << level, 2, -1).swapaxes(0, 1)
        low[:], high[:] = high + low, high - low
    return columns.T


def distinct_rows(tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of a float64 array, and the position of each row among them."""
    words = np.ascontiguousarray(tables).view(np.uint64)
    multipliers = np.random.default_rng(0).integers(2**63, size=words.shape[1], dtype=np.uint64)
    hashes = (words ^ words >> 29) @ (2 * multipliers + 1)
    _, first, which = np.unique(hashes, return_index=True, return_inverse=True)
    if np.array_equal(words[first][which], words):
        return tables[first], which
    return tables, np.arange(len(tables))


def closed_adjacency(hbm: HBM) -> Any:
    """A CSR matrix whose sorted rows list each node and those that share a factor with it."""
    from scipy import sparse

    graph = graphs.adjacency(hbm.n_nodes, graphs.clique_edges(hbm.topology.factors))
    return (graph + sparse.eye_array(hbm.n_nodes, dtype=bool, format="csr")).sorted_indices()


def neighbourhoods(hbm: HBM, adjacency: Any, centres: np.ndarray) -> Iterator[Neighbourhoods]:
    """One batch for each size of neighbourhood among `centres`."""
    from scipy import sparse

    sizes = np.diff(adjacency.indptr)[centres]
    for size in np.unique(sizes):
        batch = centres[sizes == size]
        around = adjacency.indices[adjacency.indptr[batch][:, None] + np.arange(size)]
        row_of = np.full(hbm.n_nodes, -1)
        row_of[batch] = np.arange(len(batch))
        total, bits = np.zeros((len(batch), 1 << size)), bit_table(size).T.astype(np.int32)
        for nodes, tables in hbm.groups:
            factors, columns = np.nonzero(row_of[nodes] >= 0)
            rows = row_of[nodes[factors, columns]]
            index = np.zeros((1, 1), np.int32)
            for members in nodes[factors].T:
                index = 2 * index + bits[(around[rows] < members[:, None]).sum(axis=1)]
            entries = np.ones(len(rows)), (rows, np.arange(len(rows)))
            owners = sparse.csr_array(entries, (len(batch), len(rows)))
            total += owners @ tables[factors[:, None], index]
        yield Neighbourhoods(around, (around < batch[:, None]).sum(axis=1), total)
