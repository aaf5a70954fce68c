"""Local matrices as sums of strings of one-site operators."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress

import numpy as np
from jaxtyping import Float, Int

# The place along the chain and the letter of each factor that is not the identity, in order.
String = tuple[tuple[int, int], ...]
Letters = Float[np.ndarray, "4 2 2"]

# I, Z, X and XZ, which is the real form of Y.
PAULI = np.array([np.eye(2), [[1, 0], [0, -1]], [[0, 1], [1, 0]], [[0, -1], [1, 0]]])
# I, Z, and the operators that add and remove a one.
LADDER = np.array([*PAULI[:2], [[0, 0], [1, 0]], [[0, 1], [0, 0]]])

_ROUNDING = 1e-14


def expand(
    batches: Iterable[tuple[Int[np.ndarray, " terms"], np.ndarray, np.ndarray]], letters: Letters
) -> dict[tuple[int, String], float]:
    """The coefficient of each string in each of several operators, unless it is mere rounding.

    A batch holds, for each of its terms, the operator's number, the places, and the matrix.
    """
    sums: dict[tuple[int, String], float] = defaultdict(float)
    sizes: dict[tuple[int, String], float] = defaultdict(float)
    for batch in batches:
        for key, coefficient, size in _terms(*batch, letters):
            sums[key] += coefficient
            sizes[key] += size
    return {key: total for key, total in sums.items() if abs(total) > _ROUNDING * sizes[key]}


def _terms(
    numbers: np.ndarray, places: np.ndarray, matrices: np.ndarray, letters: Letters
) -> Iterator[tuple[tuple[int, String], float, float]]:
    dual = letters / (letters**2).sum(axis=(1, 2), keepdims=True)
    locality = places.shape[1]
    coefficients = _components(matrices, dual, locality)
    rows, codes = np.nonzero(coefficients)
    sizes = _components(np.abs(matrices), np.abs(dual), locality)[rows, codes]
    words = codes[:, None] >> 2 * np.arange(locality)[::-1] & 3
    order = np.argsort(places, axis=1)[rows]
    ordered = (np.take_along_axis(part, order, axis=1) for part in (places[rows], words))
    columns = numbers[rows], *ordered, coefficients[rows, codes], sizes
    for number, where, word, value, size in zip(*(c.tolist() for c in columns), strict=True):
        yield (number, tuple(compress(zip(where, word, strict=True), word))), value, size


def _components(matrices: np.ndarray, dual: Letters, locality: int) -> np.ndarray:
    """By term and word, with the first site's letter as the most significant digit."""
    parts = matrices.reshape(len(matrices), *[2] * (2 * locality))
    for left in range(locality, 0, -1):
        parts = np.tensordot(parts, dual, ([1, 1 + left], [1, 2]))
    return parts.reshape(len(matrices), 4**locality)
