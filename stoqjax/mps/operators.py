"""A sum of strings as a matrix product operator with the fewest channels."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.mps.strings import String
from stoqjax.mps.symmetries import FLIP, Symmetry
from stoqjax.mps.truncation import split

# The channels of a block's identity and of its own Hamiltonian. Couplings across the cut follow.
IDENTITY, OWN, COUPLINGS = 0, 1, slice(2, None)
_CUTOFF = 1e-28


class MPO(NamedTuple):
    """`constant + scale * W[0] W[1] ...`, from the channel `IDENTITY` to the channel `OWN`.

    `shifts[k]` is the charge that each coupling adds to the first k sites. With `has_parts`, those
    that nothing joins keep their own symmetries.
    """

    tensors: list[Float[np.ndarray, "before after bra ket"]]
    shifts: list[tuple[int, ...]]
    symmetry: Symmetry
    constant: float
    scale: float
    has_parts: bool = True

    def flips_apart(self, cut: int) -> bool:
        """Whether the sites before a cut may flip on their own, a symmetry that |+> has too."""
        return self.has_parts and self.symmetry is FLIP and 1 not in self.shifts[cut]

    def plus(self, matrix: Float[np.ndarray, "2 2"]) -> "MPO":
        """With this term on every site. It must not change the charge."""
        tensors = [tensor.copy() for tensor in self.tensors]
        for tensor in tensors:
            tensor[IDENTITY, OWN] += matrix / self.scale
        return self._replace(tensors=tensors)

    def mirrored(self) -> "MPO":
        """The same operator, read from the other end."""
        tensors = []
        for tensor in reversed(self.tensors):
            before, after = ([OWN, IDENTITY, *range(2, size)] for size in tensor.shape[:2])
            tensors.append(tensor[before][:, after].swapaxes(0, 1))
        shifts = [tuple(self.symmetry.reduced(-s) for s in row) for row in reversed(self.shifts)]
        return self._replace(tensors=tensors, shifts=shifts)


def compress(strings: Mapping[String, float], n_sites: int, symmetry: Symmetry) -> MPO:
    """At each cut, factorise the matrix of coefficients between what lies before and after it.

    Its rank is the number of couplings, which stays small for smooth long-range terms.
    """
    scale = max((abs(value) for string, value in strings.items() if string), default=1.0)
    starting: dict[int, dict[String, float]] = defaultdict(dict)
    for string, value in strings.items():
        if string:
            starting[string[0][0]][string] = value / scale
    letters = symmetry.basis.T @ symmetry.letters @ symmetry.basis
    letters[np.abs(letters) < 0.5] = 0
    # For each rest of a string, its coefficient in each channel.
    rests: dict[String, np.ndarray] = {}
    tensors, shifts = [], list[tuple[int, ...]]([()])
    for place in range(n_sites):
        width = 2 + len(shifts[-1])
        for string, value in starting[place].items():
            rests.setdefault(string, np.zeros(width))[IDENTITY] = value
        tensor, rests, added = _step(rests, place, width, symmetry)
        tensors.append(np.einsum("wlv,lst->wvst", tensor, letters.round()))
        shifts.append(added)
    return MPO(tensors, shifts, symmetry, strings.get((), 0.0), scale)


def power_of_sum(
    weights: Float[np.ndarray, " places"], power: int
) -> list[Float[np.ndarray, "before after bra ket"]]:
    """`(sum_i weights[i] Z_i) ** power`. Each channel is a power of the sum so far."""
    orders = np.array([0, power, *range(1, power)])
    binomials = np.array([[math.comb(total, part) for total in orders] for part in orders], float)
    added = np.abs(orders[None] - orders[:, None])[:, :, None]
    steps = (binomials[:, :, None] * np.array([w, -w])[None, None] ** added for w in weights)
    return [step[..., None] * np.eye(2)[None, None] for step in steps]


def _step(
    rests: dict[String, np.ndarray], place: int, width: int, symmetry: Symmetry
) -> tuple[Float[np.ndarray, "before letters after"], dict[String, np.ndarray], tuple[int, ...]]:
    columns: dict[String, np.ndarray] = defaultdict(lambda: np.zeros((width, 4)))
    for string, coefficients in rests.items():
        is_here = string[0][0] == place
        columns[string[is_here:]][:, string[0][1] * is_here] += coefficients
    ends = np.zeros((width, 4, 2))
    ends[:, :, OWN] = columns.pop((), 0)
    ends[IDENTITY, 0, IDENTITY] = ends[OWN, 0, OWN] = 1
    by_shift = defaultdict(list)
    for string in columns:
        by_shift[symmetry.reduced(-symmetry.shift(string))].append(string)
    parts, shifts, found = [ends], list[int](), dict[String, tuple[int, np.ndarray]]()
    for shift, group in by_shift.items():
        matrix = np.stack([columns[string].ravel() for string in group], axis=1)
        left, values, right, _ = split(matrix, len(matrix), _CUTOFF)
        # Rounding must not leak into rows of another charge.
        parts.append((left * matrix.any(axis=1, keepdims=True)).reshape(width, 4, -1))
        found |= {s: (2 + len(shifts), c) for s, c in zip(group, right.T * values, strict=True)}
        shifts += [shift] * len(values)
    following = {string: np.zeros(2 + len(shifts)) for string in found}
    for string, (first, coefficients) in found.items():
        following[string][first : first + len(coefficients)] = coefficients
    return np.concatenate(parts, axis=2), following, tuple(shifts)
