"""Machines in which each row, or each chain, holds its own choice of visible nodes fixed."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.machines import DBM, HBM
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.runtime.ops import pad_rows, working_precision
from stoqjax.runtime.random import Stream
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.energies import energies
from stoqjax.sampling.kernels.dense import DenseGibbs, dense_sweep_cost, join_layers, split_layers
from stoqjax.sampling.kernels.protocol import Chains, Sweeping
from stoqjax.sampling.targets import Bound, Target


class Pins:
    """The machine with two more nodes for each column that only some rows miss.

    While the first is on it forbids a 1 in that column, and the second a 0. So one set of clamped
    nodes, and with it one plan and one program, serves every mask.
    """

    def __init__(self, machine: Any, missing: np.ndarray) -> None:
        self.machine, is_open = machine, missing.any(axis=0)
        self.open, self.known = np.flatnonzero(is_open), np.flatnonzero(~is_open)
        self._mixed = np.flatnonzero(is_open & ~missing.all(axis=0))

    @cached_property
    def target(self) -> Target:
        hbm, count = self.machine.to_hbm(), len(self._mixed)
        switches = hbm.n_nodes + np.arange(2 * count)
        pairs = np.stack([switches, np.tile(self._mixed, 2)], axis=1)
        tables = np.repeat([[0, 0, 0, np.inf], [0, 0, np.inf, 0]], count, axis=0)
        groups = [*hbm.groups, (pairs, tables)]
        pinned = HBM.from_groups(hbm.n_visible, hbm.n_hidden + 2 * count, groups)
        clamped = np.append(self.known, switches)
        # Two cases, so that nothing is concluded from these bits.
        return Target(pinned, pinned, clamped, np.zeros((len(clamped), 2), np.int8))

    @property
    def clamp(self) -> dict[int, int]:
        return dict.fromkeys(self.target.clamped.tolist(), 0)

    def values(self, bits: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """The bits (rows, clamped nodes) that pin what these rows show."""
        shown, ones = ~missing[:, self._mixed], bits[:, self._mixed] != 0
        return np.hstack([bits[:, self.known], shown & ~ones, shown & ones], dtype=np.int8)


@struct.dataclass
class _LayerKernel:
    """A state is the layers' bits, the visible mask, and the pull of the columns left out."""

    layers: DenseGibbs

    def step(self, stream: Stream, state: Any, beta: Array) -> tuple[Any, dict]:
        bits, (missing, known) = list(state[0]), state[1:]
        for layer in self.layers.order:
            log_odds = self.layers.biases[layer] + self.layers.pull(bits, layer)
            log_odds = log_odds + known if layer == 1 else log_odds
            drawn = self.layers.draw(stream, layer, log_odds, bits[layer])
            bits[layer] = drawn if layer else jnp.where(missing, drawn, bits[0])
        return (tuple(bits), missing, known), {}


@struct.dataclass
class _CountOnes:
    """The observer of how often each bit of the state's first part is 1."""

    def init(self, chains: Chains) -> Any:
        return jax.tree.map(lambda part: np.zeros(part.shape, np.int32), chains.state[0])

    def update(self, ones: Any, chains: Chains) -> Any:
        return jax.tree.map(jnp.add, ones, chains.state[0])


class LayeredChains:
    """Chains of a dense DBM, which leave out the columns that no row misses."""

    def __init__(self, pins: Pins, dbm: DBM) -> None:
        self.pins, first = pins, np.asarray(dbm.weights[0])
        self._known = working_precision(first[pins.known].T)
        weights = first[pins.open], *dbm.weights[1:]
        biases = np.asarray(dbm.biases[0])[pins.open], *dbm.biases[1:]
        self._sizes = [len(bias) for bias in biases]
        self._nodes = np.delete(np.arange(dbm.n_nodes), pins.known)
        self.kernel = jax.device_put(_LayerKernel(DenseGibbs.stacked(weights, biases)))
        self.sweep_cost = dense_sweep_cost(self._sizes)

    def state_of(self, bits: np.ndarray, missing: np.ndarray) -> Any:
        masks = split_layers(missing[self.pins.open], self._sizes[:1])
        pulls = split_layers(self._known @ bits[self.pins.known], self._sizes[1:2])
        return split_layers(bits[self._nodes], self._sizes), *masks, *pulls

    def read(self, state: Any, ones: Any, bits: np.ndarray, means: np.ndarray) -> np.ndarray:
        bits[self._nodes], means[self._nodes] = (
            join_layers(part, self._sizes) for part in (state[0], ones)
        )
        return np.ones(bits.shape[1], bool)


class PinnedChains:
    """Chains of any machine, by the kernel of its pinned form."""

    def __init__(self, pins: Pins) -> None:
        self.pins, self.sweep_cost = pins, pins.target.cost("gibbs")

    @cached_property
    def _bound(self) -> Bound:
        return self.pins.target.bind(self.pins.target.local_kernel)

    @cached_property
    def kernel(self) -> Any:
        return jax.device_put(self._bound.kernel)

    def state_of(self, bits: np.ndarray, missing: np.ndarray) -> Any:
        target = self.pins.target
        bits = pad_rows(bits, target.n_nodes)
        bits[target.clamped] = self.pins.values(bits.T, missing.T).T
        return self._bound.kernel.init(bits)

    def read(self, state: Any, ones: Any, bits: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Write the nodes' bits and counts of ones, and say which chains are in allowed states."""
        slots = self._bound.kernel.slots
        bits[:], means[:] = state[0][slots[: len(bits)]], ones[slots[: len(bits)]]
        return energies(self.pins.target.hbm, state[0][slots]) < FORBIDDEN / 2


def run_pinned(
    chains: LayeredChains | PinnedChains,
    seed: Array,
    states: np.ndarray,
    missing: np.ndarray,
    sweeps: int,
    runner: Runner,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From states (chains, nodes): the last ones, their means, and which ones are allowed."""
    bits, means = states.T.copy(), np.zeros(states.shape[::-1], np.float32)
    state = chains.state_of(bits, missing.T)
    start = Chains(state, working_precision(np.ones(len(states))))
    cost = len(states) * chains.sweep_cost
    run = runner.start(Sweeping(chains.kernel), start, seed, _CountOnes(), cost=cost)
    ones = run.observe(sweeps)
    end = run.finish().state
    allowed = chains.read(end, ones, bits, means)
    # Among forbidden states, a pin may have given way to another constraint.
    np.copyto(bits.T[:, : missing.shape[1]], states[:, : missing.shape[1]], where=~missing)
    return bits.T, means.T / sweeps, allowed
