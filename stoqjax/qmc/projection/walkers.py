"""Walkers in continuous imaginary time, steered by a guide.

A walker jumps from x to y at the rate `-H(y, x) psi(y) / psi(x)`, and its weight falls at the rate
of its local energy. Weighted walkers then follow `exp(-time H)` exactly, with no time step.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from stoqjax.arrays import Array, Scalar
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy, Rates, column_sums
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import column, pad_rows, unfused
from stoqjax.runtime.random import Seed, Stream
from stoqjax.runtime.sharding import ShareProgram

# Walkers that a bad guide keeps jumping stop here, and report the time that they had left.
MAX_JUMPS = 20_000
_JUMPS_PER_WAIT = 16


class Leg(NamedTuple):
    """A stretch of `time`. Weights are relative to those of the energy `reference`."""

    local: LocalEnergy
    guide: Amplitude
    seed: Seed
    time: Array
    reference: Array


class Arrival(NamedTuple):
    """Per walker: its state and rates at the end, and what it gathered on the way."""

    spins: Array
    rates: Rates
    log_weights: Array
    jumps: Array
    time_left: Array


@ShareProgram
@jax.default_matmul_precision("highest")
def walk(leg: Leg, walkers: Array, spins: Array) -> Arrival:
    stream, flipped = Stream.of(leg.seed, walkers), _flipped_sites(leg.local)

    def jump(carry: tuple[jax.Array, Arrival]) -> tuple[jax.Array, Arrival]:
        turn, (spins, _, log_weights, jumps, time_left) = carry
        rates = leg.local.rates(leg.guide, spins)
        wait, pick = stream.uniform(column(2 * turn, 2))
        move, total = _choose(rates.moves, pick)
        stay = jnp.minimum(-jnp.log(wait) / total, time_left)
        leaves = stay < time_left
        hit = jnp.zeros(spins.shape, bool)
        for sites in flipped:
            hit |= column(0, len(spins)) == jnp.where(leaves, sites[move], -1)[None]
        log_weights -= stay * (rates.diagonal - total - leg.reference)
        spins = jnp.where(hit, -spins, spins)
        jumps += leaves.astype(jumps.dtype)
        return turn + 1, Arrival(spins, rates, log_weights, jumps, time_left - stay)

    def under_way(carry: tuple[jax.Array, Arrival]) -> Scalar:
        return (carry[1].time_left.max() > 0) & (carry[0] < MAX_JUMPS)

    zeros = jnp.zeros(len(walkers))
    rates = Rates(zeros, jnp.zeros((flipped.shape[1], len(walkers))))
    first = Arrival(spins, rates, zeros, zeros, zeros + leg.time)
    # A walker that has arrived stays put, so a card can take many turns between two waits.
    turns = jump if hardware().is_cpu else partial(loop, _JUMPS_PER_WAIT, lambda _, c: jump(c))
    return jax.lax.while_loop(under_way, turns, (jnp.int32(0), first))[1]


def _flipped_sites(local: LocalEnergy) -> Array:
    """Shape (most flipped, moves), padded with -1."""
    most = max(terms.n_flipped for terms in local.moves)
    return jnp.concatenate([pad_rows(terms.flipped + 1, most) - 1 for terms in local.moves], axis=1)


def _choose(rates: Array, uniform: Array) -> tuple[Array, Array]:
    """A row for each column, drawn by rate, and the total rate: first a block, then its row."""
    size = math.isqrt(len(rates) - 1) + 1
    blocks = pad_rows(rates, -(-len(rates) // size) * size).reshape(-1, size, rates.shape[1])
    block_rates = sum((blocks[:, row] for row in range(1, size)), blocks[:, 0])
    total = column_sums(block_rates)
    block, rest = _locate(block_rates, uniform * total)
    within = sum(jnp.where(block[None] == index, blocks[index], 0) for index in range(len(blocks)))
    return block * size + _locate(within, rest)[0], total


def _locate(rates: Any, position: Array) -> tuple[Array, Array]:
    """The last row with a rate that starts at or before `position`, and how far into it that is.

    Rounding can therefore never pick a move whose rate is zero.
    """
    found, rest, start = jnp.zeros(position.shape, jnp.int32), position, 0.0
    for row, rate in enumerate(unfused(rates)):
        reached = (rate > 0) & (start <= position)
        found, rest = jnp.where(reached, row, found), jnp.where(reached, position - start, rest)
        start += rate
    return found, rest
