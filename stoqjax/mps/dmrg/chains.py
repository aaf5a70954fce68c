"""A matrix product state of definite charge, as it rests on the host between sweeps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.mps.dmrg.sectors import Charges, look_up
from stoqjax.mps.states import MPS
from stoqjax.mps.symmetries import Symmetry


class Chain(NamedTuple):
    """A left-canonical state, in the order of the sites or `is_mirrored`.

    `charges[k]` lists the sectors of the first k sites. A tensor's sector is that of its columns,
    and its rows are the site's bit and then the states of the sector which that bit leaves.
    """

    charges: list[Charges]
    tensors: list[Float[np.ndarray, "sectors rows columns"]]
    is_mirrored: bool

    @property
    def total(self) -> int:
        return self.charges[-1][0]

    def dense(self, sites: np.ndarray, symmetry: Symmetry) -> MPS:
        tensors, is_before = [], np.ones((1, 1)) > 0
        for before, after, tensor in zip(
            self.charges, self.charges[1:], self.tensors, strict=False
        ):
            parents = look_up(before, after, (0, 1), symmetry.modulus, len(after))
            halves = tensor.reshape(len(after), 2, -1, tensor.shape[2]).swapaxes(0, 1)
            full = np.zeros((*is_before.shape, 2, len(after), tensor.shape[2]))
            where = parents.places, slice(None), np.arange(2)[:, None], np.arange(len(after))
            full[where] = halves * parents.present
            full, is_before = full[is_before], np.abs(tensor).sum(axis=1) > 0
            tensors.append((symmetry.basis @ full[:, :, is_before]).T.copy())
        return MPS(sites if self.is_mirrored else sites[::-1], tensors[::-1])


def padded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Cut, or filled up with zeros, to this shape."""
    if array.shape == shape:
        return array
    made, common = np.zeros(shape), tuple(map(slice, map(min, array.shape, shape)))
    made[common] = array[common]
    return made


def resized(tensor: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """A chain's tensor, for sectors of these sizes before and after it."""
    halves = tensor.reshape(len(tensor), 2, -1, tensor.shape[2])
    return padded(halves, (len(tensor), 2, rows, columns)).reshape(len(tensor), -1, columns)
