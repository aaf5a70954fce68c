"""The built-in kernels, which keep nodes in an order of their own, in *slots*."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int, Int8

from stoqjax.arrays import Array, Scalar, is_traced, namespace
from stoqjax.errors import TooLarge
from stoqjax.runtime.hardware import Hardware
from stoqjax.runtime.loops import Scratch
from stoqjax.runtime.ops import pad_rows, take
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels.clusters import Clusters
from stoqjax.sampling.kernels.draws import MAX_SLOTS
from stoqjax.sampling.kernels.gibbs import Colours, Tape
from stoqjax.sampling.kernels.protocol import Betas, Bits, Info, Kernel

# Kernels index the bits of one share of the chains with int32.
MAX_SHARE_BITS = 2**31 - 1


class Slots(NamedTuple):
    bits: Int8[Array, "slots chains"]
    scratch: Scratch


@struct.dataclass
class Sweep:
    """Block Gibbs over the tapes, and then a cluster move."""

    tapes: tuple[Tape | Colours, ...]
    clusters: Clusters | None
    n_clamped: int = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The number of rows in the state."""
        swept = self.n_clamped + sum(tape.capacity for tape in self.tapes)
        return max(swept, self.clusters.capacity if self.clusters else 1)

    def for_one_chain(self) -> "Sweep":
        """Quicker on a CPU, but only in programs whose options keep XLA from dropping barriers."""
        tapes = (replace(t, reads_apart=True) if isinstance(t, Tape) else t for t in self.tapes)
        return replace(self, tapes=tuple(tapes))

    def init(self, bits: Int8[Array, "slots chains"]) -> Slots:
        slots, chains = max(self.capacity, len(bits)), bits.shape[1]
        messages = [tape.scratch(chains) for tape in self.tapes]
        padded = bits if len(bits) == slots else pad_rows(bits, slots)
        return Slots(padded, Scratch.shaped(messages))

    def step(self, stream: Stream, state: Slots, beta: Betas) -> tuple[Slots, Info]:
        bits, messages = state.bits, list(state.scratch.read())
        if len(bits) > MAX_SLOTS or bits.size > MAX_SHARE_BITS:
            raise TooLarge(
                f"{bits.shape[1]:,} chains of {len(bits):,} slots are past the limits of "
                f"{MAX_SLOTS:,} slots and {MAX_SHARE_BITS:,} bits on one core or device; run fewer "
                "chains at a time"
            )
        for index, tape in enumerate(self.tapes):
            bits, messages[index] = tape.sweep(stream, bits, beta[None], messages[index])
        if self.clusters:
            bits = self.clusters.move(stream.fork(0), bits, beta[None])
        return Slots(bits, state.scratch.written(messages)), {}

    def bits(self, state: Slots) -> Int8[Array, "slots chains"]:
        return state.bits

    def cost(self, hardware: Hardware) -> float:
        return self.capacity


@struct.dataclass
class InSlots:
    """A kernel over `n_slots` slots, as a kernel over nodes. `work` is its cost."""

    kernel: Kernel
    slots: Int[Array, " nodes"]
    work: Scalar
    n_slots: int = struct.field(pytree_node=False)

    def init(self, bits: Bits) -> Any:
        shape = self.n_slots, bits.shape[1]
        if is_traced(self.slots, bits):
            placed = jnp.zeros(shape, np.int8).at[self.slots].set(bits, unique_indices=True)
            return self.kernel.init(placed)
        rows = np.zeros(shape, np.int8)
        rows[np.asarray(self.slots)] = bits
        return self.kernel.init(rows)

    def step(self, stream: Stream, state: Any, beta: Betas) -> tuple[Any, Info]:
        return self.kernel.step(stream, state, beta)

    def bits(self, state: Any) -> Bits:
        rows = self.kernel.bits(state)
        if namespace(rows, self.slots) is np:
            return np.take(np.asarray(rows), np.asarray(self.slots), axis=0)
        return take(rows, self.slots)

    def cost(self, hardware: Hardware) -> float:
        return float(self.work)
