"""Sums over segments of rows that give the same result every time, which scatters do not."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax import graphs
from stoqjax.arrays import Array, namespace
from stoqjax.runtime.ops import pad_rows


class SegmentSum(NamedTuple):
    """Segments of like size share a table of their rows, padded with one past the last row."""

    tables: tuple[Int[Array, "width segments"], ...]
    order: Int[Array, " count"]

    @classmethod
    def of(cls, segments: Int[np.ndarray, " rows"], count: int) -> "SegmentSum":
        sizes = np.bincount(segments, minlength=count)
        ranks, classes = graphs.occurrence_ranks(segments, count), np.frexp(sizes)[1]
        tables = []
        for size_class in np.unique(classes):
            members = classes == size_class
            rows = np.flatnonzero(members[segments])
            table = np.full((sizes[members].max(), members.sum()), len(segments), np.int32)
            table[ranks[rows], (np.cumsum(members) - 1)[segments[rows]]] = rows
            tables.append(table)
        return cls(tuple(tables), np.argsort(np.argsort(classes, kind="stable")).astype(np.int32))

    def __call__(self, values: Float[Array, " rows *rest"]) -> Float[Array, " count *rest"]:
        xp = namespace(values, self)
        padded = xp.asarray(pad_rows(values, len(values) + 1))
        sums = [padded[table].sum(axis=0) for table in self.tables]
        return xp.concatenate([padded[:0], *sums])[self.order]
