"""Training steps for a Boltzmann machine on any graph, by the kernels of `sampling`."""

from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax import graphs
from stoqjax.arrays import Array
from stoqjax.machines import BoltzmannMachine
from stoqjax.machines.topology import Topology
from stoqjax.runtime.random import key_of
from stoqjax.sampling.chains import run_chains
from stoqjax.sampling.kernels.planning import Plan, plan_kernel
from stoqjax.training.network import Network, States, draw, log_mean_factor
from stoqjax.training.noise import Noise

CLAMPED_SWEEPS = 20
# A matrix product beats gathering the ends of edges until it has this many entries an edge.
_ENTRIES_PER_EDGE = 64


@struct.dataclass
class Graph(Network):
    """All nodes are one group."""

    @staticmethod
    def parts(machine: Any) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        return (machine.weights,), (machine.biases,)

    @staticmethod
    def with_parts(machine: Any, weights: Any, biases: Any) -> Any:
        return machine.replace(weights=weights[0], biases=biases[0])

    @property
    def _is_dense(self) -> bool:
        return self.parameters.n_nodes**2 <= _ENTRIES_PER_EDGE * len(self.parameters.edges)

    def _arcs(self) -> tuple[np.ndarray, np.ndarray, Array]:
        """Each edge in both directions, and its weight."""
        edges = self.parameters.edges
        return edges.T.ravel(), edges.T[::-1].ravel(), jnp.tile(self.parameters.weights, 2)

    def pull(self, values: States) -> States:
        (heads, tails, weights), size = self._arcs(), self.parameters.n_nodes
        if self._is_dense:
            return (values[0] @ jnp.zeros((size, size)).at[heads, tails].add(weights),)
        return (jax.ops.segment_sum(weights[:, None] * values[0].T[tails], heads, size).T,)

    def pair_sums(self, left: States, right: States) -> tuple[Array, ...]:
        first, second = self.parameters.edges.T
        if self._is_dense:
            return ((left[0].T @ right[0])[first, second],)
        return ((left[0].T[first] * right[0].T[second]).sum(axis=1),)

    def independent(self, clamped: bool) -> np.ndarray:
        return _independent(self.parameters.topology, clamped)

    def sweep(self, noise: Noise, states: States, count: int, beta: Array = None) -> States:
        return self._gibbs(noise, states, count, 1.0 if beta is None else beta, clamped=False)

    def infer(self, noise: Noise, visible: Array) -> States:
        states = self.guess(visible)
        if self.independent(clamped=True).sum() == self.parameters.n_hidden:
            return states
        return self._gibbs(noise.at(0), draw(noise.at(1), states), CLAMPED_SWEEPS, 1.0, True)

    def _gibbs(
        self, noise: Noise, states: States, count: int, beta: Array, clamped: bool
    ) -> States:
        bits = run_chains(
            key_of(noise.seed),
            self.plain(),
            chains=len(states[0]),
            sweeps=count,
            kernel=_plan(self.parameters.topology, clamped),
            beta=beta,
            start=states[0],
        )
        return (bits.astype(float),)

    def flip_odds(self, states: States, columns: Array) -> Array:
        (bits,), n_visible = states, self.parameters.n_visible
        chances = jax.nn.sigmoid(self.fields(states)[0]).at[:, :n_visible].set(bits[:, :n_visible])
        heads, tails, weights = self._arcs()
        arcs = np.flatnonzero(heads < n_visible)
        factors = log_mean_factor(
            chances.T[tails[arcs]], weights[arcs][:, None], bits.T[heads[arcs]] > 0
        )
        odds = jax.ops.segment_sum(factors, heads[arcs], n_visible).T[:, columns]
        return odds + (1 - 2 * bits[:, columns]) * self.plain().biases[columns][None]


@lru_cache(maxsize=8)
def _plan(topology: Topology, clamped: bool) -> Plan:
    zeros = np.zeros(topology.n_nodes), np.zeros(topology.n_factors), np.zeros(())
    fixed = range(topology.n_visible if clamped else 0)
    return plan_kernel(BoltzmannMachine(topology, None, *zeros), clamped=fixed)


@lru_cache(maxsize=8)
def _independent(topology: Topology, clamped: bool) -> np.ndarray:
    """The largest colour class of the free nodes."""
    first, edges = topology.n_visible if clamped else 0, topology.factors[0]
    mask = np.zeros(topology.n_nodes, bool)
    if first < topology.n_nodes:
        colours = graphs.colour(topology.n_nodes - first, edges[edges.min(axis=1) >= first] - first)
        mask[first:] = colours == np.bincount(colours).argmax()
    return mask
