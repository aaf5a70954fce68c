"""Products and eigenvectors of matrices that split into sectors, for NumPy and JAX arrays alike.

Sectors lie along one axis and are padded with zeros to one size, so that each operation is a few
batched calls whatever the charge. An operator is stored by the sector of its bra. Where sectors are
many and large, the host goes through them one by one instead, and skips the padding.
"""

import itertools
from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array
from stoqjax.mps.operators import COUPLINGS, IDENTITY, OWN

Charges = tuple[int, ...]
Operators = Float[Array, "channels sectors size size"]
Matrices = Float[Array, "sectors rows columns"]
Site = Float[np.ndarray, "before after bra ket"]

_LEAST_UNEVEN_SIZE = 30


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


class Ragged(NamedTuple):
    """Operators on the host without their padding, as a part for each of `_blocks(kets)`."""

    parts: list[Float[np.ndarray, "rows channels columns"]]
    kets: Lookup
    size: int

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def filled(operators: Operators | Ragged) -> Operators:
    """With the padding."""
    if not isinstance(operators, Ragged):
        return operators
    made = np.zeros((*operators.kets.places.shape, operators.size, operators.size))
    for (channels, bra, _), part in zip(_blocks(operators.kets), operators.parts, strict=True):
        made[channels, bra, : len(part), : part.shape[2]] = part.swapaxes(0, 1)
    return made


def diagonals(operators: Operators | Ragged, kets: Lookup) -> Float[Array, "channels sectors size"]:
    """Zero for the operators that change the sector."""
    if not isinstance(operators, Ragged):
        stays = kets.places == np.arange(kets.places.shape[1])[None]
        return operators.diagonal(0, 2, 3) * stays.astype(float)[:, :, None]
    made = np.zeros((*kets.places.shape, operators.size))
    for (channels, bra, ket), part in zip(_blocks(kets), operators.parts, strict=True):
        if bra == ket:
            made[channels, bra, : len(part)] = part.diagonal(0, 0, 2)
    return made


