"""Parallel tempering around any kernel, on a ladder that tunes itself.

Even and odd pairs of rungs take turns to swap, which carries replicas along the ladder in linear
time, and rungs are placed so that all pairs swap equally often (Syed et al., "Non-reversible
parallel tempering", 2022). Replicas stay in place; it is their temperatures that move.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Bool, Float, Int, Int8

from stoqjax.arrays import Array, Scalar, namespace
from stoqjax.runtime.hardware import Hardware
from stoqjax.runtime.loops import loop
from stoqjax.runtime.ops import column, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.sampling.kernels.protocol import Betas, Bits, Info, Kernel, Total

MAX_RUNGS = 256
_FEWEST_RUNGS = 4
SWEEPS_PER_SWAP = 2
# The gap in inverse temperature times the energy's deviation, at which 44% of swaps succeed.
_SPACING = 1.1
# Another number of rungs costs a compilation, so it must differ by this ratio.
_RESIZE_RATIO = 1.35


class Ladders(NamedTuple):
    """`replicas` is a kernel's state, with its axis of chains split into (replicas, ladders).

    `rung` is each replica's place, and `rising` whether it was hottest more lately than coldest.
    `trips` counts its arrivals at the cold end. `rejections` sums the odds that each rung refuses
    to swap with the next.
    """

    replicas: Any
    rung: Int[Array, "replicas ladders"]
    rising: Bool[Array, "replicas ladders"]
    trips: Int[Array, "replicas ladders"]
    rejections: Float[Array, "rungs ladders"]


@struct.dataclass
class Tempering:
    """A kernel whose chains are ladders: `sweeps` of every replica, then one round of swaps.

    `betas` rise, and multiply the ladder's own. Its bits are those of the coldest replica.
    """

    kernel: Kernel
    energy: Total
    betas: Float[Array, " rungs"]
    is_swapping: Scalar = np.True_
    sweeps: int = struct.field(pytree_node=False, default=SWEEPS_PER_SWAP)

    def init(self, bits: Bits) -> Ladders:
        """Each ladder starts wholly in one state, so ladders agree only once they forget it."""
        return self.place(namespace(bits).repeat(bits[:, None], len(self.betas), axis=1))

    def place(self, bits: Int8[Array, "nodes rungs ladders"]) -> Ladders:
        zeros = np.zeros(bits.shape[1:], np.int32)
        rung = zeros + np.arange(len(zeros), dtype=np.int32)[:, None]
        replicas = _unflattened(self.kernel.init(_flattened(bits)), zeros.shape)
        return Ladders(replicas, rung, zeros != 0, zeros, working_precision(zeros))

    def step(self, stream: Stream, state: Ladders, beta: Betas) -> tuple[Ladders, Info]:
        rungs, shape = len(self.betas), state.rung.shape
        numbers = stream.chains[None] * np.uint32(rungs) + column(0, rungs).astype(jnp.uint32)
        inner, ladder = stream._replace(chains=numbers.ravel()), jnp.asarray(self.betas)
        betas = (ladder[state.rung] * beta[None]).ravel()

        def sweep(number: Scalar, replicas: Any) -> Any:
            return self.kernel.step(inner.fork(1 + number), replicas, betas)[0]

        replicas = loop(self.sweeps, sweep, _flattened(state.replicas))
        energies = beta[None] * self.energy(self.kernel.bits(replicas)).reshape(shape)
        return self._swap(stream, state._replace(replicas=_unflattened(replicas, shape)), energies)

    def _swap(self, stream: Stream, state: Ladders, energies: Array) -> tuple[Ladders, Info]:
        rungs, ladders = state.rung.shape
        lanes, pairs = column(0, ladders).T, column(0, rungs - 1)
        energies = jnp.zeros_like(energies).at[state.rung, lanes].set(energies, unique_indices=True)
        chances = jnp.exp(
            jnp.minimum(jnp.diff(self.betas)[:, None] * jnp.diff(energies, axis=0), 0)
        )
        is_offered = (pairs % 2 == jnp.int32(jnp.uint32(stream.step) % 2)) & self.is_swapping
        swaps = (is_offered & (stream.fork(0).uniform(pairs) < chances)).astype(jnp.int32)
        moves = jnp.diff(jnp.pad(swaps, ((1, 1), (0, 0))), axis=0)
        rung = state.rung + moves[state.rung, lanes]
        arrived = state.rising & (rung == rungs - 1)
        rejections = state.rejections + jnp.pad(1 - chances, ((0, 1), (0, 0)))
        rising = (state.rising & ~arrived) | (rung == 0)
        state = Ladders(state.replicas, rung, rising, state.trips + jnp.int32(arrived), rejections)
        return state, {"swap_rate": chances.mean(axis=0)}

    def bits(self, state: Ladders) -> Bits:
        is_cold = (state.rung == len(self.betas) - 1).astype(np.int8)
        return (self._replica_bits(state) * is_cold[None]).max(axis=1)

    def by_rung(self, state: Ladders) -> Int8[Array, "nodes rungs ladders"]:
        xp, bits = namespace(state, self), self._replica_bits(state)
        return xp.take_along_axis(bits, xp.argsort(state.rung, axis=0)[None], axis=1)

    def cost(self, hardware: Hardware) -> float:
        return len(self.betas) * (self.sweeps + 0.5) * self.kernel.cost(hardware)

    def _replica_bits(self, state: Ladders) -> Int8[Array, "nodes replicas ladders"]:
        return _unflattened(self.kernel.bits(_flattened(state.replicas)), state.rung.shape)


def _flattened(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-2], math.prod(a.shape[-2:])), tree)


def _unflattened(tree: Any, shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda array: array.reshape(*array.shape[:-1], *shape), tree)


def first_ladder(length: float) -> np.ndarray:
    """Inverse temperatures from 0 to 1, for a guess at the thermodynamic length."""
    return np.linspace(0, 1, _rungs_for(length)) ** 1.5


def _rungs_for(length: float) -> int:
    return min(MAX_RUNGS, max(_FEWEST_RUNGS, 2 * math.ceil((length / _SPACING + 1) / 2)))


def retuned(betas: np.ndarray, swap_rates: np.ndarray, resize: bool) -> np.ndarray:
    """A ladder with equal swap rates, from those of another."""
    from scipy.special import erfcinv

    # Gaussian energies swap at the rate erfc(distance / 2).
    distances = 2 * erfcinv(swap_rates.clip(1e-6, 1))
    count = _rungs_for(distances.sum())
    if not resize or 1 / _RESIZE_RATIO < count / len(betas) < _RESIZE_RATIO:
        count = len(betas)
    return evenly_spaced(betas, distances, count)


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
