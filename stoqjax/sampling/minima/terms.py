"""A finite energy as flat arrays, which give the cost of flipping any one node."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Int8, UInt32

from stoqjax.machines import HBM

# The chains of one run: a node's bits in them fill a word.
CHAINS = 32


class Terms(NamedTuple):
    """`E = offset + biases . x + x . W . x / 2 + the entries of the wider factors' tables`.

    Row `i` of the symmetric W is `starts[i]:starts[i + 1]` of `neighbours` and `weights`. In the
    same way `use_starts` lists each node's wider factors in `uses`, `member_starts` their nodes in
    `members`, and `table_starts` their `entries`.
    """

    offset: float
    biases: Float[np.ndarray, " nodes"]
    starts: Int[np.ndarray, " nodes+1"]
    neighbours: UInt32[np.ndarray, " links"]
    weights: Float[np.ndarray, " links"]
    use_starts: Int[np.ndarray, " nodes+1"]
    uses: Int[np.ndarray, " members"]
    member_starts: Int[np.ndarray, " factors+1"]
    members: UInt32[np.ndarray, " members"]
    table_starts: Int[np.ndarray, " factors+1"]
    entries: Float[np.ndarray, " entries"]


def terms_of(hbm: HBM) -> Terms:
    from scipy import sparse

    size, offset = hbm.n_nodes, float(hbm.offset)
    biases, matrix = np.zeros(size), sparse.csr_array((size, size))
    arities, members, entries = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)]
    for nodes, tables in hbm.groups:
        tables, arity = np.asarray(tables, float), nodes.shape[1]
        offset += tables[:, 0].sum()
        if arity > 2:
            arities.append(np.full(len(nodes), arity))
            members.append(nodes.ravel())
            entries.append((tables - tables[:, :1]).ravel())
            continue
        for column in range(arity):
            alone = tables[:, 1 << (arity - 1 - column)] - tables[:, 0]
            biases += np.bincount(nodes[:, column], alone, size)
        if arity == 2:
            joint = (tables[:, 3] - tables[:, 2]) - (tables[:, 1] - tables[:, 0])
            half = sparse.csr_array((joint, (nodes[:, 0], nodes[:, 1])), (size, size))
            matrix = half + half.T
    counts, listed = np.concatenate(arities), np.concatenate(members)
    uses = np.repeat(np.arange(len(counts)), counts)[np.argsort(listed, kind="stable")]
    pairs = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data
    by_node = _starts(np.bincount(listed, minlength=size)), uses
    by_factor = _starts(counts), listed.astype(np.uint32), _starts(1 << counts)
    return Terms(offset, biases, *pairs, *by_node, *by_factor, np.concatenate(entries))


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(counts)).astype(np.int64)


def row_sums(terms: Terms, values: Float[np.ndarray, " links"]) -> Float[np.ndarray, " nodes"]:
    sums, is_filled = np.zeros(len(terms.biases)), np.diff(terms.starts) > 0
    sums[is_filled] = np.add.reduceat(values, terms.starts[:-1][is_filled])
    return sums


def packed(bits: Int8[np.ndarray, "nodes chains"]) -> UInt32[np.ndarray, "runs nodes"]:
    octets = np.ascontiguousarray(np.packbits(bits, axis=1, bitorder="little"))
    return np.ascontiguousarray(octets.view("<u4").T, np.uint32)
