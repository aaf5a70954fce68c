"""Padding kernels of growing machines to one shape, so that they share a compiled program."""

from typing import Any

import jax
import numpy as np

from stoqjax.runtime.tiles import Tiles

# A compiled program serves machines up to this many slots, or this much growth.
_LEAST_ROOM = 1 << 16
_GROWTH = 4


class Room:
    """Remembers the shapes last handed out, and keeps to them for as long as the tiles fit."""

    def __init__(self) -> None:
        self._family: Any = None
        self._capacities: list[int] = []

    def fit(self, tree: Any, n_slots: int) -> Any:
        parts, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Tiles))
        tiled = [part for part in parts if isinstance(part, Tiles)]
        family = structure, [[a.shape[1:] for a in jax.tree.leaves(t.arrays)] for t in tiled]
        needed = [tiles.capacity for tiles in tiled]
        if family != self._family or np.greater(needed, self._capacities).any():
            growth = max(_GROWTH if n_slots < _LEAST_ROOM * _GROWTH else 1, _LEAST_ROOM // n_slots)
            self._family, self._capacities = family, [growth * capacity for capacity in needed]
        room = iter(self._capacities)
        padded = [p.with_capacity(next(room)) if isinstance(p, Tiles) else p for p in parts]
        return jax.tree.unflatten(structure, padded)
