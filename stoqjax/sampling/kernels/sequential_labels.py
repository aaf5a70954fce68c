"""Union-find by Numba, as an operation inside a CPU's XLA programs.

XLA calls it through its foreign function interface, so a call needs neither Python nor its lock,
as a callback would, and threads and devices label their chains side by side.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import numba
import numpy as np
from jaxtyping import Bool, Int, UInt8
from numba.extending import intrinsic

from stoqjax.arrays import Array
from stoqjax.runtime.sequential import compiled, flatten, join

_TARGET = "stoqjax_label"
# The bonds between two rounds of unions.
_BATCH = 1024

# The structures of xla/ffi/api/c_api.h at this version, whose layout later ones only extend.
# Each field is named by its place in words of 64 bits.
_VERSION = 0, 3
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 1, 9, 14
_EXTENSION_KIND, _EXTENSION_METADATA, _ASKS_FOR_METADATA = 1, 3, 1
_METADATA_VERSION = 3
_BUFFER_DATA, _BUFFER_SHAPE = 3, 5


def label(
    lower: Int[Array, " edges"],
    upper: Int[Array, " edges"],
    bonds: Bool[Array, "edges chains"],
    nodes: int,
) -> Int[jax.Array, "nodes chains"]:
    roots = jax.ShapeDtypeStruct((nodes, bonds.shape[1]), np.int32)
    call = jax.ffi.ffi_call(_TARGET, roots, vmap_method="sequential")
    return call(lower.astype(np.int32), upper.astype(np.int32), bonds)


@compiled
def _label(
    lower: Int[np.ndarray, " edges"],
    upper: Int[np.ndarray, " edges"],
    bonds: UInt8[np.ndarray, " edges*chains"],
    parents: Int[np.ndarray, " nodes*chains"],
    chains: int,
) -> None:
    """If edges are sorted by their upper ends, most bonds end at a root, and need one write.

    That pass is vectorised over chains. It notes each other bond as two nodes in one word.
    """
    for node in range(len(parents)):
        parents[node] = node
    undone, count = np.empty(_BATCH + chains, np.int64), 0
    for edge in range(len(lower)):
        low, high, row = lower[edge] * chains, upper[edge] * chains, edge * chains
        for chain in range(chains):
            # Unsigned indices cannot count from the end, a case that would stop the vectoriser.
            target, parent = parents[np.uint64(low + chain)], parents[np.uint64(high + chain)]
            is_tied = bonds[np.uint64(row + chain)] != 0
            parent = target if is_tied & (parent == np.int32(high + chain)) else parent
            parents[np.uint64(high + chain)] = parent
            pair = np.int64(target) << 32 | parent
            undone[np.uint64(count + chain)] = pair if is_tied & (parent != target) else 0
        count += chains
        if count >= _BATCH or edge == len(lower) - 1:
            _join_pairs(parents, undone[:count])
            count = 0
    flatten(parents)


@compiled
def _join_pairs(parents: Int[np.ndarray, " nodes"], pairs: Int[np.ndarray, " pairs"]) -> None:
    """Words that are 0 are first squeezed out, since a branch on them could not be predicted."""
    count = 0
    for index in range(len(pairs)):
        pair = pairs[index]
        pairs[np.uint64(count)] = pair
        count += pair != 0
    for index in range(count):
        join(parents, pairs[index] >> 32, pairs[index] & 0xFFFFFFFF)


def _address_as_pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(numba.types.intp), build


_pointer = cast(Callable[[int], Any], intrinsic(_address_as_pointer))


@compiled
def _field(address: int, place: int) -> int:
    return numba.carray(_pointer(address), place + 1, np.int64)[place]


@compiled
def _buffer(buffers: int, index: int) -> tuple[Any, int]:
    """The data of one of a list of buffers, and the address of its shape."""
    buffer = _field(buffers, index)
    return _pointer(_field(buffer, _BUFFER_DATA)), _field(buffer, _BUFFER_SHAPE)


@numba.cfunc("intp(intp)", cache=True)
def _handler(frame: int) -> int:
    """Returns a null pointer to an error. XLA's first call asks for the interface's version."""
    extension = _field(frame, _FRAME_EXTENSION)
    if extension and _field(extension, _EXTENSION_KIND) & 0xFFFFFFFF == _ASKS_FOR_METADATA:
        address = _field(extension, _EXTENSION_METADATA) + 8 * _METADATA_VERSION
        version = numba.carray(_pointer(address), 2, np.int32)
        version[0], version[1] = _VERSION
        return 0
    arguments, results = _field(frame, _FRAME_ARGUMENTS), _field(frame, _FRAME_RESULTS)
    (bonds, bonds_shape), (roots, roots_shape) = _buffer(arguments, 2), _buffer(results, 0)
    edges, chains = _field(bonds_shape, 0), _field(bonds_shape, 1)
    _label(
        numba.carray(_buffer(arguments, 0)[0], edges, np.int32),
        numba.carray(_buffer(arguments, 1)[0], edges, np.int32),
        numba.carray(bonds, edges * chains, np.uint8),
        numba.carray(roots, _field(roots_shape, 0) * chains, np.int32),
        chains,
    )
    return 0


jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler.ctypes), platform="cpu")
