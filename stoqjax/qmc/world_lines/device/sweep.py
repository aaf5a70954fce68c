"""One cluster move of every chain, in arrays of fixed length.

Offers are merged with the kinks, the bits decide which become graphs, and those join the pieces of
the world lines into clusters, each of which flips with a chance of a half.

No random number depends on the lengths or on the rounds of labelling. So a sweep either gives what
it would with no limits at all, or reports that it fell short.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Bool, Float, Int, Int8, UInt32

from stoqjax.arrays import Array
from stoqjax.qmc.world_lines.breakups import CROSS, FREEZE
from stoqjax.qmc.world_lines.device.lines import Events, Lines
from stoqjax.qmc.world_lines.device.rows import (
    Indices,
    Marks,
    lowest_joined,
    merged,
    numbers,
    pick,
    positions,
    running_count,
    transposed,
    uniform,
    words,
)
from stoqjax.qmc.world_lines.device.tables import Elements, Ties
from stoqjax.qmc.world_lines.responses import Integrals
from stoqjax.runtime.ops import take
from stoqjax.runtime.random import Stream

# Times are whole ticks, since single precision would crowd them. Padding lies at the end of time.
TICKS = 1 << 30
# What a sweep can fall short of.
ROOM, ROUNDS = 1, 2
_GAPS, _ELEMENTS, _TIES, _FLIPS, _TURNS = range(5)


class Paths(NamedTuple):
    """The bits of all nodes at time 0, and the kinks in order. That order decides equal times."""

    bits: Int8[Array, "nodes chains"]
    times: Int[Array, "room chains"]
    groups: Int[Array, "room chains"]


class Record(NamedTuple):
    """What a sweep saw before its flips, for the `row` of an observer's totals.

    `clusters` are -1 where they cannot flip. `counts` are the graphs less the offered cuts, those
    cuts, all offers, and twice the excess of the new kinks over their mean. `raw` has
    the three averages of each of the `Integrals`.
    """

    bits: Int8[Array, "sites slices chains"]
    clusters: Int[Array, "sites slices chains"]
    counts: Int[Array, "4 chains"]
    raw: Float[Array, "raw chains"]
    turns: Int[Array, " chains"]
    row: Int[Array, " chains"]


class State(NamedTuple):
    """`lacks` has ROOM or ROUNDS set from the first sweep that fell short, and is then void."""

    paths: Paths
    record: Record
    lacks: Int[Array, " chains"]

    @classmethod
    def of(cls, paths: Paths, n_sites: int, n_slices: int, n_raw: int) -> "State":
        zeros = np.zeros(paths.bits.shape[1], np.int32)
        clusters = np.tile(zeros, (n_sites, n_slices, 1))
        counts, raw = np.tile(zeros, (4, 1)), np.zeros((n_raw, len(zeros)))
        record = Record(clusters.astype(np.int8), clusters, counts, raw, zeros, zeros)
        return cls(paths, record, zeros)


def gap_scale(offers: float) -> float:
    """The scale of exponential gaps that give so many offers on average, once they are rounded."""
    return 0.5 / math.asinh(max(offers / TICKS, 1e-30) / 2)


@struct.dataclass
class Sweep:
    """From step `first` on, each `bin_size` records go to the next row.

    There is room for `n_offers`. Without `has_hops`, only cuts open new pieces.
    """

    elements: Elements
    ties: Ties
    integrals: Integrals
    margin: Float[Array, ""]
    gap: Float[Array, ""]
    slice_times: Int[Array, " slices"]
    first: UInt32[Array, ""]
    bin_size: UInt32[Array, ""]
    n_sites: int = struct.field(pytree_node=False)
    n_offers: int = struct.field(pytree_node=False)
    rounds: int = struct.field(pytree_node=False)
    has_hops: bool = struct.field(pytree_node=False)
    is_even: bool = struct.field(pytree_node=False)
    may_shuffle: bool = struct.field(pytree_node=False)

    def __call__(self, stream: Stream, state: State) -> State:
        bits, times, groups = map(transposed, state.paths)
        (n_chains, n_nodes), ghost = bits.shape, self.n_sites
        offered = self._offers(stream.fork(_GAPS), n_chains)
        events = self._merged(stream.fork(_ELEMENTS), offered, times, groups)
        lines = Lines.of(events, n_nodes, ghost, self.slice_times)
        bit_after = lines.bits(bits, events.is_kink)
        one, other = (
            bit_after(n, leg - 1) for n, leg in zip(events.nodes, lines.legs, strict=True)
        )
        kinds = take(self.elements.kinds, events.elements) >> (16 * one + 8 * other) & 255
        pieces = lines.pieces(opens=(kinds != 0) & (kinds != FREEZE))

        tips = lines.tips
        tip_bits = bit_after(numbers(*tips.shape) % n_nodes, tips)
        edges = self._joined(events, kinds, lines, pieces)
        edges.append(self._tied(stream.fork(_TIES), tip_bits, pick(pieces, tips)))
        first, second = (jnp.concatenate(side, axis=1) for side in zip(*edges, strict=True))
        n_pieces = n_nodes + (1 + self.has_hops) * kinds.shape[1]
        clusters, is_settled = lowest_joined(first, second, n_pieces, self.rounds)
        if not self.is_even:
            fixed = pick(clusters, pick(pieces, tips[:, ghost, None]))
            clusters = jnp.where(clusters == fixed, -1, clusters)

        def cluster_after(leg: Indices) -> Indices:
            return pick(clusters, pick(pieces, leg))

        def flips(cluster: Indices) -> Marks:
            return (words(stream.fork(_FLIPS), cluster)[0] >> 31 == 1) & (cluster >= 0)

        below, above = cluster_after(lines.legs[0] - 1), cluster_after(lines.legs[0])
        is_kink = events.is_kink ^ flips(below) ^ flips(above)
        new_times, new_groups, is_full = self._kinks(events, is_kink, times.shape[1])
        turned = flips(cluster_after(tips[:, :n_nodes])) & (numbers(*bits.shape) != ghost)
        paths = Paths(*map(transposed, (bits ^ turned.astype(np.int8), new_times, new_groups)))

        seen, shape = lines.marks[:, :ghost, 1:].reshape(n_chains, -1), state.record.bits.shape
        record = Record(
            bit_after(numbers(*seen.shape) // shape[1], seen).astype(np.int8).T.reshape(shape),
            cluster_after(seen).T.reshape(shape),
            self._counts(events, kinds, is_kink, below != above),
            self._integrated(bits, events, one, other),
            _int(stream.fork(_TURNS).words(1)[0][0] >> 2),
            jnp.full(n_chains, _int((jnp.uint32(stream.step) - self.first) // self.bin_size)),
        )
        is_full |= offered[:, -1] < TICKS
        lacks = jnp.where(is_full, ROOM, 0) | jnp.where(is_settled, 0, ROUNDS)
        return State(paths, record, jnp.where(state.lacks == 0, _int(lacks), state.lacks))

    def _offers(self, stream: Stream, n_chains: int) -> Indices:
        """The times of a Poisson process. Sums may wrap around, but only after the end."""
        slots = numbers(n_chains, self.n_offers)
        gaps = jnp.minimum(jnp.rint(-self.gap * jnp.log(uniform(stream, slots))), TICKS)
        times = lax.cumsum(_int(gaps), axis=1)
        count = jnp.where(times >= TICKS, slots, self.n_offers).min(axis=1, keepdims=True)
        return jnp.where(slots < count, times, TICKS)

    def _merged(self, stream: Stream, offered: Indices, times: Indices, groups: Indices) -> Events:
        table, slots = self.elements, numbers(len(times), self.n_offers + times.shape[1])
        offer, kink = merged(offered, times)
        offer_times, kink_times = pick(offered, offer), pick(times, kink)
        now, is_kink = jnp.minimum(kink_times, offer_times), kink_times <= offer_times
        (word, chance), group = words(stream, slots), pick(groups, kink)
        lot, chance = _int(word & (len(table.aliases) - 1)), chance >> 1
        drawn = jnp.where(chance < take(table.thresholds, lot), lot, take(table.aliases, lot))
        on_kink = table.n_offered + 2 * group + _int(chance >= take(table.first_choice, group))
        elements = jnp.where(now < TICKS, jnp.where(is_kink, on_kink, drawn), len(table.first) - 1)
        nodes = take(table.first, elements), take(table.second, elements)
        return Events(now, elements, nodes, is_kink & (now < TICKS))

    def _joined(
        self, events: Events, kinds: Indices, lines: Lines, pieces: Indices
    ) -> list[tuple[Indices, Indices]]:
        """The edges that the graphs make. An event that makes none joins a piece to itself."""
        below, above = ([pick(pieces, leg - back) for leg in lines.legs] for back in (1, 0))
        joins = (kinds == FREEZE) | (kinds != 0) & (events.nodes[1] != self.n_sites)
        return [
            (near[0], jnp.where(joins, jnp.where(kinds == CROSS, far[1], near[1]), near[0]))
            for near, far in [(below, above), (above, below)][: 1 + self.has_hops]
        ]

    def _tied(self, stream: Stream, bits: Indices, pieces: Indices) -> tuple[Indices, Indices]:
        """The edges that the ends make, from the bits and pieces of the tips."""
        ties, states = self.ties, jnp.zeros((len(bits), len(self.ties.tips)), np.int32)
        offsets = states + ties.offsets[None]
        for tips in ties.reads.T:
            states = 2 * states + bits[:, tips]
        holds = uniform(stream, offsets) > take(ties.looseness, offsets + states)
        first, second = (pieces[:, tips] for tips in ties.tips.T)
        edges = first, jnp.where(holds, second, first)
        if not self.may_shuffle:
            return edges
        # Sorted by end and by bit, first and second tips stand beside partners of opposite bits.
        slots = numbers(*states.shape)
        ends, noise = _int(2 * slots >= slots.shape[1]), _int(words(stream, slots)[0] >> 3)
        one, other = (bits[:, tips] for tips in ties.tips.T)
        keys = jnp.stack([(2 * ends + one) << 29 | noise, (2 * ends + 1 - other) << 29])
        matched = lax.sort((keys, jnp.stack([first, second])), is_stable=True)[1]
        return jnp.where(ties.is_shuffled, matched[0], first), jnp.where(
            ties.is_shuffled, matched[1], edges[1]
        )

    def _kinks(
        self, events: Events, is_kink: Marks, room: int
    ) -> tuple[Indices, Indices, Bool[jax.Array, " chains"]]:
        """The times and groups of the chosen events, and whether they leave no padding."""
        counts, slots = running_count(is_kink), numbers(len(is_kink), room)
        chosen = positions(jnp.where(is_kink, counts - 1, room), room)
        is_real = slots < jnp.minimum(counts[:, -1:], room - 1)
        groups = take(self.elements.group, pick(events.elements, chosen))
        times = jnp.where(is_real, pick(events.times, chosen), TICKS)
        return times, jnp.where(is_real, groups, 0), counts[:, -1] >= room

    def _integrated(
        self, bits: jax.Array, events: Events, one: Indices, other: Indices
    ) -> Float[jax.Array, "raw chains"]:
        """From the path before the flips. A kink changes a field's value for the rest of time."""
        (fields, hops), margin = self.integrals, self.margin
        times, columns = events.times.astype(margin.dtype) / TICKS, []
        before = [(1 - 2 * bit).astype(margin.dtype) for bit in (one, other)]

        def totals(steps: jax.Array, *shares: jax.Array) -> list[jax.Array]:
            return [jnp.where(events.is_kink, steps * share, 0).sum(axis=1) for share in shares]

        for field in jnp.pad(fields, ((0, 1), (0, 0))).T:
            start = (field[None, :-1] * (1 - 2 * bits[:, : self.n_sites]).astype(field.dtype)).sum(
                1
            )
            steps = (
                take(field, events.nodes[0]) * before[0] + take(field, events.nodes[1]) * before[1]
            )
            left = jnp.clip((1 - margin - times) / (1 - 2 * margin), 0, 1)
            columns.append([start - 2 * total for total in totals(steps, left, 1 - times)])
        for hop in hops.T:
            steps = take(hop, take(self.elements.group, events.elements)) * before[0]
            inside = jnp.where(jnp.abs(times - 0.5) <= 0.5 - margin, 1 / (1 - 2 * margin), 0)
            columns.append(totals(steps, inside, jnp.ones_like(times)))
        # Where all spins can flip at once, the means are known to be 0.
        is_odd = float(not self.is_even)
        rows = [row for a, b in columns for row in (is_odd * a, is_odd * b, a * b)]
        return jnp.stack(rows) if rows else jnp.zeros((0, len(bits)), margin.dtype)

    def _counts(self, events: Events, kinds: Indices, is_kink: Marks, is_free: Marks) -> jax.Array:
        """Those of a `Record`. An event `is_free` to be a kink or not if it parts two clusters."""
        is_offer = (events.times < TICKS) & ~events.is_kink
        is_cut = is_offer & (events.elements < self.elements.n_cuts)
        excess = jnp.where(is_free, 2 * _int(is_kink) - 1, 0)
        counted = (kinds != 0) & ~is_cut, is_cut, is_offer, excess
        return jnp.stack([_int(part).sum(axis=1, dtype=np.int32) for part in counted])


def _int(values: Array) -> jax.Array:
    return jnp.asarray(values).astype(np.int32)
