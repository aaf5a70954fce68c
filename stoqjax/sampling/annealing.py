"""Annealed importance sampling (Neal, 2001): paths from a simple distribution to the target.

A step first weights the state, and then moves it at the new inverse temperature. A schedule is
linear between its knots, and the log-weight of each piece is kept, to tune the next schedule.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.machines import DBM
from stoqjax.sampling.driver import Chunk
from stoqjax.sampling.kernels import Kernel, State
from stoqjax.sampling.random import Stream
from stoqjax.sampling.shares import Program
from stoqjax.sampling.tempering import evenly_spaced
from stoqjax.sampling.tiles import column, get, loop, put_rows, working_precision

# Each segment of a schedule is two equal pieces.
SEGMENTS = 64


class Walkers(NamedTuple):
    """`gains` (pieces, chains) holds log-weights, and `lost` what rounding dropped from the sum.

    `base` holds the log-odds (nodes, chains) that a layered path starts from, or None.
    """

    bits: Array
    base: Array
    gains: Array
    lost: Array

    @classmethod
    def of(cls, bits: np.ndarray, base: np.ndarray | None = None) -> "Walkers":
        gains = working_precision(np.zeros((2 * SEGMENTS, bits.shape[1])))
        base = None if base is None else working_precision(np.broadcast_to(base, bits.shape))
        return cls(bits, base, gains, gains[0])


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

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    @classmethod
    def of(cls, machine: DBM) -> "LayeredPath":
        arrays = machine.weights, machine.biases
        return cls(*jax.tree.map(lambda array: working_precision(np.asarray(array)), arrays))

    def scratch(self, bits: Array) -> None:
        return None

    def step(
        self, stream: Stream, sweep: Array, old: Array, new: Array, at: Walkers, scratch: None
    ) -> tuple[Array, Array, None]:
        sizes = [len(bias) for bias in self.biases]
        starts, stream = [0, *accumulate(sizes)], stream.at(sweep)
        summed = summed_parity(sizes)
        layers, gain = jnp.split(at.bits, starts[1:-1]), jnp.zeros_like(at.lost)
        for parity in summed, 1 - summed:
            for layer in range(parity, len(sizes), 2):
                base = at.base[starts[layer] : starts[layer + 1]]
                bias = self.biases[layer][:, None] - base
                slope = bias + pull(self.weights, layers, layer)
                if parity == summed:
                    after, before = (jax.nn.softplus(base + beta * slope) for beta in (new, old))
                    gain += (after - before).sum(axis=0)
                else:
                    gain += (new - old) * (bias * layers[layer]).sum(axis=0)
                counters = column(starts[layer], sizes[layer])
                layers[layer] = stream.bernoulli(counters, base + new * slope)
        return gain, jnp.concatenate(layers), None


def summed_parity(sizes: Sequence[int]) -> int:
    """Whether the even or the odd layers are summed out: those with more nodes."""
    return int(sum(sizes[1::2]) >= sum(sizes[::2]))


@jax.default_matmul_precision("highest")
def pull(weights: Sequence[Array], layers: list[Array], layer: int) -> Array:
    """The log-odds (nodes, chains) that a layer gets from its neighbours."""
    below = weights[layer - 1].T @ layers[layer - 1].astype(float) if layer else 0
    is_top = layer == len(weights)
    return below + (0 if is_top else weights[layer] @ layers[layer + 1].astype(float))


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
