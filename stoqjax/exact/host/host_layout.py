"""Flat NumPy tables seen as batches of matrices, with as little copying as possible."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from stoqjax.exact.plan.tree import Nodes, strides_of

# Tables are permuted in pieces of this many bits, so that the index stays in cache.
PIECE_BITS = 13
# NumPy's own strided copy is quicker once the last axis is this many contiguous bits.
RUN_BITS = 5
# Smaller tables come from NumPy. A slab is the largest block that glibc keeps for reuse.
POOLED_ENTRIES = 2**15
SLAB_ENTRIES = 2**22 - 2**12


class Pool:
    """Memory for one run's tables. Touching fresh pages takes longer than the arithmetic."""

    def __init__(self) -> None:
        self.free: dict[int, list[memoryview]] = defaultdict(list)
        self.slab = np.empty(0)

    def empty(self, size: int) -> np.ndarray:
        if size < POOLED_ENTRIES:
            return np.empty(size)
        free = self.free[size]
        if not free:
            if len(self.slab) < size:
                for other in self.free.keys() - {size}:
                    if other > SLAB_ENTRIES:
                        self.free[other].clear()
                self.slab = np.empty(max(size, SLAB_ENTRIES))
            free.append(self.slab[:size].data)
            self.slab = self.slab[size:]
        memory = free.pop()
        table = np.asarray(memory)
        weakref.finalize(table, free.append, memory)
        return table


class _Permutation:
    """Reads a flat table in the order of bits with these strides, highest first."""

    def __init__(self, strides: tuple[int, ...]) -> None:
        self.strides = strides
        self.is_identity = _is_run(strides) and strides[-1:] in ((), (1,))
        self.is_strided = len(strides) > PIECE_BITS and _is_run((*strides[-RUN_BITS:], 0.5))
        if not (self.is_identity or self.is_strided):
            self.starts = offsets_of(strides[:-PIECE_BITS]).tolist()
            self.index = offsets_of(strides[-PIECE_BITS:])

    def __call__(self, table: np.ndarray, pool: Pool) -> np.ndarray:
        if self.is_identity:
            return table
        if len(self.strides) <= PIECE_BITS:
            return table.take(self.index, mode="wrap")
        out = pool.empty(1 << len(self.strides))
        if self.is_strided:
            shape, steps = (2,) * len(self.strides), [table.itemsize * s for s in self.strides]
            out.reshape(shape)[...] = np.ndarray(shape, float, table, 0, steps)
        else:
            for start, piece in zip(self.starts, out.reshape(len(self.starts), -1), strict=True):
                table[start:].take(self.index, out=piece, mode="wrap")
        return out


_permutation = lru_cache(1024)(_Permutation)


def _is_run(strides: Sequence[float]) -> bool:
    return all(high == 2 * low > 0 for high, low in pairwise(strides))


def offsets_of(strides: Sequence[int]) -> np.ndarray:
    offsets = np.zeros(1 << len(strides), np.intp)
    for bit, stride in enumerate(strides[::-1]):
        np.add(offsets[: 1 << bit], stride, out=offsets[1 << bit : 2 << bit])
    return offsets


class View:
    """A flat table seen as a batch of matrices, with one axis for each group of nodes."""

    def __init__(self, layout: Nodes, groups: tuple[Nodes, Nodes, Nodes]) -> None:
        self.layout, self.axes = layout, (0, 1, 2)
        # BLAS reads a matrix in place, transposed or not, if either of its axes is contiguous.
        if len(layout) > PIECE_BITS:
            if layout[-1] in groups[1]:
                self.axes = (0, 2, 1)
            if groups[self.axes[1]] + groups[0] + groups[self.axes[2]] == layout:
                self.axes = (self.axes[1], 0, self.axes[2])
        first, second, third = stored = [groups[axis] for axis in self.axes]
        self.nodes, stride = first + second + third, strides_of(layout)
        self.shape = tuple([1 << len(group) for group in stored])
        self.inverse_axes = tuple(map(self.axes.index, range(3)))
        self.permutation = _permutation(tuple([stride.get(node, 0) for node in self.nodes]))
        # Most tables are so small that each call costs more than their entries do.
        self.is_small = len(self.nodes) <= PIECE_BITS
        is_gathered = self.is_small and not self.permutation.is_identity
        self.index = self.permutation.index.reshape(self.shape) if is_gathered else None

    def read(self, table: np.ndarray, pool: Pool) -> np.ndarray:
        if self.is_small:
            return table.reshape(self.shape) if self.index is None else table[self.index]
        return self.permutation(table, pool).reshape(self.shape).transpose(self.inverse_axes)

    @cached_property
    def _inverse(self) -> _Permutation:
        stride = strides_of(self.nodes)
        missing = [node for node in self.nodes if node not in self.layout]
        return _permutation(tuple([stride[node] for node in (*missing, *self.layout)]))

    def write(self, viewed: np.ndarray, pool: Pool) -> np.ndarray:
        """The transpose of `read`."""
        table = self._inverse(viewed.transpose(self.axes).ravel(), pool)
        if len(self.nodes) == len(self.layout):
            return table
        return table.reshape(-1, 1 << len(self.layout)).sum(axis=0)
