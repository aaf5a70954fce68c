"""Parallel tempering around any kernel, on a ladder that tunes itself.

Even and odd pairs of rungs take turns to swap, which carries replicas along the ladder in linear
time, and rungs are placed so that all pairs swap equally often (Syed et al., "Non-reversible
parallel tempering", 2022). Replicas stay in place; it is their temperatures that move.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.sampling.kernels import Kernel, State
from stoqjax.sampling.random import Stream
from stoqjax.sampling.tiles import column, loop, working_precision

MAX_RUNGS = 256
_FEWEST_RUNGS = 4
SWEEPS_PER_SWAP = 2
# The gap in inverse temperature times the energy's deviation, at which 44% of swaps succeed.
_SPACING = 1.1
# Another number of rungs costs a compilation, so it must differ by this ratio.
_RESIZE_RATIO = 1.35
# A swap's random numbers belong to a move that no kernel has.
_SWAP_MOVE = 1 << 16


class Ladders(NamedTuple):
    """`bits` has shape (slots, replicas, ladders), and the rest (replicas or rungs, ladders).

    `rung` is each replica's place, and `rising` whether it was hottest more lately than coldest.
    `trips` counts its arrivals at the cold end. `rejections` sums the odds that each rung refuses
    to swap with the next.
    """

    bits: Array
    rung: Array
    rising: Array
    trips: Array
    rejections: Array

    @classmethod
    def of(cls, bits: np.ndarray) -> "Ladders":
        """From bits (slots, rungs, ladders)."""
        zeros = np.zeros(bits.shape[1:], np.int32)
        rung = zeros + np.arange(len(zeros), dtype=np.int32)[:, None]
        return cls(bits, rung, zeros != 0, zeros, working_precision(zeros))

    def by_rung(self) -> np.ndarray:
        return np.take_along_axis(self.bits, np.argsort(self.rung, axis=0)[None], axis=1)

    def restarted(self) -> "Ladders":
        """With the counts at zero."""
        return self._replace(trips=0 * self.trips, rejections=0 * self.rejections)


@struct.dataclass
class Tempering:
    """A kernel over `Ladders`: a few sweeps of every replica, then one round of swaps."""

    kernel: Kernel
    energy: Any
    betas: Array
    is_swapping: Array = np.True_

    def scratch(self, state: Ladders) -> Any:
        return self.kernel.scratch(self._replicas(state))

    def _replicas(self, state: Ladders) -> State:
        return State(state.bits.reshape(len(state.bits), -1), self.betas[state.rung].ravel())

    def step(
        self, stream: Stream, turn: Array, state: Ladders, scratch: Any
    ) -> tuple[Ladders, Any]:
        rungs = len(self.betas)
        numbers = stream.chains[None] * np.uint32(rungs) + column(0, rungs).astype(jnp.uint32)
        inner = Stream(stream.seed, numbers.ravel())
        replicas, scratch = loop(
            SWEEPS_PER_SWAP,
            lambda sweep, carry: self.kernel.step(inner, SWEEPS_PER_SWAP * turn + sweep, *carry),
            (self._replicas(state), scratch),
        )
        state = state._replace(bits=replicas.bits.reshape(state.bits.shape))
        energies = self.energy(replicas.bits).reshape(state.rung.shape)
        return self._swap(stream.at(turn, _SWAP_MOVE), turn, state, energies), scratch

    def _swap(self, stream: Stream, turn: Array, state: Ladders, energies: Array) -> Ladders:
        rungs, ladders = state.rung.shape
        lanes = column(0, ladders).T
        energies = jnp.zeros_like(energies).at[state.rung, lanes].set(energies, unique_indices=True)
        gains = jnp.diff(self.betas)[:, None] * jnp.diff(energies, axis=0)
        chances, pairs = jnp.exp(jnp.minimum(gains, 0)), column(0, rungs - 1)
        is_offered = self.is_swapping & ((pairs + turn) % 2 == 0)
        swaps = (is_offered & (stream.uniform(pairs) < chances)).astype(jnp.int32)
        moves = jnp.diff(jnp.pad(swaps, ((1, 1), (0, 0))), axis=0)
        rung = state.rung + moves[state.rung, lanes]
        arrived = state.rising & (rung == rungs - 1)
        rejections = state.rejections + jnp.pad(1 - chances, ((0, 1), (0, 0)))
        rising = (state.rising & ~arrived) | (rung == 0)
        return Ladders(state.bits, rung, rising, state.trips + arrived, rejections)

    def coldest(self, state: Ladders) -> Array:
        """Bits (slots, ladders) at the last rung."""
        is_cold = (state.rung == len(self.betas) - 1).astype(jnp.int8)
        return (state.bits * is_cold[None]).max(axis=1)


def first_ladder(length: float) -> np.ndarray:
    """Inverse temperatures from 0 to 1, for a guess at the thermodynamic length."""
    return np.linspace(0, 1, _rungs_for(length)) ** 1.5


def _rungs_for(length: float) -> int:
    return min(MAX_RUNGS, max(_FEWEST_RUNGS, 2 * math.ceil((length / _SPACING + 1) / 2)))


def swap_rates(state: Ladders, turns: int) -> np.ndarray:
    return 1 - state.rejections[:-1].mean(axis=1, dtype=float) / max(turns, 1)


def retuned(
    betas: np.ndarray, state: Ladders, turns: int, resize: bool = True
) -> tuple[np.ndarray, Ladders]:
    """A ladder with equal swap rates, from those of the last `turns`, and replicas for it."""
    from scipy.special import erfcinv

    # Gaussian energies swap at the rate erfc(distance / 2).
    distances = 2 * erfcinv(swap_rates(state, turns).clip(1e-6, 1))
    count = _rungs_for(distances.sum())
    if not resize or 1 / _RESIZE_RATIO < count / len(betas) < _RESIZE_RATIO:
        count = len(betas)
    tuned = evenly_spaced(betas, distances, count)
    if count == len(betas):
        return tuned, state.restarted()
    return tuned, Ladders.of(state.by_rung()[:, np.searchsorted(betas, tuned)])


def needless_rungs(before: np.ndarray, after: np.ndarray) -> int:
    """How many hot rungs can go, since the next still forgets its state without any swaps.

    The bits (nodes, rungs, ladders) lie a few sweeps apart. Each rung must move nearly as far as
    independent draws would, with no node and no ladder left behind.
    """
    means, changed = np.mean([before, after], axis=(0, 3)), before != after
    expected = 2 * means * (1 - means)
    of_nodes, of_ladders = changed.mean(axis=2), changed.sum(axis=0)
    forgets = of_ladders.mean(axis=1) > 0.75 * expected.sum(axis=0)
    forgets &= of_ladders.min(axis=1) > 0.2 * expected.sum(axis=0)
    forgets &= ((of_nodes > 0.1 * expected) | (expected < 0.3)).all(axis=0)
    return max(int(np.append(forgets[: 1 - _FEWEST_RUNGS], False).argmin()) - 1, 0)


def evenly_spaced(knots: np.ndarray, distances: np.ndarray, count: int) -> np.ndarray:
    """`count` points with the same ends as `knots`, given the distances between those."""
    # The floor keeps a few points where nothing seemed to happen.
    along = np.append(0, np.cumsum(distances + 0.05 * distances.mean() + 1e-12))
    return np.interp(np.linspace(0, along[-1], count), along, knots)
