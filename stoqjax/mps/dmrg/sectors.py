"""Products and eigenvectors of matrices that split into sectors, for NumPy and JAX arrays alike.

Sectors lie along one axis and are padded with zeros to one size, so that each operation is a few
batched calls whatever the charge. An operator is stored by the sector of its bra. Where sectors are
many and large, the host goes through them one by one instead, and skips the padding.
"""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array

Charges = tuple[int, ...]
Operators = Float[Array, "channels sectors size size"]
Matrices = Float[Array, "sectors rows columns"]

_LEAST_UNEVEN_SIZE = 36


class Lookup(NamedTuple):
    """Where some sectors lie. `present` is 0 for those that do not exist, and otherwise 1."""

    places: Int[np.ndarray, "*wanted"]
    present: Float[np.ndarray, "*wanted 1 1"]

    def of(self, array: Array) -> Array:
        return array[self.places] * self.present


@lru_cache(1 << 12)
def look_up(
    known: Charges, wanted: Charges, less: Charges | None, modulus: int, count: int
) -> Lookup:
    """Where each wanted charge lies among the known ones; with `less`, after taking each off.

    The answer is padded to `count` sectors.
    """
    table = np.full((1 if less is None else len(less), count), -1)
    where = {charge: index for index, charge in enumerate(known)}
    for row, shift in zip(table, less or (0,), strict=False):
        charges = [(charge - shift) % modulus if modulus else charge - shift for charge in wanted]
        row[: len(wanted)] = [where.get(charge, -1) for charge in charges]
    table = table[0] if less is None else table
    return Lookup(np.maximum(table, 0), (table >= 0).astype(float)[..., None, None])


def namespace(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def rotated(operators: Operators, vectors: Matrices, kets: Lookup) -> Operators:
    """The operators between these vectors. `kets` gives each one's ket for each sector."""
    if not _is_uneven(vectors):
        return vectors.mT[None] @ (operators @ kets.of(vectors))
    rows, columns = (_extents(np.count_nonzero(vectors, axis=axis)) for axis in (2, 1))
    parts = [v[:r, :c] for v, r, c in zip(vectors, rows, columns, strict=True)]
    made = np.zeros((*operators.shape[:2], vectors.shape[2], vectors.shape[2]))
    for channels, bra, ket in _runs(kets):
        block = operators[channels, bra, : rows[bra], : rows[ket]]
        made[channels, bra, : columns[bra], : columns[ket]] = parts[bra].T @ (block @ parts[ket])
    return made


def coupled(
    left: Operators, state: Matrices, right: Operators, kets: Lookup, real: tuple[Array, Array]
) -> Matrices:
    """The sum over channels of `left @ state @ right.T`. `real` marks its rows and its columns."""
    if not _is_uneven(state):
        return (left @ state[kets.places] @ right.mT).sum(axis=0)
    (rows, columns), made = map(_extents, real), np.zeros(state.shape)
    for channels, bra, ket in _runs(kets):
        half = (
            left[channels, bra, : rows[bra], : rows[ket]] @ state[ket, : rows[ket], : columns[ket]]
        )
        whole = half @ right[channels, bra, : columns[bra], : columns[ket]].mT
        made[bra, : rows[bra], : columns[bra]] += whole.sum(axis=0)
    return made


def eigh(matrices: Matrices, real: Float[Array, "sectors size"]) -> tuple[Array, Matrices, Array]:
    """Rising eigenvalues and their vectors within the `real` rows, and which of those are real.

    The padding comes last, as zeros.
    """
    xp = namespace(matrices)
    is_real = (np.arange(real.shape[1])[None] < real.sum(axis=1, keepdims=True).astype(int)).astype(
        float
    )
    if _is_uneven(matrices):
        values, vectors = np.zeros(real.shape), np.zeros(matrices.shape)
        for sector, rows in enumerate(map(np.flatnonzero, np.asarray(real))):
            found = np.linalg.eigh(matrices[sector][rows][:, rows])
            values[sector, : len(rows)], vectors[sector, rows, : len(rows)] = found
        return values, vectors, is_real
    ceiling = 1e-30 + 2 * xp.abs(matrices).sum(axis=2).max()
    padding = (ceiling * (1 - real))[:, :, None] * _identity(real.shape[1])
    values, vectors = xp.linalg.eigh(matrices + padding)
    return values * is_real, vectors * (real[:, :, None] * is_real[:, None]), is_real


def diagonal(values: Float[Array, "sectors size"]) -> Matrices:
    return values[:, :, None] * _identity(values.shape[1])


@lru_cache(8)
def _identity(size: int) -> np.ndarray:
    return np.eye(size)[None]


def _is_uneven(matrices: Matrices) -> bool:
    is_large = len(matrices) > 2 and matrices.shape[1] >= _LEAST_UNEVEN_SIZE
    return is_large and isinstance(matrices, np.ndarray)


def _extents(marks: Array) -> list[int]:
    """One past the last marked entry of each sector."""
    return ((marks > 0) * np.arange(1, marks.shape[1] + 1)).max(axis=1).tolist()


def _runs(kets: Lookup) -> Iterator[tuple[slice, int, int]]:
    """Neighbouring channels that join the same two sectors, with those of the bra and the ket."""
    first = 0
    for row, equal in itertools.groupby(
        np.where(kets.present[..., 0, 0], kets.places, -1).tolist()
    ):
        channels = slice(first, first := first + len(list(equal)))
        yield from ((channels, bra, ket) for bra, ket in enumerate(row) if ket >= 0)
