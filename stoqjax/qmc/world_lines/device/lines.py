"""The events on each node's world line, in order.

An event has a leg on each of its two nodes. Once the legs are sorted by node, running counts give
the bit and the piece of world line after every one of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Int8

from stoqjax.arrays import Array
from stoqjax.qmc.world_lines.device.rows import (
    Indices,
    Marks,
    numbers,
    pick,
    positions,
    running_count,
    stable_order,
)


class Events(NamedTuple):
    """In order of time."""

    times: Indices
    elements: Indices
    nodes: tuple[Indices, Indices]
    is_kink: Marks


class Lines(NamedTuple):
    """The places of the events' `legs` in the `order`. Legs on the ghost are not `active`.

    Further legs, the `marks`, stand where each line begins and where it crosses each slice.
    """

    order: Indices
    marks: Int[jax.Array, "chains nodes slices+1"]
    legs: tuple[Indices, Indices]
    active: tuple[Marks, Marks]

    @classmethod
    def of(cls, events: Events, n_nodes: int, ghost: int, slices: Int[Array, " slices"]) -> "Lines":
        (first, second), n_slabs = events.nodes, len(slices) + 1
        n_chains, count = len(first), n_nodes * n_slabs
        slabs = sum((events.times >= time).astype(np.int32) for time in slices)
        keys = _by_leg(numbers(n_chains, count), first * n_slabs + slabs, second * n_slabs + slabs)
        order = stable_order(keys, count)
        places = positions(order, order.shape[1])
        return cls(
            order,
            places[:, :count].reshape(n_chains, n_nodes, n_slabs),
            (places[:, count::2], places[:, count + 1 :: 2]),
            (first != ghost, second != ghost),
        )

    @property
    def tips(self) -> Indices:
        """The first leg of each line, and then the last."""
        firsts = self.marks[:, :, 0]
        ends = jnp.pad(firsts[:, 1:], ((0, 0), (0, 1)), constant_values=self.order.shape[1])
        return jnp.concatenate([firsts, ends - 1], axis=1)

    def bits(
        self, first_bits: Int8[jax.Array, "chains nodes"], is_kink: Marks
    ) -> Callable[[Indices, Indices], Indices]:
        """The bit of a node after one of its legs."""
        kinks = self._count(is_kink)
        origins = first_bits.astype(np.int32) - pick(kinks, self.marks[:, :, 0])
        return lambda node, leg: (pick(origins, node) + pick(kinks, leg)) & 1

    def pieces(self, opens: Marks) -> Indices:
        """The piece after each leg. A line begins with a new one."""
        return self._count(opens, counts_lines=True) - 1

    def _count(self, chosen: Marks, counts_lines: bool = False) -> Indices:
        n_chains, n_nodes, n_slabs = self.marks.shape
        begins = (numbers(n_chains, n_nodes * n_slabs) % n_slabs == 0) & counts_lines
        counted = _by_leg(begins, *(chosen & active for active in self.active))
        return running_count(pick(counted, self.order))


def _by_leg(marks: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    pairs = jnp.stack([first, second], axis=2).reshape(len(marks), -1)
    return jnp.concatenate([marks, pairs], axis=1)
