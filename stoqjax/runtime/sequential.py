"""Loops that are sequential by nature, compiled by Numba for one core of the host.

Importing Numba takes a while, so modules that import this one are imported on first use. Numba
cannot type an assignment expression, and its cache sees changes to a function's own file alone.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from jaxtyping import Int, UInt64

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A generator is an array of one counter, which starts from a word of `runtime.random`.
Counter = UInt64[np.ndarray, "1"]
_STRIDE = np.uint64(0x9E3779B97F4A7C15)


# Wrappers for Python take longer to compile than most of the functions that they would wrap.
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def compiled(function: _Function, **options: bool) -> _Function:
    """Cached on disk, and free of the interpreter's lock, so that threads share the cores."""
    settings: dict[str, Any] = {"cache": True, "nogil": True, "error_model": "numpy", **options}
    return cast(_Function, numba.njit(**settings)(function))


def inner(function: _Function) -> _Function:
    """`compiled`, for a function that only compiled code calls."""
    return compiled(function, **_INNER)


def in_place(function: _Function) -> _Function:
    """`inner`, for a function that allocates nothing, and so need not count references."""
    return compiled(function, _nrt=False, **_INNER)


def counters(rng: np.random.Generator, count: int) -> list[Counter]:
    return list(rng.integers(0, 2**64, (count, 1), np.uint64))


@in_place
def word_at(counter: np.uint64, offset: int) -> np.uint64:
    """SplitMix64 (Steele, Lea and Flood, 2014). Loops over `offset` are vectorised."""
    word = counter + np.uint64(offset) * _STRIDE
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@in_place
def reserve(rng: Counter, count: int) -> np.uint64:
    """A counter for `word_at`, whose next `count` words no other draw will use."""
    counter = rng[0]
    rng[0] = counter + np.uint64(count) * _STRIDE
    return counter


@compiled
def words(rng: Counter, count: int) -> UInt64[np.ndarray, " count"]:
    found, counter = np.empty(count, np.uint64), reserve(rng, count)
    for index in range(count):
        found[index] = word_at(counter, index)
    return found


@in_place
def uniform(rng: Counter) -> float:
    """A number strictly between 0 and 1."""
    return (np.int64(word_at(reserve(rng, 1), 0) >> np.uint64(12)) + 0.5) * 2.0**-52


@in_place
def root(parents: Int[np.ndarray, " nodes"], node: int) -> int:
    """The find of union-find, with path halving."""
    parent = parents[np.uint32(node)]
    while parents[np.uint32(parent)] != parent:
        grandparent = parents[np.uint32(parent)]
        parents[np.uint32(node)] = grandparent
        node, parent = grandparent, parents[np.uint32(grandparent)]
    return parent


@in_place
def join(parents: Int[np.ndarray, " nodes"], first: int, second: int) -> int:
    """Unite two sets under the lower root, and return it. No parent is above its child."""
    first, second = root(parents, first), root(parents, second)
    lower = min(first, second)
    parents[np.uint32(max(first, second))] = lower
    return lower


@in_place
def flatten(parents: Int[np.ndarray, " nodes"]) -> None:
    """Make every parent a root: the lowest node of its set."""
    for node in range(len(parents)):
        parents[node] = parents[np.uint32(parents[node])]
