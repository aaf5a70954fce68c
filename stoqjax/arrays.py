"""Array plumbing shared by every package.

Concrete weights stay on the host in float64, because each eager JAX operation costs a compilation
and rounds to float32. The same code serves tracers by asking `namespace` which module to use.
"""

import dataclasses
import hashlib
import numbers
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.errors import InvalidInput

# A NumPy array, a JAX array or a tracer.
Array = Any


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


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
