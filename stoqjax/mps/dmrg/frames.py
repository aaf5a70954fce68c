"""Where a sweep's arrays lie: on the host as they come, or on a card in a few padded shapes."""

from typing import TypeVar

import jax
import numpy as np

from stoqjax.arrays import Array
from stoqjax.mps.dmrg.chains import Chain, padded, resized
from stoqjax.mps.dmrg.sectors import Charges, Lookup, look_up
from stoqjax.mps.operators import MPO
from stoqjax.runtime.hardware import hardware

# With smaller bonds the host is done before a card's programs are compiled.
FEWEST_CARD_STATES = 192
_CARD_SIZES = 32

_Tree = TypeVar("_Tree")


class Frame:
    """On a card each size is the largest so far, so that all sites share their programs."""

    def __init__(self, mpo: MPO, chain: Chain, bond: int) -> None:
        self._is_on_card = not hardware().is_cpu and bond >= FEWEST_CARD_STATES
        self._modulus, self._channels = mpo.symmetry.modulus, max(map(len, mpo.tensors))
        self._size, self._sectors = 0, max(map(len, chain.charges))
        self.size(max(tensor.shape[2] for tensor in chain.tensors))

    def size(self, size: int) -> int:
        self._size = max(self._size, size + -size % _CARD_SIZES)
        return self._size if self._is_on_card else size

    def sectors(self, count: int) -> int:
        self._sectors = max(self._sectors, count)
        return self._sectors if self._is_on_card else count

    def channels(self, count: int) -> int:
        return self._channels if self._is_on_card else count

    def site(self, tensor: np.ndarray) -> np.ndarray:
        return padded(tensor, (self.channels(len(tensor)), self.channels(tensor.shape[1]), 2, 2))

    def find(self, known: Charges, wanted: Charges, less: Charges | None = None) -> Lookup:
        return look_up(known, wanted, less, self._modulus, self.sectors(len(wanted)))

    def kets(self, charges: Charges, shifts: Charges) -> Lookup:
        """The sector that each coupling takes each of these from."""
        padding = (0,) * (self.channels(2 + len(shifts)) - 2 - len(shifts))
        return self.find(charges, charges, shifts + padding)

    def empty(self) -> Array:
        """The operators of a block of no sites."""
        shape = self.channels(2), self.sectors(1), self.size(1), self.size(1)
        return self.placed(np.eye(2, 1).reshape(2, 1, 1, 1), shape)

    def tensor(self, tensor: np.ndarray, rows: int) -> Array:
        tensor = resized(tensor, rows, self.size(tensor.shape[2]))
        return self.placed(tensor, (self.sectors(len(tensor)), *tensor.shape[1:]))

    def placed(self, array: np.ndarray, shape: tuple[int, ...]) -> Array:
        if not self._is_on_card:
            return array
        with jax.enable_x64(True):
            return jax.device_put(padded(array, shape))

    def fetched(self, tree: _Tree) -> _Tree:
        return jax.device_get(tree) if self._is_on_card else tree
