"""Annealed importance sampling (Neal, 2001): paths from a simple distribution to the target.

A step first weights the state, and then moves it at the new inverse temperature. A schedule is
linear between its knots, and the log-weight of each piece is kept, to tune the next schedule.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Array
from stoqjax.sampling.draws import draw_layer
from stoqjax.sampling.driver import Chunk
from stoqjax.sampling.kernels import Kernel, State
from stoqjax.sampling.layers import DenseLayers, split_layers
from stoqjax.sampling.random import Stream
from stoqjax.sampling.shares import Program
from stoqjax.sampling.tempering import evenly_spaced
from stoqjax.sampling.tiles import get, loop, put_rows, working_precision

# Each segment of a schedule is two equal pieces.
SEGMENTS = 64


class Walkers(NamedTuple):
    """`gains` (pieces, chains) holds log-weights, and `lost` what rounding dropped from the sum.

    On a layered path `bits` is split into layers, and so is `base`, the log-odds that it starts at.
    """

    bits: Array
    base: Array
    gains: Array
    lost: Array

    @classmethod
    def of(cls, bits: np.ndarray) -> "Walkers":
        gains = working_precision(np.zeros((2 * SEGMENTS, bits.shape[1])))
        return cls(bits, None, gains, gains[0])

    @classmethod
    def layered(cls, bits: np.ndarray, base: Array, sizes: Sequence[int]) -> "Walkers":
        base = split_layers(working_precision(np.broadcast_to(base, bits.shape)), sizes)
        return cls.of(bits)._replace(bits=split_layers(bits, sizes), base=base)


@struct.dataclass
class ScaledPath:
    """From uniform bits, by scaling the energy, around any kernel."""

    kernel: Kernel
    energy: Any

    def scratch(self, bits: Array) -> Any:
        return self.kernel.scratch(State(bits, jnp.ones(bits.shape[1])))

    def step(
        self, stream: Stream, sweep: Array, old: Array, new: Array, at: Walkers, scratch: Any
    ) -> tuple[Array, Array, Any]:
        """The gain in log-weight from `old` to `new`, and the bits after a move at `new`."""
        gain = (old - new) * self.energy(at.bits)
        state = State(at.bits, jnp.full(gain.shape, new))
        state, scratch = self.kernel.step(stream, sweep, state, scratch)
        return gain, state.bits, scratch


@struct.dataclass
class LayeredPath:
    """From independent bits, with every other layer summed out of the weights.

    The fields that give the weight also give the next draw, so a step costs one Gibbs sweep.
    """

    layers: DenseLayers
    summed: int = struct.field(pytree_node=False)

    def scratch(self, bits: Array) -> None:
        return None

    def step(
        self, stream: Stream, sweep: Array, old: Array, new: Array, at: Walkers, scratch: None
    ) -> tuple[Array, Array, None]:
        bits, gain, stream = list(at.bits), jnp.zeros_like(at.lost), stream.at(sweep)
        for parity in self.summed, 1 - self.summed:
            for layer in range(parity, len(bits), 2):
                base = at.base[layer]
                bias = self.layers.biases[layer] - base
                slope = bias + self.layers.pull(bits, layer)
                after = base + new * slope
                if parity == self.summed:
                    terms, leaving = _softplus_change(base + old * slope, after), None
                else:
                    terms, leaving = (new - old) * bias * bits[layer], bits[layer]
                # Fused with the sum, the terms would not be vectorised.
                gain += lax.optimization_barrier(terms).sum(axis=0)
                bits[layer] = draw_layer(stream, self.layers.first_slot(layer), after, leaving)
        return gain, tuple(bits), None


def _softplus_change(before: Array, after: Array) -> Array:
    ratio = (1 + jnp.exp(-jnp.abs(after))) / (1 + jnp.exp(-jnp.abs(before)))
    return jnp.maximum(after, 0) - jnp.maximum(before, 0) + jnp.log(ratio)


def summed_parity(sizes: Sequence[int]) -> int:
    """Whether the even or the odd layers are summed out: those with more nodes."""
    return int(sum(sizes[1::2]) >= sum(sizes[::2]))


class Schedule(NamedTuple):
    """Inverse temperatures at the ends of the segments, and the steps in a piece."""

    knots: Array
    steps_per_piece: Array

    @classmethod
    def of(cls, knots: np.ndarray, steps: float) -> "Schedule":
        return cls(working_precision(knots), np.int32(math.ceil(steps / (2 * SEGMENTS))))

    @property
    def steps(self) -> int:
        return 2 * SEGMENTS * int(self.steps_per_piece)

    def reversed(self) -> "Schedule":
        return self._replace(knots=self.knots[::-1].copy())

    def beta(self, step: Array) -> Array:
        segment, done = jnp.divmod(step, 2 * self.steps_per_piece)
        start, end = get(self.knots, segment), get(self.knots, jnp.minimum(segment + 1, SEGMENTS))
        return start + (end - start) * done / (2 * self.steps_per_piece)

    def retuned(self, variances: np.ndarray, steps: float) -> "Schedule":
        """The schedule of least variance: every segment then adds the same to it."""
        return self.of(evenly_spaced(self.knots, np.sqrt(variances), SEGMENTS + 1), steps)


def segment_variances(gains: np.ndarray) -> np.ndarray:
    """What each segment adds to the log-weights' variance, as far as more steps would cut it.

    Taking the difference of its two pieces removes the part that is due to frozen modes.
    """
    return (gains[0::2] - gains[1::2]).var(axis=-1)


@Program
def anneal(chunk: Chunk, share: tuple[Array, Walkers]) -> tuple[Any]:
    (path, schedule), (chains, walkers) = chunk.shared, share

    def step(done: Array, carry: Any) -> Any:
        (at, scratch), sweep = carry, chunk.first + done
        betas = schedule.beta(sweep), schedule.beta(sweep + 1)
        gain, bits, scratch = path.step(Stream(chunk.seed, chains), sweep, *betas, at, scratch)
        # Kahan's summation, since float32 would round a million like terms the same way.
        piece, gain = sweep // schedule.steps_per_piece, gain + at.lost
        before = get(at.gains, piece)
        after = before + gain
        gains = put_rows(at.gains, piece, after[None])
        return Walkers(bits, at.base, gains, gain - (after - before)), scratch

    return ((chains, loop(chunk.count, step, (walkers, path.scratch(walkers.bits)))[0]),)
