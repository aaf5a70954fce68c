"""Block Gibbs: each node, or each whole path, is drawn exactly given all other nodes.

A path is drawn by filtering forward and sampling backward, in logarithms.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Array, is_traced, namespace, reordering
from stoqjax.graphs import chunks
from stoqjax.machines.finite import finite_tables
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import (
    SELECT_BITS,
    get,
    look_up,
    put_rows,
    select,
    unfused,
    working_precision,
)
from stoqjax.runtime.random import Stream
from stoqjax.runtime.tiles import Tiles
from stoqjax.sampling.kernels.draws import FlatBits, draw_rows
from stoqjax.sampling.kernels.sweep_layout import Kind, SweepPlan, View, pieces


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

    def scratch(self, chains: int) -> jax.ShapeDtypeStruct:
        """Room for the forward messages of one segment."""
        longest = self.rows.capacity // self.n_segments if self.has_paths else 0
        return jax.ShapeDtypeStruct((longest, self.width, chains), jnp.result_type(float))

    def sweep(
        self, stream: Stream, bits: Array, beta: Array, scratch: Array
    ) -> tuple[Array, Array]:
        def draw_paths(segment: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return self._draw_paths(stream, carry[0], beta, carry[1], segment)

        def log_odds(row: Array, bits: FlatBits, _: Array) -> Array:
            return beta * self._field(bits, row)

        if self.has_paths:
            return loop(self.n_segments, draw_paths, (bits, scratch))
        starts, shape = (self.first_slot, self.width), (self.n_segments, self.width)
        return draw_rows(stream, bits, starts, shape, log_odds), scratch

    def _draw_paths(
        self, stream: Stream, bits: Array, beta: Array, messages: Array, segment: Array
    ) -> tuple[Array, Array]:
        length = self.rows.count // self.n_segments
        first = segment * length
        flat = FlatBits(bits.ravel(), bits.shape[1])

        def forward(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            messages, previous = carry
            link = [beta * entry for entry in self._link(flat, first + position)]
            zero, one = jnp.minimum(-previous, 0), jnp.minimum(previous, 0)
            log_odds = beta * self._field(flat, first + position) + _log_ratio(
                zero + link[1], one + link[3], zero + link[0], one + link[2]
            )
            return put_rows(messages, position, log_odds[None]), log_odds

        messages, _ = loop(length, forward, (messages, jnp.zeros_like(messages[0])))

        def backward(done: Array, bits: FlatBits, following: Array) -> Array:
            position = length - 1 - done
            # A path's first row has no link, so it serves as the empty link after the last.
            link = self._link(bits, first + jnp.where(done == 0, 0, position + 1))
            pull = jnp.where(following != 0, link[3] - link[1], link[2] - link[0])
            return get(messages, position) + beta * pull

        starts = self.first_slot + (first + length - 1) * self.width, -self.width
        return draw_rows(stream, bits, starts, (length, self.width), backward), messages

    def _field(self, bits: FlatBits, row: Array) -> Array:
        """The log-odds of a row's nodes, from all factors but the links."""
        return self._add_up(bits, self.rows.arrays[0], row, 1)[0]

    def _link(self, bits: FlatBits, row: Array) -> list[Array]:
        """Log-weights of (previous node, node) = 00, 01, 10, 11."""
        return self._add_up(bits, self.rows.arrays[1], row, 4)

    def _add_up(self, bits: FlatBits, factors: Any, row: Array, n_outputs: int) -> list[Array]:
        """Sum the entries that `bits` pick from the tables of one row."""
        totals = [jnp.zeros((self.width, bits.chains))] * n_outputs
        for others, tables in factors:
            passes = others.shape[-1] // self.width
            sums: list[Array] = totals if passes == 1 else [0] * n_outputs
            for factor, state in enumerate(self._states(bits, others, row)):
                sums = [s + _entry(tables, (row, factor, i), state) for i, s in enumerate(sums)]
            if passes > 1:
                parts = unfused(sums)
                sums = [part.reshape(passes, self.width, -1).sum(axis=0) for part in parts]
                sums = [total + part for total, part in zip(totals, sums, strict=True)]
            totals = sums
        return totals

    def _states(self, bits: FlatBits, others: Array, row: Array) -> list[list[Array]]:
        """For each factor of a row, the bits of its other nodes."""
        n_factors, n_others = others.shape[1:3]
        if bits.chains == 1 and n_others and hardware().is_cpu:
            return [list(state) for state in bits.read_apart(_part(others, row))]
        return [
            [bits.read(_part(others, row, factor, other)) for other in range(n_others)]
            for factor in range(n_factors)
        ]


