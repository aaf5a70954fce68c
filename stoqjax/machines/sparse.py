"""The weights between two layers, when most of them are absent."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array, Static, namespace
from stoqjax.errors import InvalidInput
from stoqjax.machines.pairwise import finite_array
from stoqjax.machines.segments import SegmentSum
from stoqjax.storage import storable


@storable
@dataclass(frozen=True, eq=False)
class Pattern(Static):
    """Where a matrix has entries. Repeated positions add up."""

    shape: tuple[int, int]
    rows: np.ndarray
    columns: np.ndarray

    @cached_property
    def column_sums(self) -> SegmentSum:
        return SegmentSum.of(self.columns, self.shape[1])


@storable
@struct.dataclass
class SparseWeights:
    """A matrix with a static pattern, so that `values` alone is traced and trained."""

    pattern: Pattern = struct.field(pytree_node=False)
    values: Array

    # Makes NumPy hand `array @ weights` to `__rmatmul__`.
    __array_ufunc__ = None

    @classmethod
    def from_entries(
        cls, shape: tuple[int, int], rows: Any, columns: Any, values: Array
    ) -> "SparseWeights":
        """Build, unchecked, from the position and value of each entry."""
        size = (int(shape[0]), int(shape[1]))
        return cls(Pattern(size, np.asarray(rows, np.int32), np.asarray(columns, np.int32)), values)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def T(self) -> "SparseWeights":
        n_rows, n_columns = self.shape
        rows, columns = self.pattern.rows, self.pattern.columns
        return self.from_entries((n_columns, n_rows), columns, rows, self.values)

    def __repr__(self) -> str:
        return f"SparseWeights(shape={self.shape}, entries={len(self.pattern.rows)})"

    def toarray(self) -> Array:
        flat = np.ravel_multi_index((self.pattern.rows, self.pattern.columns), self.shape)
        if namespace(self) is jnp:
            places, which = np.unique(flat, return_inverse=True)
            sums = SegmentSum.of(which, len(places))(self.values)
            zeros = jnp.zeros(self.shape, sums.dtype)
            return zeros.at[np.unravel_index(places, self.shape)].set(sums, unique_indices=True)
        return np.bincount(flat, self.values, math.prod(self.shape)).reshape(self.shape)

    def __rmatmul__(self, vectors: Array) -> Array:
        """`vectors @ weights` for vectors of shape (..., rows)."""
        gathered = jnp.asarray(vectors)[..., self.pattern.rows]
        terms = gathered * jnp.broadcast_to(self.values, gathered.shape)
        return jnp.moveaxis(self.pattern.column_sums(jnp.moveaxis(terms, -1, 0)), 0, -1)


def weight_matrix(weights: Any, what: str) -> Array | SparseWeights:
    """A checked dense matrix, or `SparseWeights` for those and for SciPy's sparse matrices."""
    if hasattr(weights, "tocoo"):
        if weights.ndim != 2:
            raise InvalidInput(f"{what} must be a matrix, not of shape {weights.shape}")
        entries = weights.tocoo()
        weights = SparseWeights.from_entries(entries.shape, entries.row, entries.col, entries.data)
    if isinstance(weights, SparseWeights):
        return SparseWeights(weights.pattern, finite_array(weights.values, what, ndim=1))
    return finite_array(weights, what, ndim=2)


def entries_of(weights: Array | SparseWeights) -> tuple[np.ndarray, np.ndarray, Array]:
    """Rows, columns and values of a dense or sparse matrix."""
    if isinstance(weights, SparseWeights):
        return weights.pattern.rows, weights.pattern.columns, weights.values
    rows, columns = np.indices(weights.shape, dtype=np.int32).reshape(2, -1)
    return rows, columns, namespace(weights).asarray(weights).reshape(-1)
