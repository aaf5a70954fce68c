"""Array plumbing shared by every package.

Concrete weights stay on the host in float64, because each eager JAX operation costs a compilation
and rounds to float32. The same code serves tracers by asking `namespace` which module to use.
"""

import dataclasses
import hashlib
import numbers
from functools import cached_property
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.errors import InvalidInput

# Annotations add the kind of entry and the shape, as in `Int8[Array, "nodes chains"]`.
Array: TypeAlias = np.ndarray | jax.Array
Scalar: TypeAlias = Array | np.number | np.bool_ | float
# One key, such as `jax.random.key(0)`.
Key: TypeAlias = jax.Array

# What stands for bit 0 and for bit 1 in bits, in spins and in a two-level image.
CODINGS = ((0, 1), (-1, 1), (0, 255))
# Entries handled at once, so that temporaries stay in the cache.
_CHUNK = 1 << 17


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def check_fixed(caller: str, *trees: Any) -> None:
    """Refuse tracers on behalf of a function that plans its work from the values."""
    if is_traced(*trees):
        raise InvalidInput(
            f"{caller} runs on the host, so jax.jit, jax.grad and jax.vmap cannot trace its "
            "arguments; call it outside them, or use expectation, which they can trace"
        )


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a tracer, else `numpy`."""
    return jnp if is_traced(*trees) else np


def real_array(values: Any, what: str) -> Array:
    """A float64 copy of `values`, or a float JAX array if they hold tracers."""
    if not isinstance(values, np.ndarray) and is_traced(values):
        return jnp.asarray(values, dtype=float)
    try:
        array = np.asarray(values)
        real = np.array(array.real, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} must be a rectangular array of numbers ({error})") from None
    if np.iscomplexobj(array) and np.any(array.imag != 0):
        raise InvalidInput(f"{what} must be real, but has an imaginary part")
    return real


def whole_number(value: Any, what: str, minimum: int = 0) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InvalidInput(f"{what} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def positive_number(value: Any, what: str) -> float:
    number = real_array(value, what)
    if number.ndim or not 0 < number < np.inf:
        raise InvalidInput(f"{what} must be a positive, finite number, not {value!r}")
    return float(number)


def is_bit(values: Array) -> Array:
    """Which entries are 0 or 1, whatever their type."""
    numbers = values.astype(np.int8) if values.dtype == bool else values
    return (numbers == 0) | (numbers == 1)


def as_bits(values: Any, name: str) -> np.ndarray:
    """A new int8 array of bits, from 0/1, spins (+1 is bit 1), booleans or the levels 0/255."""
    array = _numeric(values, name)
    rows = np.atleast_1d(array)
    bits = np.empty(rows.shape, dtype=bool)
    step = max(1, _CHUNK * len(rows) // max(1, rows.size))
    faults = []
    for low, high in CODINGS:
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            known = np.equal(chunk, high, out=bits[start : start + step]) | (chunk == low)
            if not known.all():
                faults.append(start * rows[0].size + int(known.argmin()))
                break
        else:
            return bits.view(np.int8).reshape(array.shape)
    # The coding that fits for longest is the one that was meant.
    place = np.unravel_index(max(faults), array.shape)
    raise InvalidInput(
        f"{name} must hold only 0/1, only -1/+1, booleans or the two levels 0/255, but has "
        f"{array[place]} at {list(map(int, place))}; {_remedy(array[place])}"
    )


def _numeric(values: Any, name: str) -> np.ndarray:
    try:
        if np.ma.is_masked(values):
            values = values.astype(np.float32).filled(np.nan)
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        return array.astype(np.float64) if array.dtype.kind in "OSUT" else array
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{name} must be a rectangular array of bits ({error})") from None


def _remedy(value: Any) -> str:
    if value != value:
        return "drop or fill in the rows with missing values"
    if any(value == level for coding in CODINGS for level in coding):
        return "use one of these codings throughout"
    return "threshold grey levels first, as in `data > data.max() / 2`, and drop labels and counts"


def key_words(key: Any) -> Array:
    """The uint32 words of one JAX key."""
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise InvalidInput(
            f"the first argument must be one key, such as jax.random.key(0), not {key!r:.60}"
        )
    return namespace(words).asarray(words)


def bit_table(width: int) -> np.ndarray:
    """All bit strings as rows, shape (2**width, width), with column 0 most significant."""
    return (np.arange(1 << width)[:, None] >> np.arange(width - 1, -1, -1)) & 1


class Static:
    """Base for frozen dataclasses (with `eq=False`) of index arrays: equal when their content is.

    Such objects can be static fields of pytrees and keys of plan caches.
    """

    @cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256()

        def absorb(item: Any) -> None:
            if isinstance(item, Static):
                digest.update(item._digest)
            elif isinstance(item, np.ndarray):
                digest.update(f"{item.dtype}{item.shape}".encode())
                digest.update(np.ascontiguousarray(item).data)
            elif isinstance(item, tuple):
                digest.update(f"({len(item)}".encode())
                for part in item:
                    absorb(part)
            else:
                digest.update(f"{item!r},".encode())

        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            absorb(getattr(self, field.name))
        return digest.digest()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._digest == self._digest


def segment_sum(values: Array, segments: Array, count: int) -> Array:
    """Add the rows of `values` that share an entry of `segments`."""
    if is_traced(values):
        return jax.ops.segment_sum(values, segments, count)
    total = np.zeros((count, *values.shape[1:]), dtype=values.dtype)
    np.add.at(total, segments, values)
    return total


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted distinct rows of non-negative integers, and the position of each row among them.

    Rows are folded into single integers, which is many times quicker than `np.unique(axis=0)`.
    """
    keys = np.zeros(len(rows), dtype=np.int64)
    bound = int(rows.max(initial=0)) + 1
    for column in rows.T:
        if int(keys.max(initial=0)) >= 2**62 // bound:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys * bound + column
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], inverse


def ranks_within(counts: np.ndarray) -> np.ndarray:
    """`0..counts[0]-1`, then `0..counts[1]-1`, and so on."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def reordering(order: np.ndarray) -> np.ndarray:
    """Table indices, shape (..., 2**k), that list a table with its bits in a new order.

    New bit `j` is old bit `order[..., j]`.
    """
    width = order.shape[-1]
    return (1 << (width - 1 - order)) @ bit_table(width).T
