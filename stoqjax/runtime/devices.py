"""Arrays and programs on every device of every host, by JAX's sharding.

A sharded array has one entry on its first axis for each device. Chains never talk to each other,
so a program holds no collective operation; only `fetch` does.
"""

import io
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stoqjax.arrays import Array
from stoqjax.runtime.hardware import chosen_device

_SPLIT, _WHOLE = PartitionSpec("chains"), PartitionSpec()
# By the identity of a live, immutable array, so that a run sends its weights only once.
_copies: dict[int, Array] = {}


def device_count() -> int:
    """The devices to use: all of them, unless `jax.default_device` names one."""
    return jax.device_count() if chosen_device() is None else 1


@cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("chains",))


def is_sharded(tree: Any) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return any(len(array.sharding.device_set) > 1 for array in arrays)


def shard(array: np.ndarray) -> Array:
    return _place(array, _SPLIT)


def replicate(array: Array) -> Array:
    if not isinstance(array, jax.Array):
        return _place(array, _WHOLE)
    if id(array) not in _copies:
        _copies[id(array)] = _place(array, _WHOLE)
        weakref.finalize(array, _copies.pop, id(array))
    return _copies[id(array)]


def fetch(array: Array) -> np.ndarray:
    """The whole of an array, on every host."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=True)


def host_count() -> int:
    """The processes that work together: all of them, unless `jax.default_device` names one."""
    return jax.process_count() if chosen_device() is None else 1


def host_number() -> int:
    return 0 if host_count() == 1 else jax.process_index()


def is_first_host() -> bool:
    return host_number() == 0


def from_each_host(array: np.ndarray) -> np.ndarray:
    """Every host's array of this shape, stacked. All hosts must call it together."""
    if host_count() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)


def gather_dealt(own: list[list[Any]]) -> list[list[np.ndarray]]:
    """Items that were dealt to the hosts in turn, in their first order. All must call it together.

    Each host has as many items, and each item as many arrays, of any shapes.
    """
    if host_count() == 1:
        return own
    np.savez(buffer := io.BytesIO(), *(array for item in own for array in item))
    data, width = buffer.getvalue(), len(own[0])
    lengths = from_each_host(np.frombuffer(len(data).to_bytes(8), np.uint8))
    sizes = [int.from_bytes(row.data) for row in lengths]
    rows = from_each_host(np.frombuffer(data.ljust(max(sizes) // 4 * 4 + 4, b"\0"), np.uint32))
    hosts = [
        list(np.load(io.BytesIO(row.tobytes()[:size])).values())
        for row, size in zip(rows, sizes, strict=True)
    ]
    return [host[width * turn :][:width] for turn in range(len(own)) for host in hosts]


def from_first_host(data: bytes) -> bytes:
    """The first host's bytes. All hosts must call it together."""
    if host_count() == 1:
        return data
    from jax.experimental import multihost_utils

    size = int.from_bytes(from_each_host(np.frombuffer(len(data).to_bytes(8), np.uint8))[0].data)
    if not size:
        return b""
    words = np.frombuffer(data[:size].ljust(size + -size % 4, b"\0"), np.uint32)
    return multihost_utils.broadcast_one_to_all(words).tobytes()[:size]


def on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(shared, *parts)` for a replicated first argument and sharded others."""

    def local(shared: Any, parts: Any) -> Any:
        result = function(shared, *jax.tree.map(lambda array: array[0], parts))
        return jax.tree.map(lambda array: array[None], result)

    @wraps(function)
    def sharded(shared: Any, *parts: Any) -> Any:
        return jax.shard_map(
            local, mesh=mesh(), in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT, check_vma=False
        )(shared, parts)

    return sharded


def _place(array: Array, spec: PartitionSpec) -> Array:
    """Every host holds the same `array`, and hands its own devices their parts."""
    host = np.array(array)  # A view would keep `array` alive for as long as its copies.
    sharding = NamedSharding(mesh(), spec)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
