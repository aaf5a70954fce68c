"""Work cut into equal tiles. A loop over them keeps its data in cache and its program short."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import struct
from jaxtyping import Shaped

from stoqjax.arrays import Array, Scalar, namespace
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import get, pad_rows

# Rows are sized for this many chains.
_CHAINS = 32

_Carry = TypeVar("_Carry")


@struct.dataclass
class Tiles:
    """Arrays whose first axis runs over tiles.

    On a CPU their count is also held as data, in `used`, so that XLA leaves the loop as it is.
    """

    arrays: Any
    used: Scalar | None = None

    @classmethod
    def of(cls, arrays: Any) -> "Tiles":
        tiles = cls(arrays)
        return cls(arrays, np.int32(tiles.capacity)) if hardware().is_cpu else tiles

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    @property
    def count(self) -> Scalar:
        return self.capacity if self.used is None else self.used

    def __getitem__(self, index: Scalar) -> Any:
        return jax.tree.map(lambda array: get(array, index), self.arrays)

    def fold(self, body: Callable[[Any, Any, _Carry], _Carry], carry: _Carry) -> _Carry:
        """Apply `body(index, tile, carry)` to each tile in turn."""
        if self.capacity == 1:
            return body(np.int32(0), self[np.int32(0)], carry)
        return loop(self.count, lambda index, carry: body(index, self[index], carry), carry)


def tile_width(count: int) -> int:
    """Rows per tile, a multiple of 32. A card takes all `count` rows at once, if they fit."""
    if hardware().is_cpu:
        return min(hardware().tile // _CHAINS, max(32, 1 << (count - 1).bit_length()))
    n_tiles = max(1, -(-count // hardware().tile))
    return 32 * max(1, -(-count // (32 * n_tiles)))


def cut(array: Shaped[Array, " rows *rest"], width: int) -> Shaped[Array, "tiles *rest width"]:
    """Padded with zeros."""
    padded = pad_rows(array, max(1, -(-len(array) // width)) * width)
    return namespace(array).moveaxis(padded.reshape(-1, width, *array.shape[1:]), 1, -1)
