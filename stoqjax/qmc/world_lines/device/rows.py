"""Array operations on one row for each chain, which keeps what a chain reads close together."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from stoqjax.arrays import Array
from stoqjax.runtime.ops import column, take
from stoqjax.runtime.random import Stream

Indices: TypeAlias = Int[jax.Array, "chains count"]
Marks: TypeAlias = Bool[jax.Array, "chains count"]
# The pointers that a piece follows in a round. More would hardly save rounds.
_HOPS = 7
# The slots of a merge that share one search of the whole rows.
_STRIDE = 32


def numbers(n_chains: int, count: int) -> Indices:
    return lax.broadcasted_iota(np.int32, (n_chains, count), 1)


def pick(
    rows: Shaped[Array, "chains width"], indices: Int[jax.Array, "*trials chains count"]
) -> Shaped[jax.Array, "*trials chains count"]:
    chains = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 2)
    return take(rows.reshape(-1), indices + rows.shape[1] * chains)


def transposed(array: Shaped[Array, "rows columns"]) -> Shaped[jax.Array, "columns rows"]:
    """By a gather. XLA would answer `.T` by laying out half of a sweep's arrays the other way."""
    rows, columns = array.shape
    return take(array.reshape(-1), numbers(columns, rows) * columns + column(0, columns))


def running_count(marks: Marks) -> Indices:
    return lax.cumsum(marks.astype(np.int32), axis=1)


def words(stream: Stream, counters: Indices) -> list[UInt32[jax.Array, "chains count"]]:
    return [word[0] for word in _by_row(stream).words(counters[None])]


def uniform(stream: Stream, counters: Indices) -> Float[jax.Array, "chains count"]:
    return _by_row(stream).uniform(counters[None])[0]


def _by_row(stream: Stream) -> Stream:
    return stream._replace(chains=stream.chains[:, None])


def search(
    holds: Callable[[Int[jax.Array, "trials chains count"]], jax.Array],
    low: Indices,
    high: Indices,
    span: int,
    bits: int = 1,
) -> Indices:
    """The last index that `holds`, from `low`, which counts as one, to `high`, within `span` of it.

    Each step is about a launch, and finds so many `bits` of the index by trying all their values.
    """
    digits = lax.broadcasted_iota(np.int32, (2**bits - 1, *low.shape), 0) + 1
    for power in reversed(range(0, span.bit_length(), bits)):
        trials = jnp.minimum(low[None] + (digits << power), high[None])
        low = jnp.where(holds(trials), trials, low[None]).max(axis=0)
    return low


def merged(first: Indices, second: Indices) -> tuple[Indices, Indices]:
    """For each slot of the merged rows, the next place in each. On a tie, the second goes first.

    Both are sorted and end with the same largest value. This is the merge path of Green, McColl
    and Bader (2012): some slots search all of it, and the others search on from those.
    """
    (n_chains, n_first), n_second = first.shape, second.shape[1]

    def taken(slots: Indices, low: Indices, high: Indices, span: int, bits: int) -> Indices:
        def holds(count: jax.Array) -> jax.Array:
            rest = jnp.minimum(slots[None] - count, n_second - 1)
            return pick(first, jnp.maximum(count - 1, 0)) < pick(second, rest)

        low, high = jnp.maximum(low, slots - n_second), jnp.minimum(high, n_first - 1)
        return search(holds, low, high, span, bits)

    slots = numbers(n_chains, n_first + n_second)
    few = slots[:, ::_STRIDE]
    low = pick(taken(few, 0 * few, few, min(n_first, n_second), 4), slots // _STRIDE)
    count = taken(slots, low, low + slots % _STRIDE, _STRIDE - 1, 1)
    return count, jnp.minimum(slots - count, n_second - 1)


def positions(values: Indices, count: int) -> Indices:
    """Where each number below `count` stands, or 0 if nowhere. None may stand twice in a row."""
    size = len(values) * count
    places = jnp.where(values < count, values + count * column(0, len(values)), size)
    targets = jnp.zeros(size, np.int32).at[places]
    found = targets.set(numbers(*values.shape), mode="drop", wrap_negative_indices=False)
    return found.reshape(-1, count)


def stable_order(keys: Indices, bound: int) -> Indices:
    """What sorts each row. One radix sort of all rows together fills a card best."""
    flat, own = (keys + bound * column(0, len(keys))).ravel(), numbers(*keys.shape).ravel()
    if bound * keys.size > 2**32:
        return lax.sort_key_val(flat, own)[1].reshape(keys.shape)
    # Sorting one array is several times quicker than sorting two.
    length = np.uint32(keys.shape[1])
    packed = flat.astype(np.uint32) * length + own.astype(np.uint32)
    return (lax.sort(packed) % length).astype(np.int32).reshape(keys.shape)


def lowest_joined(
    first: Indices, second: Indices, count: int, rounds: int
) -> tuple[Indices, Bool[jax.Array, " chains"]]:
    """The lowest member of each piece's cluster, and whether so many rounds have found them all.

    A round hangs the higher parent of each edge under the lower, and then shortens all branches
    (after Shiloach and Vishkin, 1982). Parents never leave their cluster, so they are its lowest
    member once no edge joins two different ones.
    """
    size, offsets = len(first) * count, count * column(0, len(first))

    def ends(parents: jax.Array) -> tuple[jax.Array, jax.Array]:
        return take(parents, first + offsets), take(parents, second + offsets)

    # A loop would take twice the launches.
    parents = jnp.arange(size, dtype=np.int32)
    for _ in range(rounds):
        one, other = ends(parents)
        # Settled edges aim past the end, so that they do not queue up to write to their root.
        higher = parents.at[jnp.where(one == other, size, jnp.maximum(one, other))]
        hooked = higher.min(jnp.minimum(one, other), mode="drop", wrap_negative_indices=False)
        parents = hooked
        for _hop in range(_HOPS):
            parents = take(hooked, parents)
    return parents.reshape(-1, count) - offsets, jnp.equal(*ends(parents)).all(axis=1)
