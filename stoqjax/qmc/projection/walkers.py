"""Walkers in continuous imaginary time, steered by a guide.

A walker jumps from x to y at the rate `-H(y, x) psi(y) / psi(x)`, and its weight falls at the rate
of its local energy. Weighted walkers then follow `exp(-time H)` exactly, with no time step.
After each leg the heavy are copied and the light dropped, within islands that never meet.
"""

import math
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import Array, Scalar
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy, Spins, column_sums
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import column, pad_rows, unfused
from stoqjax.runtime.random import Stream

N_ISLANDS = 8
# Walkers that a bad guide keeps jumping stop here.
_MOST_JUMPS = 20_000
_JUMPS_PER_WAIT = 16
_LARGEST_EXPONENT = 60.0
# Up to so many walkers, comparing all pairs is quicker than compiling a binary search.
_FEW = 256


class Islands(NamedTuple):
    """`record` holds, of the last leg, the logarithm of the mean weight, the variance of the
    log-weights, the mean number of jumps, and the mean time that walkers failed to cover."""

    spins: Float[Array, "sites walkers islands"]
    record: Float[Array, "4 islands"]


class Sums(NamedTuple):
    """The observer that adds up states."""

    def init(self, state: Islands) -> Islands:
        return jax.tree.map(np.zeros_like, state)

    def update(self, totals: Islands, state: Islands) -> Islands:
        return jax.tree.map(jnp.add, totals, state)


class Arrival(NamedTuple):
    """`spare` is the last turn's uniform number for a move, which no walker then made."""

    spins: Spins
    spare: Float[Array, " walkers"]
    log_weights: Float[Array, " walkers"]
    jumps: Float[Array, " walkers"]
    time_left: Float[Array, " walkers"]


class Leg(NamedTuple):
    """A step of this `time`. Weights are relative to those of the energy `reference`.

    A `mildness` of 1 tempers selection, so that a poor guide still leaves varied samples.
    `mutation` is the chance that a walker then has one site flipped, to try another sector.
    """

    local: LocalEnergy
    guide: Amplitude
    time: Scalar
    reference: Scalar
    mildness: Scalar
    mutation: Scalar

    def __call__(self, stream: Stream, state: Islands) -> Islands:
        n_sites, size, n_islands = shape = state.spins.shape
        numbers = N_ISLANDS * column(0, size).astype(jnp.uint32) + stream.chains[None]
        stream = stream._replace(chains=numbers.ravel())
        spins, spare, logs, *rest = self.walk(stream, state.spins.reshape(n_sites, -1))
        gathered = jnp.stack([logs, logs**2, *rest]).reshape(4, size, n_islands)
        mean, squares, jumps, time_left = gathered.mean(axis=1)
        variance = jnp.maximum(squares - mean**2, 0)
        strength = jax.lax.rsqrt(jnp.maximum(1, self.mildness * variance))
        exponents = jnp.minimum(strength[None] * (gathered[0] - mean[None]), _LARGEST_EXPONENT)
        totals = jnp.cumsum(jnp.exp(exponents), axis=0)
        growth = mean + jnp.log(totals[-1] / size) / strength

        # One uniform number places all of an island's copies, which adds the least noise.
        chances = spare.reshape(size, n_islands)
        places = (chances[:1] + column(0, size).astype(float)) / size * totals[-1:]
        search = partial(jnp.searchsorted, method="compare_all" if size <= _FEW else "scan")
        parents = jax.vmap(search, 1, 1)(totals[:-1], places)
        spins = jnp.take_along_axis(spins.reshape(shape), parents[None], axis=1, mode="clip")
        mutated = jnp.floor(chances * n_sites / self.mutation)
        is_hit = column(0, n_sites).astype(float)[..., None] == mutated[None]
        record = jnp.stack([growth, variance, jumps, time_left])
        return Islands(jnp.where(is_hit, -spins, spins), record)

    @jax.default_matmul_precision("highest")
    def walk(self, stream: Stream, spins: Spins) -> Arrival:
        flipped = _flipped_sites(self.local)

        def jump(carry: tuple[jax.Array, Arrival]) -> tuple[jax.Array, Arrival]:
            turn, (spins, _, log_weights, jumps, time_left) = carry
            rates = self.local.rates(self.guide, spins)
            wait, pick = stream.uniform(column(2 * turn, 2))
            move, total = _choose(rates.moves, pick)
            stay = jnp.minimum(-jnp.log(wait) / total, time_left)
            leaves = stay < time_left
            hit = jnp.zeros(spins.shape, bool)
            for sites in flipped:
                hit |= column(0, len(spins)) == jnp.where(leaves, sites[move], -1)[None]
            log_weights -= stay * (rates.diagonal - total - self.reference)
            jumps += leaves.astype(jumps.dtype)
            spins = jnp.where(hit, -spins, spins)
            return turn + 1, Arrival(spins, pick, log_weights, jumps, time_left - stay)

        def under_way(carry: tuple[jax.Array, Arrival]) -> Scalar:
            return (carry[1].time_left.max() > 0) & (carry[0] < _MOST_JUMPS)

        zeros = jnp.zeros(spins.shape[1])
        first = Arrival(spins, zeros, zeros, zeros, zeros + self.time)
        # A walker that has arrived stays put, so a card can take many turns between two waits.
        turns = jump if hardware().is_cpu else partial(loop, _JUMPS_PER_WAIT, lambda _, c: jump(c))
        return jax.lax.while_loop(under_way, turns, (jnp.int32(0), first))[1]


def _flipped_sites(local: LocalEnergy) -> Int[Array, "most moves"]:
    """Padded with -1."""
    most = max(terms.n_flipped for terms in local.moves)
    return jnp.concatenate([pad_rows(terms.flipped + 1, most) - 1 for terms in local.moves], axis=1)


def _choose(rates: Array, uniform: Array) -> tuple[Array, Array]:
    """A row for each column, drawn by rate, and the total rate: first a block, then its row."""
    size = math.isqrt(len(rates) - 1) + 1
    blocks = pad_rows(rates, -(-len(rates) // size) * size).reshape(-1, size, rates.shape[1])
    block_rates = sum((blocks[:, row] for row in range(1, size)), blocks[:, 0])
    total = column_sums(block_rates)
    block, rest = _locate(block_rates, uniform * total)
    within = reduce(add, (jnp.where(block[None] == i, blocks[i], 0) for i in range(len(blocks))))
    return block * size + _locate(within, rest)[0], total


def _locate(rates: Array, position: Array) -> tuple[Array, Array]:
    """The last row with a rate that starts at or before `position`, and how far into it that is.

    Rounding can therefore never pick a move whose rate is zero.
    """
    found, rest, start = jnp.zeros(position.shape, jnp.int32), position, jnp.zeros(())
    for row, rate in enumerate(unfused(rates)):
        reached = (rate > 0) & (start <= position)
        found, rest = jnp.where(reached, row, found), jnp.where(reached, position - start, rest)
        start += rate
    return found, rest
