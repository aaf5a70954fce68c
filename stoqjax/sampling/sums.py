"""Sums of table entries over a state in slots, such as its energy."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Array
from stoqjax.sampling.tiles import Tiles, cut, look_up, take, tile_width, working_precision


@struct.dataclass
class FactorSum:
    """Called on bits (slots, chains), it gives one total per chain."""

    groups: tuple[Tiles, ...]

    @classmethod
    def bind(
        cls, slots: np.ndarray, groups: Iterable[tuple[np.ndarray, Array]], width: int | None = None
    ) -> "FactorSum":
        """`groups` pairs nodes (factors, k) with finite tables (factors, 2**k)."""
        tiled = []
        for nodes, tables in groups:
            rows = width or tile_width(len(nodes))
            tiled.append(Tiles.of((cut(slots[nodes], rows), cut(working_precision(tables), rows))))
        return cls(tuple(tiled))

    def __call__(self, bits: Array) -> Array:
        def add(_: Array, tile: Any, partial: Array) -> Array:
            slots, tables = lax.optimization_barrier(tile)
            return partial + look_up(tables, list(take(bits, slots)))

        total = jnp.zeros(bits.shape[1])
        for tiles in self.groups:
            lanes = jnp.zeros((tiles.arrays[0].shape[-1], bits.shape[1]))
            total = total + tiles.fold(add, lanes).sum(axis=0)
        return total
