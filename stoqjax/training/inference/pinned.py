"""Machines in which each row, or each chain, holds its own choice of visible nodes fixed."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax.arrays import Array
from stoqjax.machines import HBM, Machine
from stoqjax.sampling.dense import dense_dbm
from stoqjax.sampling.draws import draw_layer
from stoqjax.sampling.driver import Budget, Chunk, run_steps
from stoqjax.sampling.kernels import State
from stoqjax.sampling.layers import DenseLayers, join_layers, split_layers
from stoqjax.sampling.random import Stream
from stoqjax.sampling.shares import Program
from stoqjax.sampling.targets import Target, energies
from stoqjax.sampling.tiles import FORBIDDEN, loop, working_precision


class Pins:
    """The machine with two more nodes for each column that only some rows miss.

    While the first is on it forbids a 1 in that column, and the second a 0. So one set of clamped
    nodes, and with it one plan and one program, serves every mask.
    """

    def __init__(self, machine: Machine, missing: np.ndarray) -> None:
        self.machine, is_open = machine, missing.any(axis=0)
        self._known = np.flatnonzero(~is_open)
        self._mixed = np.flatnonzero(is_open & ~missing.all(axis=0))

    @cached_property
    def target(self) -> Target:
        hbm, count = self.machine.to_hbm(), len(self._mixed)
        switches = hbm.n_nodes + np.arange(2 * count)
        pairs = np.stack([switches, np.tile(self._mixed, 2)], axis=1)
        tables = np.repeat([[0, 0, 0, np.inf], [0, 0, np.inf, 0]], count, axis=0)
        groups = [*hbm.groups, (pairs, tables)]
        pinned = HBM.from_groups(hbm.n_visible, hbm.n_hidden + 2 * count, groups)
        clamped = np.append(self._known, switches)
        # Two cases, so that nothing is concluded from these bits.
        return Target(pinned, pinned, clamped, np.zeros((len(clamped), 2), np.int8))

    @property
    def clamp(self) -> dict[int, int]:
        return dict.fromkeys(self.target.clamped.tolist(), 0)

    def values(self, bits: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """The bits (rows, clamped nodes) that pin what these rows show."""
        shown, ones = ~missing[:, self._mixed], bits[:, self._mixed] != 0
        return np.hstack([bits[:, self._known], shown & ~ones, shown & ones], dtype=np.int8)


@struct.dataclass
class _LayerKernel:
    """A state is the layers' bits and the mask of the missing visible ones."""

    layers: DenseLayers

    def scratch(self, state: State) -> None:
        return None

    def step(self, stream: Stream, sweep: Array, state: Any, scratch: None) -> tuple[Any, None]:
        bits, missing, stream = list(state[0]), state[1], stream.at(sweep)
        for layer in [*range(1, len(bits), 2), *range(0, len(bits), 2)]:
            log_odds = self.layers.biases[layer] + self.layers.pull(bits, layer)
            drawn = draw_layer(stream, self.layers.first_slot(layer), log_odds, bits[layer])
            bits[layer] = drawn if layer else jnp.where(missing, drawn, bits[0])
        return (tuple(bits), missing), None


@Program
def count_ones(chunk: Chunk, share: Any) -> tuple[Any]:
    """Sweep, and count how often each bit of the state's first part is 1."""
    kernel, (chains, (state, ones)) = chunk.shared, share

    def sweep(done: Array, carry: Any) -> Any:
        state, scratch = kernel.step(Stream(chunk.seed, chains), chunk.first + done, *carry[:2])
        return state, scratch, jax.tree.map(jnp.add, carry[2], state[0])

    state, _, ones = loop(chunk.count, sweep, (state, kernel.scratch(state), ones))
    return ((chains, (state, ones)),)


class PinnedChains:
    """Runs chains whose states are rows (chains, nodes), each with its own mask."""

    def __init__(self, pins: Pins, budget: Budget) -> None:
        self.pins, self.budget, dbm = pins, budget, dense_dbm(pins.machine)
        self.dbm = dbm if dbm and dbm.weights else None

    @cached_property
    def sweep_cost(self) -> float:
        if self.dbm:
            return Target.of(self.dbm, None).cost("gibbs")
        return self.pins.target.cost("gibbs")

    @cached_property
    def _bound(self) -> Any:
        return self.pins.target.bind(self.pins.target.local_kernel)

    @cached_property
    def _kernel(self) -> Any:
        if self.dbm:
            return jax.device_put(_LayerKernel(DenseLayers.of(self.dbm.weights, self.dbm.biases)))
        return jax.device_put(self._bound.kernel)

    def run(
        self, seed: Array, states: np.ndarray, missing: np.ndarray, sweeps: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last states, their means over the sweeps, and which states are allowed."""
        count, n_nodes = states.shape
        if dbm := self.dbm:
            start: Any = split_layers(states.T, dbm.sizes), *split_layers(missing.T, dbm.sizes[:1])
        else:
            target = self.pins.target
            bits = np.pad(states.T, ((0, target.n_nodes - n_nodes), (0, 0)))
            bits[target.clamped] = self.pins.values(states, missing).T
            start = State(self._bound.in_slots(bits), working_precision(np.ones(count)))
        start = start, jax.tree.map(lambda bits: np.zeros(bits.shape, np.int32), start[0])
        cost = count * self.sweep_cost
        end, ones = run_steps(count_ones, self._kernel, seed, start, sweeps, cost, self.budget)
        if dbm:
            bits, ones = (join_layers(part, dbm.sizes) for part in (end[0], ones))
            allowed = np.ones(count, bool)
        else:
            bits, ones = end[0][self._bound.slots], ones[self._bound.slots]
            allowed = energies(target.hbm, bits) < FORBIDDEN / 2
        ends = bits[:n_nodes].T.copy()
        # Among forbidden states, a pin may have given way to another constraint.
        np.copyto(ends[:, : missing.shape[1]], states[:, : missing.shape[1]], where=~missing)
        return ends, ones[:n_nodes].T.astype(np.float32) / max(sweeps, 1), allowed
