"""Union-find over all (slot, chain) pairs, in vector operations alone.

`parents` has shape (slots, chains) and holds flat indices into itself; no parent exceeds its child.

On a CPU, most bonds join a node that is still alone, which `hook` does a row of chains at a time.
The rest are left as bits, and `unite` works through them with work in proportion to their number.
An accelerator uses `label`, which treats all bonds at once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Int

from stoqjax.arrays import Array
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import column, get_rows, put_rows, take, unfused

WORD = 32
# Steps towards the roots per turn of a lane. A step costs a tenth of a turn.
_CLIMBS = 3
_LANES = 1024
# Rounds between two tests of completion, and the pointers that a node follows in each of its jumps.
_ROUNDS, _JUMPS = 8, (3, 3)


def own_indices(slots: Array, chains: int) -> Array:
    """The flat index of each chain of `slots`, shape (rows, 1)."""
    return slots * chains + column(0, chains).T


def label(
    lower: Int[Array, " edges"],
    upper: Int[Array, " edges"],
    bonds: Bool[Array, "edges chains"],
    slots: int,
) -> Int[Array, "slots chains"]:
    """The root of each slot, which is the lowest of its cluster (after Shiloach and Vishkin, 1982).

    A round hangs the higher parent of each bond under the lower, and then shortens all branches.
    Parents never leave their cluster, so they are its root once no bond joins two different ones.
    """
    size = slots * bonds.shape[1]

    def ends(flat: Array) -> tuple[Array, Array, Array]:
        first, second = (take(flat.reshape(slots, -1), end) for end in (lower, upper))
        return jnp.minimum(first, second), jnp.maximum(first, second), bonds & (first != second)

    def one_round(_: jax.Array, flat: jax.Array) -> jax.Array:
        low, high, is_open = ends(flat)
        # Settled bonds aim past the end, so that they do not queue up to write to their root.
        flat = flat.at[jnp.where(is_open, high, size)].min(
            low, mode="drop", wrap_negative_indices=False
        )
        for hops in _JUMPS:
            parents = flat
            for _hop in range(hops):
                flat = take(parents, flat)
        return flat

    def rounds(flat: jax.Array) -> jax.Array:
        return loop(_ROUNDS, one_round, flat)

    flat = rounds(jnp.arange(size, dtype=np.int32))
    return lax.while_loop(lambda flat: ends(flat)[2].any(), rounds, flat).reshape(slots, -1)


def hook(parents: Array, lower: Array, upper: Array, bonds: Array) -> tuple[Array, Array]:
    """Hang `upper` slots that are roots under `lower` ones, where `bonds` (edges, chains) holds.

    Also returns the bonds that this leaves undone, packed into words.
    """
    own = own_indices(upper[:, None], parents.shape[1])
    targets = take(parents, lower)
    parents = _lower(parents, upper, jnp.where(bonds & (take(parents, upper) == own), targets, own))
    undone = (bonds & (take(parents, upper) != targets)).reshape(-1, WORD).astype(jnp.uint32)
    return parents, (undone << np.arange(WORD, dtype=np.uint32)[None]).sum(axis=1, dtype=jnp.uint32)


def unite(parents: Array, lower: Array, upper: Array, words: Array, n_words: Array) -> Array:
    """Join the ends of the bonds marked in the first `n_words` of `words`.

    Each lane runs Rem's algorithm on one bond after another. When lanes write to one node, the
    lowest value wins: the winner goes on to join the old parent, and the others join the winner.
    """
    chains = parents.shape[1]
    lanes = min(len(words), _LANES)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        flat, index, word, x, y = state
        idle = x == y
        advance = idle & (word == 0) & (index < n_words)
        index = index + jnp.where(advance, lanes, 0)
        word = jnp.where(advance & (index < n_words), take(words, index), word)
        start = idle & (word != 0)
        bit = 31 - lax.clz(word | 1)
        # Split before multiplying, since there can be more than 2**32 bits.
        high, low = jnp.divmod(index.astype(jnp.uint32), np.uint32(chains))
        carry, chain = jnp.divmod(low * WORD + bit, np.uint32(chains))
        edge, chain = (high * WORD + carry).astype(jnp.int32), chain.astype(jnp.int32)
        x = jnp.where(start, take(lower, edge) * chains + chain, x)
        y = jnp.where(start, take(upper, edge) * chains + chain, y)
        for _ in range(_CLIMBS):
            x, y = take(flat, x), take(flat, y)
        word = jnp.where(start, word ^ (1 << bit), word)
        high, low = unfused((jnp.maximum(x, y), jnp.minimum(x, y)))
        old = take(flat, high)
        flat = _lower(flat, high, jnp.minimum(low, old))  # Using `old` orders its read first.
        new = take(flat, high)
        x = jnp.where(
            high == low, low, jnp.where(new != low, new, jnp.where(old == high, low, old))
        )
        return flat, index, word, x, low

    def busy(state: tuple[Array, ...]) -> Array:
        _, index, _, _, _ = state
        return index.min() < n_words

    zeros = jnp.zeros(lanes, jnp.int32)
    before_first = jnp.arange(-lanes, 0, dtype=jnp.int32)
    state: tuple[Array, ...] = (
        parents.reshape(-1),
        before_first,
        zeros.astype(jnp.uint32),
        zeros,
        zeros,
    )
    return lax.while_loop(busy, step, state)[0].reshape(parents.shape)


def flatten(parents: Array, start: Array, count: int) -> Array:
    """Point `count` slots at their roots. This is quickest once all earlier slots are flat."""

    def jump(state: tuple[Array, ...]) -> tuple[Array, ...]:
        # Reading only after writing lets XLA work in place.
        parents = put_rows(state[0], start, state[1])
        above = take(parents.reshape(-1), state[1])
        further = take(parents.reshape(-1), above)
        return parents, further, (further ^ above).max(axis=0).max() != 0

    state: tuple[Array, ...] = parents, get_rows(parents, start, count), np.array(True)
    parents, roots, _ = lax.while_loop(lambda state: state[2], jump, state)
    return put_rows(parents, start, roots)


def _lower(array: Array, indices: Array, values: Array) -> Array:
    return (
        jnp.asarray(array)
        .at[indices]
        .min(values, mode="promise_in_bounds", wrap_negative_indices=False)
    )