def bind_tapes(plan: SweepPlan, tables: tuple[Array, ...]) -> tuple[Tape, ...]:
    """Fill a plan with the tables of an HBM."""
    conditionals = {kind: _conditionals(kind, views, tables) for kind, views in plan.views.items()}
    tapes = []
    for tape in plan.tapes:
        rows: Any = [], [], np.empty((tape.n_segments * tape.length, 0))
        for kind, sources, others in tape.incidences:
            rows[kind.n_own - 1].append((others, _arrange(conditionals[kind], sources)))
        first_slot = np.int32(tape.first_slot)
        tapes.append(Tape(Tiles.of(rows), first_slot, tape.n_segments, tape.width, tape.length > 1))
    return tuple(tapes)


def _conditionals(kind: Kind, views: list[View], tables: tuple[Array, ...]) -> Array:
    """Shape (1 + factors, 1 or 4, 2**n_others): log-odds of a node, or log-weights of a link."""

    def entries(view: View, rows: Any) -> Array:
        energies = finite_tables(tables[view.group][rows])[:, reordering(np.array(view.columns))]
        energies = energies.reshape(len(energies), 1 << kind.n_own, -1)
        return energies[:, :1] - energies[:, 1:] if kind.n_own == 1 else -energies

    shape = kind.n_own**2, 1 << kind.n_others
    if is_traced(tables):
        parts = [entries(v, slice(None) if isinstance(v.rows, range) else v.rows) for v in views]
        return working_precision(jnp.concatenate([jnp.zeros((1, *shape)), *parts]))
    tables = tuple(map(np.asarray, tables))
    result = np.zeros((1 + sum(len(view.rows) for view in views), *shape), jnp.result_type(float))
    for view, rows, numbers in pieces(views):
        result[numbers] = entries(view, rows)
    return result


def _arrange(conditionals: Array, sources: np.ndarray) -> Array:
    """The tables of `sources`, shape (rows, factors, 1 or 4, 2**n_others, passes * width)."""

    def arranged(part: np.ndarray) -> Array:
        return namespace(conditionals).take(conditionals, part, axis=0).transpose(0, 1, 3, 4, 2)

    if is_traced(conditionals):
        return arranged(sources)
    shape = *sources.shape[:2], *conditionals.shape[1:], sources.shape[2]
    result = np.empty(shape, conditionals.dtype)
    for part in chunks(len(sources), sources[0].size):
        result[part] = arranged(sources[part])
    return result


def _entry(tables: Array, at: tuple[Array, ...], state: list[Array]) -> Array:
    if len(state) > SELECT_BITS:
        return look_up(_part(tables, *at), state)
    return select([_part(tables, *at, entry)[:, None] for entry in range(1 << len(state))], state)


def _part(array: Array, *index: Array) -> Array:
    """`array[index]` as a slice of its own: a CPU does not vectorise slices of a shared one."""
    rest = array.shape[len(index) :]
    corner = [np.int32(i) if isinstance(i, int) else i for i in (*index, *(0 for _ in rest))]
    part = lax.dynamic_slice(array, corner, (1,) * len(index) + rest, allow_negative_indices=False)
    return lax.reshape(part, rest)


def _log_ratio(a: Array, b: Array, c: Array, d: Array) -> Array:
    """`log((e^a + e^b) / (e^c + e^d))` with a single logarithm."""
    ratio = (1 + jnp.exp(-jnp.abs(a - b))) / (1 + jnp.exp(-jnp.abs(c - d)))
    return jnp.maximum(a, b) - jnp.maximum(c, d) + jnp.log(ratio)
