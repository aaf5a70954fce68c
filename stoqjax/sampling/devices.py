"""Arrays and programs on every device of every host, by JAX's sharding.

A sharded array has one entry on its first axis for each device. Chains never talk to each other,
so a program holds no collective operation; only `fetch` does.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from stoqjax.arrays import Array

_SPLIT, _WHOLE = PartitionSpec("chains"), PartitionSpec()
# By the identity of a live, immutable array, so that a run sends its weights only once.
_copies: dict[int, Array] = {}


def device_count() -> int:
    """The devices to use: all of them, unless `jax.default_device` names one."""
    return jax.device_count() if jax.default_device.value is None else 1


@cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("chains",))


def is_sharded(tree: Any) -> bool:
    leaf = jax.tree.leaves(tree)[0]
    return isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1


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
    """The whole of a sharded array, on every host."""
    from jax.experimental import multihost_utils

    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def on_each_device(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`function(shared, share)` for a replicated first argument and a sharded second."""

    def local(shared: Any, share: Any) -> Any:
        result = function(shared, jax.tree.map(lambda array: array[0], share))
        return jax.tree.map(lambda array: array[None], result)

    def sharded(shared: Any, share: Any) -> Any:
        return jax.shard_map(
            local, mesh=mesh(), in_specs=(_WHOLE, _SPLIT), out_specs=_SPLIT, check_vma=False
        )(shared, share)

    return sharded


def _place(array: Array, spec: PartitionSpec) -> Array:
    """Every host holds the same `array`, and hands its own devices their parts."""
    host = np.asarray(array)
    sharding = NamedSharding(mesh(), spec)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
