"""Random numbers from JAX's default generator, Threefry-2x32 with 20 rounds.

The rounds are written out so that XLA fuses them into the loop that uses the number; `jax.random`
runs them as a separate loop on CPUs. A number is a function of (key, sweep, move, node, chain), so
it does not depend on how chains are shared among cores or devices.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, key_words, namespace

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """The block function of Salmon et al. (2011), on uint32 arrays from NumPy or JAX."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for index in range(20):
        rotation = _ROTATIONS[index % 8]
        x0 = x0 + x1
        x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0
        if index % 4 == 3:
            turn = index // 4 + 1
            x0, x1 = x0 + keys[turn % 3], x1 + keys[(turn + 1) % 3] + np.uint32(turn)
    return x0, x1


def seed_of(key: Array) -> Array:
    """Two well mixed words from a JAX key, so that streams of nearby keys never overlap."""
    words = key_words(key)
    return fork(words[:2], words[-2], words[-1])


def key_of(seed: Array) -> Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


def fork(seed: Array, first: Array, second: Array = 0) -> Array:
    """An independent seed for each pair of numbers."""
    xp = namespace(seed, first, second)
    counters = (xp.asarray(number).astype(xp.uint32)[None] for number in (first, second))
    return xp.concatenate(threefry(seed[:1], seed[1:], *counters))


def fair_bits(seed: Array, shape: tuple[int, int]) -> Array:
    """Fair bits as int8, 64 to a block. A concrete seed needs no compilation."""
    xp, count = namespace(seed), shape[0] * shape[1]
    counters = xp.arange(-(-count // 64), dtype=np.uint32)
    words = xp.concatenate(threefry(seed[:1], seed[1:], counters, xp.zeros_like(counters)))
    return xp.unpackbits(words.view(np.uint8), count=count).view(np.int8).reshape(shape)


class Stream(NamedTuple):
    """The random numbers of one move: `seed` is uint32 (2,), `chains` numbers the chains."""

    seed: Array
    chains: Array

    def at(self, sweep: Array = 0, move: int = 0) -> "Stream":
        shift = jnp.stack([jnp.uint32(move), jnp.asarray(sweep).astype(jnp.uint32)])
        return Stream(self.seed + shift, self.chains)

    def words(self, counters: Array) -> tuple[Array, Array]:
        """64 random bits for each of `counters`, shape (rows, 1 or chains), and each chain."""
        return threefry(self.seed[0], self.seed[1], counters.astype(jnp.uint32), self.chains[None])

    def uniform(self, counters: Array) -> Array:
        """Numbers in (0, 1) that keep their relative precision down to 1e-12."""
        high, low = ((word >> 1).astype(jnp.int32).astype(float) for word in self.words(counters))
        below_one = 1 - jnp.finfo(high.dtype).epsneg
        return jnp.minimum(high * 2.0**-31 + (low + 0.5) * 2.0**-62, below_one)

    def coins(self, counters: Array) -> Array:
        return (self.words(counters)[0] >> 31).astype(jnp.int8)

    def bernoulli(self, counters: Array, log_odds: Array) -> Array:
        """Bits that are 1 with the given log-odds. The rarer outcome takes the precise end."""
        rare = self.uniform(counters) * (1 + jnp.exp(jnp.abs(log_odds))) < 1
        return (rare ^ (log_odds > 0)).astype(jnp.int8)
