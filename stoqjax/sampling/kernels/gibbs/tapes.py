"""A CPU's sweep: loops over rows that fit its cache, with lengths that are data.

A path is drawn by filtering forward and sampling backward, in logarithms.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array, Scalar
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import SELECT_BITS, get, look_up, put_rows, select, unfused
from stoqjax.runtime.random import Stream
from stoqjax.runtime.tiles import Tiles
from stoqjax.sampling.kernels.draws import FlatBits, draw_rows
from stoqjax.sampling.kernels.gibbs.factors import own_slice, pass_on


@struct.dataclass
class Tape:
    """A tile is a row: `(others, tables)` pairs for the factors on nodes, then on links.

    With `reads_apart`, which suits one chain, a row's neighbours are read in a loop of their own.
    """

    rows: Tiles
    first_slot: Int[Array, ""]
    n_segments: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    has_paths: bool = struct.field(pytree_node=False)
    reads_apart: bool = struct.field(pytree_node=False, default=False)

    @property
    def capacity(self) -> int:
        """The number of slots that it can hold."""
        return self.rows.capacity * self.width

    def scratch(self, chains: int) -> jax.ShapeDtypeStruct:
        """Room for the forward messages of one segment."""
        longest = self.rows.capacity // self.n_segments if self.has_paths else 0
        return jax.ShapeDtypeStruct((longest, self.width, chains), jnp.result_type(float))

    def sweep(
        self,
        stream: Stream,
        bits: Int8[Array, "slots chains"],
        beta: Float[Array, "1 chains"],
        scratch: Array,
    ) -> tuple[Int8[Array, "slots chains"], Array]:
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
        length = jnp.int32(self.rows.count) // self.n_segments
        first = segment * length
        flat = FlatBits(bits.ravel(), bits.shape[1])

        def forward(position: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            messages, previous = carry
            link = [beta * entry for entry in self._link(flat, first + position)]
            log_odds = beta * self._field(flat, first + position) + pass_on(previous, link)
            return put_rows(messages, position, log_odds[None]), log_odds

        start: tuple[Array, Array] = messages, jnp.zeros_like(messages[0])
        messages, _ = loop(length, forward, start)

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

    def _add_up(
        self, bits: FlatBits, factors: list[tuple[Array, Array]], row: Array, n_outputs: int
    ) -> list[Array]:
        """Sum the entries that `bits` pick from the tables of one row."""
        zero: Array = np.zeros((), np.float32)
        totals: list[Array] = [jnp.zeros((self.width, bits.chains))] * n_outputs
        for others, tables in factors:
            passes = others.shape[-1] // self.width
            sums = totals if passes == 1 else [zero] * n_outputs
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
        if self.reads_apart and n_others:
            return [list(state) for state in bits.read_apart(own_slice(others, row))]
        return [
            [bits.read(own_slice(others, row, factor, other)) for other in range(n_others)]
            for factor in range(n_factors)
        ]


def _entry(tables: Array, at: tuple[Scalar, ...], state: list[Array]) -> Array:
    if len(state) > SELECT_BITS:
        return look_up(own_slice(tables, *at), state)
    return select(
        [own_slice(tables, *at, entry)[:, None] for entry in range(1 << len(state))], state
    )
