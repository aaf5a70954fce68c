"""Sums over the edges at each node, always in the same order.

A card adds a scatter's repeated indices in any order, so its float sums would not repeat.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array, namespace, ranks_within
from stoqjax.runtime.ops import pad_rows


class Segments(NamedTuple):
    """Each table lists the items of segments of about equal length, padded with a spare item.

    `places` is each segment's place among the tables' columns.
    """

    tables: list[Int[np.ndarray, "longest segments"]]
    places: Int[np.ndarray, " segments"]

    @classmethod
    def of(cls, segments: Int[np.ndarray, " items"], count: int) -> "Segments":
        lengths = np.bincount(segments, minlength=count)
        items, starts = np.argsort(segments, kind="stable"), np.cumsum(lengths) - lengths
        classes, tables = np.ceil(np.log2(np.maximum(lengths, 1))), []
        for members in (np.flatnonzero(classes == value) for value in np.unique(classes)):
            sizes = lengths[members]
            table = np.full((max(sizes.max(), 1), len(members)), len(segments), np.int32)
            ranks, columns = ranks_within(sizes), np.repeat(np.arange(len(members)), sizes)
            table[ranks, columns] = items[starts[members][columns] + ranks]
            tables.append(table)
        return cls(tables, np.argsort(np.argsort(classes, kind="stable")).astype(np.int32))

    def sum(self, values: Float[Array, "items rows"]) -> Float[Array, "segments rows"]:
        padded = pad_rows(values, len(values) + 1)
        sums = [padded[table].sum(axis=0) for table in self.tables]
        return namespace(values).concatenate(sums)[self.places]
