"""Work cut into equal tiles, and the few array operations that kernels are made of.

Bits are int8 arrays of shape (slots, chains), so reading a node for all chains is one contiguous
load. A kernel loops over tiles, which keeps its data in cache and its program short.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Array, is_traced, namespace

# Stands for an infinite energy, so that differences and products with zero are never NaN.
FORBIDDEN = 1e30
# Up to this many bits, a tree of vector selections beats a gather.
SELECT_BITS = 4


@struct.dataclass
class Tiles:
    """Arrays whose first axis runs over tiles. Only the first `count` tiles are in use.

    The count is data, not shape, so machines of different sizes can share a compiled program.
    """

    arrays: Any
    count: Array

    @classmethod
    def of(cls, arrays: Any) -> "Tiles":
        return cls(arrays, np.int32(len(jax.tree.leaves(arrays)[0])))

    @property
    def capacity(self) -> int:
        return len(jax.tree.leaves(self.arrays)[0])

    def __getitem__(self, index: Array) -> Any:
        return jax.tree.map(lambda array: get(array, index), self.arrays)

    def fold(self, body: Callable[[Array, Any, Any], Any], carry: Any) -> Any:
        """Apply `body(index, tile, carry)` to each tile in turn."""
        if self.capacity == 1:
            return body(np.int32(0), self[np.int32(0)], carry)
        return loop(self.count, lambda index, carry: body(index, self[index], carry), carry)

    def with_capacity(self, capacity: int) -> "Tiles":
        return Tiles(jax.tree.map(lambda array: pad_rows(array, capacity), self.arrays), self.count)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def tile_width(count: int) -> int:
    """Rows per tile, a multiple of 32: what fits a CPU's cache, or enough to fill a GPU."""
    return min(256 if on_cpu() else 1 << 18, max(32, 1 << (count - 1).bit_length()))


def pad_rows(array: Array, rows: int) -> Array:
    if is_traced(array):
        return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def cut(array: Array, width: int) -> Array:
    """Shape (rows, ...) as (tiles, ..., width), padded with zeros."""
    padded = pad_rows(array, max(1, -(-len(array) // width)) * width)
    return namespace(array).moveaxis(padded.reshape(-1, width, *array.shape[1:]), 1, -1)


def finite_tables(tables: Array) -> Array:
    """Energies with each table's lowest at 0, and FORBIDDEN in place of infinity."""
    xp = namespace(tables)
    tables = lax.stop_gradient(tables) if is_traced(tables) else np.asarray(tables)
    tables = xp.minimum(tables, FORBIDDEN)
    lowest = tables[:, 0]
    for column in tables.T[1:] if tables.shape[1] <= 8 else [tables.min(axis=1)]:
        lowest = xp.minimum(lowest, column)  # NumPy reduces a short last axis slowly.
    return tables - lowest[:, None]


def working_precision(weights: Array) -> Array:
    return weights.astype(jax.dtypes.canonicalize_dtype(float))


def loop(count: Array, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """`fori_loop` with an int32 index, whether or not x64 is on."""
    return lax.fori_loop(
        np.int32(0), np.int32(count) if isinstance(count, int) else count, body, carry
    )


def get(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def get_rows(array: Array, start: Array, count: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, count, allow_negative_indices=False)


def put_rows(array: Array, start: Array, rows: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(array, rows, start, 0, allow_negative_indices=False)


def take(array: Array, indices: Array) -> Array:
    """A gather kept as its own loop. Fused, it would stop a CPU from vectorising its users."""
    rows = jnp.asarray(array).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return lax.optimization_barrier(rows)


def column(start: Array, count: int) -> Array:
    """The numbers from `start`, shape (count, 1)."""
    return start + lax.broadcasted_iota(jnp.int32, (count, 1), 0)


def look_up(table: Array, bits: Sequence[Array], flipped: int = 0) -> Array:
    """Entries of `table` (2**k, width) at k arrays of bits (width, chains), xor `flipped`."""
    size, width = table.shape
    if len(bits) > SELECT_BITS:
        index = jnp.zeros((), jnp.int32)
        for bit in bits:
            index = 2 * index + bit
        return take(table.reshape(-1), (index ^ flipped) * width + column(0, width))
    return select([table[entry ^ flipped][:, None] for entry in range(size)], bits)


def select(entries: list[Array], bits: Sequence[Array]) -> Array:
    """The one of 2**k entries that k arrays of bits name, the first being the most significant."""
    for bit in reversed(bits):
        is_set = bit != 0
        entries = [jnp.where(is_set, entries[i + 1], entries[i]) for i in range(0, len(entries), 2)]
    return entries[0]
