"""Block Gibbs: each node, or each whole path, is drawn exactly given all other nodes.

A path is drawn by filtering forward and sampling backward, in logarithms.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array, namespace, reordering
from stoqjax.sampling.random import Stream
from stoqjax.sampling.tapes import Kind, SweepPlan, View
from stoqjax.sampling.tiles import (
    Tiles,
    column,
    get,
    get_rows,
    look_up,
    loop,
    put_rows,
    take,
    working_precision,
)


@struct.dataclass
class Tape:
    """A tile is a row: `(others, tables)` pairs for the factors on nodes, then on links."""

    rows: Tiles
    first_slot: Array
    n_segments: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    has_paths: bool = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The number of slots that it can hold."""
        return self.rows.capacity * self.width

    def scratch(self, chains: int) -> Array:
        """Room for the forward messages of one segment."""
        longest = self.rows.capacity // self.n_segments if self.has_paths else 0
        return jnp.zeros((longest, self.width, chains))

    def sweep(
        self, stream: Stream, bits: Array, beta: Array, scratch: Array
    ) -> tuple[Array, Array]:
        def update(segment: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            bits, messages = carry
            if self.has_paths:
                return self._draw_paths(stream, bits, beta, messages, segment)
            return self._draw(stream, bits, segment, beta * self._field(bits, segment)), messages

        return loop(self.n_segments, update, (bits, scratch))

    def _draw_paths(
        self, stream: Stream, bits: Array, beta: Array, messages: Array, segment: Array
    ) -> tuple[Array, Array]:
        length = self.rows.count // self.n_segments
        first = segment * length

        def forward(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            messages, previous = carry
            link = [beta * entry for entry in self._link(bits, first + position)]
            zero, one = jnp.minimum(-previous, 0), jnp.minimum(previous, 0)
            log_odds = beta * self._field(bits, first + position) + _log_ratio(
                zero + link[1], one + link[3], zero + link[0], one + link[2]
            )
            return put_rows(messages, position, log_odds[None]), log_odds

        messages, _ = loop(length, forward, (messages, jnp.zeros_like(messages[0])))

        def backward(done: Array, bits: Array) -> Array:
            position = length - 1 - done
            # A path's first row has no link, so it serves as the empty link after the last.
            after = first + jnp.where(done == 0, 0, position + 1)
            link = self._link(bits, after)
            following = get_rows(bits, self.first_slot + after * self.width, self.width) != 0
            pull = jnp.where(following, link[3] - link[1], link[2] - link[0])
            return self._draw(stream, bits, first + position, get(messages, position) + beta * pull)

        return loop(length, backward, bits), messages

    def _draw(self, stream: Stream, bits: Array, row: Array, log_odds: Array) -> Array:
        start = self.first_slot + row * self.width
        return put_rows(bits, start, stream.bernoulli(column(start, self.width), log_odds))

    def _field(self, bits: Array, row: Array) -> Array:
        """The log-odds of a row's nodes, from all factors but the links."""
        return _add_up(bits, self.rows[row][0], 1, self.width)[0]

    def _link(self, bits: Array, row: Array) -> list[Array]:
        """Log-weights of (previous node, node) = 00, 01, 10, 11."""
        return _add_up(bits, self.rows[row][1], 4, self.width)


def bind_tapes(plan: SweepPlan, tables: list[Array]) -> tuple[Tape, ...]:
    """Fill a plan with the weights of `finite_tables`."""
    conditionals = {kind: _conditionals(kind, views, tables) for kind, views in plan.views.items()}
    tapes = []
    for tape in plan.tapes:
        rows: Any = [], [], np.empty((tape.n_segments * tape.length, 0))
        for kind, sources, others in tape.incidences:
            entries = conditionals[kind]
            weights = namespace(entries).take(entries, sources, axis=0).transpose(0, 1, 2, 4, 5, 3)
            rows[kind.n_own - 1].append((others, weights))
        first_slot = np.int32(tape.first_slot)
        tapes.append(Tape(Tiles.of(rows), first_slot, tape.n_segments, tape.width, tape.length > 1))
    return tuple(tapes)


def _conditionals(kind: Kind, views: list[View], tables: list[Array]) -> Array:
    """Shape (1 + factors, 1 or 4, 2**n_others): log-odds of a node, or log-weights of a link."""
    xp = namespace(tables)
    parts = [working_precision(np.zeros((1, kind.n_own**2, 1 << kind.n_others)))]
    for group, rows, columns in views:
        chosen = tables[group] if len(rows) == len(tables[group]) else tables[group][rows]
        energies = xp.take(chosen, reordering(np.array(columns)), axis=1)
        energies = energies.reshape(len(rows), 1 << kind.n_own, -1)
        parts.append(
            working_precision(energies[:, :1] - energies[:, 1:] if kind.n_own == 1 else -energies)
        )
    return xp.concatenate(parts)


def _add_up(bits: Array, factors: list[Any], n_outputs: int, width: int) -> list[Array]:
    def add_pass(others: Array, tables: Array, totals: list[Array]) -> list[Array]:
        states = take(bits, others)
        for state, table in zip(states, tables, strict=True):
            totals = [total + look_up(table[i], list(state)) for i, total in enumerate(totals)]
        return totals

    totals = [jnp.zeros((width, bits.shape[1]))] * n_outputs
    for others, tables in factors:
        if len(others) == 1:
            totals = add_pass(others[0], tables[0], totals)
        else:
            totals, _ = jax.lax.scan(
                lambda totals, part: (add_pass(*part, totals), None), totals, (others, tables)
            )
    return totals


def _log_ratio(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`log((e^a + e^b) / (e^c + e^d))` with a single logarithm."""
    ratio = (1 + jnp.exp(-jnp.abs(a - b))) / (1 + jnp.exp(-jnp.abs(c - d)))
    return jnp.maximum(a, b) - jnp.maximum(c, d) + jnp.log(ratio)
