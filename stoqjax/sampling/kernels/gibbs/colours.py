"""An accelerator's sweep: all the nodes of a colour at once, with no loop whose length is data.

One kernel reads a node's neighbours, adds its factors, runs the generator and decides; a second
writes the bits. Chains lie side by side, so every read is coalesced.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Float, Int, Int8, UInt32

from stoqjax.arrays import Array, Scalar
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import column, put_rows, select, take
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels.gibbs.factors import own_slice
from stoqjax.sampling.kernels.gibbs.scans import draw_paths

# Larger tables are read by index, since selecting loads every entry.
_SELECTED_BITS = 2

_Bits = Int8[Array, "slots chains"]


class Terms(NamedTuple):
    """`depth` factors of one kind on each of the first `count` rows of a sum."""

    others: UInt32[Array, "colours depth n_others count"]
    tables: Float[Array, "colours depth outputs states count"]

    def entries(self, bits: _Bits, *at: Scalar) -> Float[Array, "... outputs count #chains"]:
        """Those that the bits pick, for a colour or for one depth of a colour."""
        state = [
            take(bits, own_slice(self.others[:, :, other], *at))[..., None, :, :]
            for other in range(self.others.shape[2])
        ]
        if len(state) <= _SELECTED_BITS:
            tables = (self.tables[:, :, :, entry] for entry in range(1 << len(state)))
            return select([own_slice(table, *at)[..., None] for table in tables], state)
        index = reduce(lambda high, bit: 2 * high + bit, state, jnp.int32(0))[..., None, :, :]
        tables = own_slice(self.tables, *at)[..., None]
        return jnp.take_along_axis(tables, index, axis=-3, mode="promise_in_bounds")[..., 0, :, :]


@struct.dataclass
class Sums:
    """For each node, the sum of its factors' entries.

    Rows run from the most factors to the fewest, so that ever shorter `Terms` hold them all with
    little padding (jagged diagonal storage). The `near` ones are added in the kernel that uses the
    sum. The `far` ones, of hubs, are first reduced over their depth; the result lists one part of
    the sum for each of the first `passes[0]` rows, another for the first `passes[1]`, and so on.
    `rows` gives each node's row, unless they agree.
    """

    near: tuple[Terms, ...]
    far: tuple[Terms, ...]
    rows: Int[Array, "colours width"] | None
    passes: tuple[int, ...] = struct.field(pytree_node=False)

    def __call__(
        self, bits: _Bits, colour: Scalar, outputs: int, width: int
    ) -> Float[Array, "outputs width chains"]:
        chains, parts = bits.shape[1], []
        for terms in self.near:
            each = (terms.entries(bits, colour, at) for at in range(terms.others.shape[1]))
            parts.append(reduce(jnp.add, each))
        if self.far:
            depth = max(terms.others.shape[1] for terms in self.far)
            shape = depth, outputs, sum(self.passes), chains
            reduced = _added([terms.entries(bits, colour) for terms in self.far], shape).sum(axis=0)
            parts += jnp.split(reduced, list(accumulate(self.passes[:-1])), axis=1)
        total = _added(parts, (outputs, width, chains))
        if self.rows is None:
            return total
        return total.at[:, own_slice(self.rows, colour)].get(mode="promise_in_bounds")


@struct.dataclass
class Colours:
    """`count` colours of `width` slots each. Paths lie end to end, with `positions` along them."""

    fields: Sums
    links: Sums | None
    positions: Int[Array, "colours width"] | None
    first_slot: int = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)
    longest: int = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        return self.count * self.width

    def scratch(self, chains: int) -> None:
        return None

    def sweep(
        self, stream: Stream, bits: _Bits, beta: Float[Array, "1 chains"], scratch: None
    ) -> tuple[_Bits, None]:
        # Counting a turn takes a launch, which matters unless paths take dozens.
        per_turn = 2 if self.links is None else 1

        def turn(number: jax.Array, bits: _Bits) -> _Bits:
            for offset in range(per_turn):
                bits = self._draw(stream, bits, beta, per_turn * number + offset)
            return bits

        turns = self.count // per_turn if self.count >= 2 * per_turn else 0
        bits = loop(turns, turn, bits) if turns else bits
        for colour in range(turns * per_turn, self.count):
            bits = self._draw(stream, bits, beta, colour)
        return bits, None

    def _draw(self, stream: Stream, bits: _Bits, beta: Array, colour: Scalar) -> _Bits:
        first = jnp.int32(self.first_slot + colour * self.width)
        slots, fields = column(first, self.width), self.fields(bits, colour, 1, self.width)[0]
        if self.links is None or self.positions is None:
            return put_rows(bits, first, stream.bernoulli(beta * fields, slots))
        links = beta[None] * self.links(bits, colour, 4, self.width)
        positions, numbers = own_slice(self.positions, colour), stream.uniform(slots)
        drawn = draw_paths(numbers, beta * fields, links, positions, self.longest)
        return put_rows(bits, first, drawn)


def _added(parts: list[Array], shape: tuple[int, ...]) -> Array:
    """The sum of arrays that each cover a corner of `shape`."""

    def filled(part: Array) -> Array:
        widths = [(0, size - own) for size, own in zip(shape, part.shape, strict=True)]
        return jnp.broadcast_to(jnp.pad(part, [*widths[:-1], (0, 0)]), shape)

    return reduce(jnp.add, map(filled, parts)) if parts else jnp.zeros(shape)
