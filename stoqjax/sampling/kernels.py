"""Planning a Markov kernel for a machine, and the kernel that results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from stoqjax import graphs
from stoqjax.arrays import Array, Static, is_traced
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines import DBM, HBM, RBM, BoltzmannMachine, Ising, Machine, to_hbm
from stoqjax.machines.topology import Topology, index_rows
from stoqjax.sampling import dense
from stoqjax.sampling.clusters import Clusters, bind_clusters
from stoqjax.sampling.draws import MAX_SLOTS
from stoqjax.sampling.gibbs import Tape, bind_tapes
from stoqjax.sampling.paths import Paths, find_paths
from stoqjax.sampling.random import Stream
from stoqjax.sampling.tapes import SweepPlan, plan_sweep
from stoqjax.sampling.tiles import finite_tables

KERNELS = ("gibbs", "paths", "cluster")
# Kernels index the bits of one share of the chains with int32.
MAX_SHARE_BITS = 2**31 - 1
# Matrix products cancel a table's entries against each other, so larger ones would lose accuracy.
_LARGEST_DENSE_ENERGY = 100.0


class State(NamedTuple):
    """`bits` is int8 (slots, chains), and `beta` holds each chain's inverse temperature."""

    bits: Array
    beta: Array


@struct.dataclass
class Kernel:
    """A Gibbs sweep and, every `cluster_period` sweeps, a cluster move."""

    tapes: tuple[Tape | dense.Layers, ...]
    clusters: Clusters | None
    cluster_period: Array
    n_clamped: int = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The number of rows in the state."""
        swept = self.n_clamped + sum(tape.capacity for tape in self.tapes)
        return max(swept, self.clusters.fields.arrays.size if self.clusters else 1)

    def scratch(self, state: State) -> Any:
        """Working memory for `step`, made once for many sweeps."""
        slots, chains = state.bits.shape
        if slots > MAX_SLOTS or slots * chains > MAX_SHARE_BITS:
            raise TooLarge(
                f"{chains:,} chains of {slots:,} slots are past the limits of {MAX_SLOTS:,} slots "
                f"and {MAX_SHARE_BITS:,} bits on one core or device; run fewer chains at a time"
            )
        messages = [tape.scratch(chains) for tape in self.tapes]
        return messages, self.clusters and self.clusters.scratch(slots, chains)

    def step(self, stream: Stream, sweep: Array, state: State, scratch: Any) -> tuple[State, Any]:
        (bits, beta), (messages, forest) = state, scratch
        stream, messages = stream.at(sweep), list(messages)
        for index, tape in enumerate(self.tapes):
            bits, messages[index] = tape.sweep(stream, bits, beta[None], messages[index])
        if clusters := self.clusters:
            # A loop of one turn or none updates in place, where a conditional would copy.
            bits, forest = jax.lax.fori_loop(
                np.int32(0),
                (sweep % self.cluster_period == 0).astype(np.int32),
                lambda _, carry: clusters.move(stream.at(move=1), carry[0], beta[None], carry[1]),
                (bits, forest),
            )
        return State(bits, beta), (messages, forest)


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Static):
    """The moves chosen for a topology. It serves any weights, traced ones included.

    With `products`, densely joined layers are drawn by matrix products.
    """

    topology: Topology
    paths: Paths | None
    clamped: np.ndarray
    colours: np.ndarray | None
    clusters: bool
    products: bool = False

    @cached_property
    def sweep(self) -> SweepPlan:
        return _cached_sweep(self)

    def bind(self, machine: Machine, cluster_width: int | None = None) -> Kernel:
        """The kernel for the weights of `machine`, which has the planned topology."""
        dbm = dense.dense_dbm(machine)
        machine = dbm or to_hbm(machine)
        if _topology(machine) != self.topology:
            raise InvalidInput("the kernel was planned for a machine with other factors")
        sweep = self.sweep
        if dbm and sweep.layers and not self.clusters and dense.keeps_layers(sweep.layers, dbm):
            layers = dense.bind_matrices(sweep.layers, dbm)
            return Kernel((layers,), None, np.int32(1), sweep.n_clamped)
        tables, factors = to_hbm(machine).tables, self.topology.factors
        finite = [finite_tables(table) for table in tables if self.clusters or sweep.layers]
        clusters = bind_clusters(sweep, factors, finite, cluster_width) if self.clusters else None
        if sweep.layers:
            tapes: Any = (dense.bind_tables(sweep.layers, self.topology, finite),)
        else:
            tapes = bind_tapes(sweep, tables)
        return Kernel(tapes, clusters, np.int32(1), sweep.n_clamped)

    def __repr__(self) -> str:
        blocks = self.topology.n_nodes if self.paths is None else len(self.paths.lengths)
        return f"Plan({self.topology.n_nodes} nodes in {blocks} blocks, clusters={self.clusters})"


@lru_cache(maxsize=8)
def _cached_sweep(plan: Plan) -> SweepPlan:
    topology, clamped, colours = plan.topology, plan.clamped, plan.colours
    paths = plan.paths or Paths.single_nodes(topology.n_nodes)
    may_multiply = plan.products and colours is None and len(paths.lengths) == topology.n_nodes
    if may_multiply and (layers := dense.find_layers(topology, clamped)):
        return SweepPlan(layers.slots, layers.starts[-1], len(clamped), {}, [], layers)
    return plan_sweep(topology, paths, clamped, colours)


def _topology(machine: Machine) -> Topology:
    dbm = dense.dense_dbm(machine)
    return _layered_topology(dbm.sizes) if dbm else to_hbm(machine).topology


@lru_cache(maxsize=8)
def _layered_topology(sizes: tuple[int, ...]) -> Topology:
    """Cached, so that a dense machine is not listed edge by edge at each call."""
    weights = tuple(np.zeros(shape) for shape in pairwise(sizes))
    return DBM(weights, tuple(map(np.zeros, sizes)), np.zeros(())).to_hbm().topology


def plan_kernel(
    machine: Machine,
    kernel: str = "gibbs",
    *,
    clamped: Iterable[int] = (),
    blocks: Iterable[Iterable[int]] | None = None,
) -> Plan:
    """Choose the moves of a sweep.

    "gibbs" draws each node; "paths" draws strongly coupled paths whole; "cluster" adds a cluster
    move to that. Paths are found from the weights, so a traced machine gets none: plan it outside
    the trace and pass the plan as the kernel. `clamped` nodes never move. `blocks` replaces the
    automatic colouring of "gibbs" by lists of nodes that share no factor.
    """
    if kernel not in KERNELS:
        raise InvalidInput(f"kernel must be one of {KERNELS} or a plan, not {kernel!r}")
    if blocks is not None and kernel != "gibbs":
        raise InvalidInput(f"blocks belong to the kernel 'gibbs', not {kernel!r}")
    topology = _topology(machine)
    fixed = index_rows([list(clamped)], topology.n_nodes, lambda _: "clamped", "node")[0]
    paths = None if kernel == "gibbs" or is_traced(machine) else find_paths(to_hbm(machine), fixed)
    colours = None if blocks is None else _checked_colours(topology, blocks, fixed)
    products = dense.may_be_dense(topology) and _suits_products(machine)
    return Plan(topology, paths, fixed, colours, kernel == "cluster", products)


def _suits_products(machine: Machine) -> bool:
    """Only general tables can forbid a pair, or penalise it far beyond the other weights."""
    if not isinstance(machine, HBM):
        return isinstance(machine, DBM | RBM | Ising | BoltzmannMachine)
    tables = machine.tables[-1]
    return not is_traced(tables) and bool(finite_tables(tables).max() <= _LARGEST_DENSE_ENERGY)


def _checked_colours(
    topology: Topology, blocks: Iterable[Iterable[int]], clamped: np.ndarray
) -> np.ndarray:
    listed = [list(block) for block in blocks]
    nodes = [[node for block in listed for node in block]]
    colours = np.full(topology.n_nodes, -1)
    colours[index_rows(nodes, topology.n_nodes, lambda _: "blocks", "node")[0]] = np.repeat(
        np.arange(len(listed)), [len(block) for block in listed]
    )
    colours[clamped] = len(listed) + np.arange(len(clamped))
    if np.any(colours < 0):
        raise InvalidInput(f"node {colours.argmin()} is in no block")
    edges = graphs.clique_edges(topology.factors)
    if len(clashes := edges[colours[edges[:, 0]] == colours[edges[:, 1]]]):
        a, b = clashes[0]
        raise InvalidInput(f"block {colours[a]} holds nodes {a} and {b}, which share a factor")
    return colours