class Joined:
    """A block and a site, with the site's bit as the slower index.

    `parents` are the block's sectors, for each bit of the site and each sector of the two. `own` is
    their Hamiltonian, and `real` marks the rows that are not padding.
    """

    def __init__(self, operators: Operators, site: Site, parents: Lookup) -> None:
        self._operators, self._site, self._parents = operators, site, parents
        marks = operators[IDENTITY].diagonal(0, 1, 2)[parents.places] * parents.present[..., 0]
        self.real = marks.swapaxes(0, 1).reshape(marks.shape[1], -1)
        self._padded: Operators | None = None
        if _is_uneven(self.real):
            self._sizes = list(zip(*map(_extents, marks), strict=True))
            self._halves = [self._rows(sector) for sector in range(len(self.real))]
            self.own: Matrices = np.zeros((*self.real.shape, self.real.shape[1]))
            for own, halves in zip(self.own, self._halves, strict=True):
                for part, half in zip(own.reshape(2, -1, 2, len(own) // 2), halves, strict=True):
                    part[: half.shape[2]] = half[OWN].swapaxes(0, 1)
        else:
            self._padded = self._all()
            self.own = self._padded[OWN]

    def couplings(self, vectors: Matrices, kets: Lookup) -> Operators | Ragged:
        """Those across the next cut, between these vectors."""
        if self._padded is not None:
            return rotated(self._padded[COUPLINGS], vectors, kets)
        columns, size = _extents(np.count_nonzero(vectors, axis=1)), vectors.shape[1] // 2
        bases = [
            np.concatenate([v[:zeros, :count], v[size : size + ones, :count]])
            for v, (zeros, ones), count in zip(vectors, self._sizes, columns, strict=True)
        ]
        parts = []
        for channels, bra, ket in _blocks(kets):
            part = np.empty((len(bases[bra]), channels.stop - channels.start, len(bases[ket])))
            (first, _), (zeros, ones) = self._sizes[bra], self._sizes[ket]
            for rows, half in zip((part[:first], part[first:]), self._halves[bra], strict=True):
                half = half[COUPLINGS][channels].transpose(1, 2, 0, 3)
                rows[..., :zeros], rows[..., zeros:] = half[0, ..., :zeros], half[1, ..., :ones]
            parts.append(_between(bases[bra], part, bases[ket]))
        return Ragged(parts, kets, vectors.shape[2])

    def _all(self) -> Operators:
        operators, site, parents = self._operators, self._site, self._parents
        before, after = site.shape[:2]
        count, size = parents.places.shape[1], operators.shape[-1]
        parts = (operators[:, parents.places] * parents.present[None]).swapaxes(0, 1)
        joined = site.transpose(2, 1, 3, 0).reshape(2, -1, before) @ parts.reshape(2, before, -1)
        joined = joined.reshape(2, after, 2, count, size, size).transpose(1, 3, 0, 4, 2, 5)
        return joined.reshape(after, count, 2 * size, 2 * size)

    def _rows(self, sector: int) -> list[Float[np.ndarray, "channels 2 rows size"]]:
        """The real rows of one sector's operators, for each bit of the site."""
        (before, after), size, halves = self._site.shape[:2], self._operators.shape[-1], []
        for bit, rows in enumerate(self._sizes[sector]):
            part = self._operators[:, self._parents.places[bit, sector], :rows]
            mixed = self._site[:, :, bit].reshape(before, -1).T @ part.reshape(before, rows * size)
            halves.append(mixed.reshape(after, 2, rows, size))
        return halves


def rotated(operators: Operators | Ragged, vectors: Matrices, kets: Lookup) -> Operators:
    """The operators between these vectors. `kets` gives each one's ket for each sector."""
    if not isinstance(operators, Ragged):
        return vectors.mT[None] @ (operators @ kets.of(vectors))
    bases = [
        v[:, :count]
        for v, count in zip(vectors, _extents(np.count_nonzero(vectors, axis=1)), strict=True)
    ]
    parts = [
        _between(bases[bra][: len(part)], part, bases[ket][: part.shape[2]])
        for (_, bra, ket), part in zip(_blocks(kets), operators.parts, strict=True)
    ]
    return filled(Ragged(parts, kets, vectors.shape[2]))


def _between(bras: Array, part: np.ndarray, kets: Array) -> np.ndarray:
    (rows, channels, columns), count = part.shape, kets.shape[1]
    half = (part.reshape(rows * channels, columns) @ kets).reshape(rows, channels * count)
    return (bras.T @ half).reshape(bras.shape[1], channels, count)


def coupled(
    left: Operators | Ragged, right: Operators | Ragged, kets: Lookup
) -> Callable[[Matrices], Matrices]:
    """What takes a state to the sum over channels of `left @ state @ right.T`."""
    if not (isinstance(left, Ragged) and isinstance(right, Ragged)):
        first, second = filled(left), filled(right).mT
        return lambda state: (first @ state[kets.places] @ second).sum(axis=0)
    steps = [
        (
            bra,
            ket,
            before.reshape(-1, before.shape[2]),
            after.reshape(len(after), -1).T,
            len(before),
            after.shape[2],
        )
        for (_, bra, ket), before, after in zip(_blocks(kets), left.parts, right.parts, strict=True)
        if before.size and after.size
    ]

    def apply(state: Matrices) -> Matrices:
        made = np.zeros(state.shape)
        for bra, ket, before, after, rows, columns in steps:
            half = before @ state[ket, : before.shape[1], :columns]
            made[bra, :rows, : after.shape[1]] += half.reshape(rows, -1) @ after
        return made

    return apply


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


def _blocks(kets: Lookup) -> list[tuple[slice, int, int]]:
    """Neighbouring channels that join the same two sectors, with those of the bra and the ket."""
    table = np.where(kets.present[..., 0, 0], kets.places, -1)
    return _runs(table.tobytes(), table.shape)


@lru_cache(1 << 12)
def _runs(table: bytes, shape: tuple[int, int]) -> list[tuple[slice, int, int]]:
    first, found = 0, []
    for row, equal in itertools.groupby(np.frombuffer(table, int).reshape(shape).tolist()):
        channels = slice(first, first := first + len(list(equal)))
        found += [(channels, bra, ket) for bra, ket in enumerate(row) if ket >= 0]
    return found
