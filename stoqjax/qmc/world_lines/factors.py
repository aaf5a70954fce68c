"""Tables on any numbers of nodes, in flat arrays that compiled loops can read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from stoqjax import graphs

# The nodes and tables of some factors of one arity. The first node is the most significant bit.
Batch = tuple[Int[np.ndarray, "factors k"], Float[np.ndarray, "factors 2**k"]]
# The relative size of a difference that is rounding.
ROUNDING = 1e-12


class Rows(NamedTuple):
    """Row r is `items[starts[r] : starts[r + 1]]`."""

    starts: Int[np.ndarray, " rows+1"]
    items: Int[np.ndarray, " items"]

    @classmethod
    def of(cls, matrix: Any) -> "Rows":
        """The columns of a sparse matrix's entries."""
        matrix = matrix.tocsr()
        matrix.eliminate_zeros()
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32))

    @property
    def sizes(self) -> Int[np.ndarray, " rows"]:
        return np.diff(self.starts)

    def matrix(self, n_columns: int) -> Any:
        from scipy import sparse

        entries = np.ones(len(self.items), bool), self.items.copy(), self.starts
        return sparse.csr_array(entries, (len(self.starts) - 1, n_columns))


class Factors(NamedTuple):
    """Factor f has the table `values[offsets[f] : offsets[f + 1]]`.

    It `is_even` if flipping all its nodes changes nothing.
    """

    nodes: Rows
    offsets: Int[np.ndarray, " factors+1"]
    values: Float[np.ndarray, " entries"]
    highest: Float[np.ndarray, " factors"]
    is_even: Bool[np.ndarray, " factors"]

    @classmethod
    def of(cls, batches: Sequence[Batch]) -> "Factors":
        batches = [(np.empty((0, 1), np.int32), np.empty((0, 2))), *batches]
        bound = 1 + max(int(nodes.max(initial=0)) for nodes, _ in batches)
        nodes = Rows.of(graphs.incidence([nodes for nodes, _ in batches], bound))
        return cls(
            nodes,
            np.append(0, np.cumsum(1 << nodes.sizes)),
            np.concatenate([tables.ravel() for _, tables in batches], dtype=float),
            np.concatenate([tables.max(axis=1) for _, tables in batches], dtype=float),
            np.concatenate([is_even(tables) for _, tables in batches]),
        )


def is_even(tables: Float[np.ndarray, "factors states"]) -> Bool[np.ndarray, " factors"]:
    return np.isclose(tables, tables[:, ::-1], ROUNDING, 0).all(axis=1)
