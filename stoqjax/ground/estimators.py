"""Quantum expectation values as averages over the machine of `<+| step^N |+>`.

The energy is minus the derivative of log Z with respect to the length of a step, averaged over the
steps. Other observables are read on the slices in the middle third of the time. An operator that
flips sites is inserted at a slice: it is weighted by the change in the factors of the next step.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from stoqjax import graphs
from stoqjax.arrays import Array
from stoqjax.errors import TooLarge
from stoqjax.ground.observables import Observables, evaluate
from stoqjax.machines import HBM
from stoqjax.quantum.circuit import Circuit, WorldLines, world_lines
from stoqjax.quantum.hamiltonian import Flips
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.sampling.sums import FactorSum
from stoqjax.sampling.tiles import Tiles, look_up, take, working_precision

_DERIVATIVE_STEP = 1e-4
_MAX_INSERTION_ENTRIES = 2**27


class Insertions(NamedTuple):
    """Parts of operators with one shape. Nodes count within a step; the last axis is the part.

    `changes` holds, per arity, the nodes (factors, arity, parts) of the factors that a flip
    touches and the energy (factors, 2**arity, parts) that it costs them.
    """

    owners: Array
    nodes: Array
    values: Array
    changes: list[tuple[Array, Array]]

    def __call__(self, bits: Array, n_operators: int) -> Array:
        def add(cost: Array, factor: tuple[Array, Array]) -> tuple[Array, None]:
            return cost + look_up(factor[1], list(take(bits, factor[0]))), None

        cost = jnp.zeros((len(self.owners), bits.shape[1]))
        for factors in self.changes:
            cost, _ = jax.lax.scan(add, cost, factors)
        terms = look_up(self.values, list(take(bits, self.nodes))) * jnp.exp(-cost)
        return jax.ops.segment_sum(terms, self.owners, n_operators)


@struct.dataclass
class Estimators:
    """A tile of `slices` is the slots of one step's nodes, sites first, and the slice's weight.

    After the observables come the mean of all bits, and the bits of the sites `probes`. They are
    watched for stuck chains, though nobody asked for them.
    """

    energy: FactorSum
    slices: Tiles
    insertions: list[Insertions]
    probes: Array
    n_sites: int = struct.field(pytree_node=False)
    n_operators: int = struct.field(pytree_node=False)
    functions: tuple[Any, ...] = struct.field(pytree_node=False)

    def __call__(self, bits: Array) -> Array:
        def on_slice(tile: tuple[Array, Array]) -> Array:
            step = take(bits, tile[0])
            sites, zeros = step[: self.n_sites], jnp.zeros((self.n_operators, bits.shape[1]))
            operators = sum((part(step, self.n_operators) for part in self.insertions), zeros)
            filling = sites.mean(axis=0, keepdims=True, dtype=zeros.dtype)
            parts = operators, evaluate(self.functions, sites), filling, take(sites, self.probes)
            return tile[1] * jnp.concatenate(parts, dtype=zeros.dtype)

        zeros = jnp.zeros(jax.eval_shape(lambda: on_slice(self.slices[np.int32(0)])).shape)
        middle = self.slices.fold(lambda _, tile, total: total + on_slice(tile), zeros)
        return jnp.concatenate([self.energy(bits)[None], middle])


class Bound(NamedTuple):
    """Estimators, and how to read those of the energy and the operators.

    A value is `constants + units * mean`. One event adds about `jumps` to a mean, at most.
    """

    estimators: Estimators
    constants: np.ndarray
    units: np.ndarray
    jumps: np.ndarray


def bind_estimators(
    splitting: Splitting,
    step: float,
    circuit: Circuit,
    n_steps: int,
    slots: np.ndarray,
    observables: Observables,
    probes: np.ndarray,
    width: int,
) -> Bound:
    """For the machine of `circuit`, whose nodes lie in `slots`. `n_steps` is a multiple of 3."""
    slope = _energy_per_step(splitting, step, circuit, n_steps)
    one_step = splitting.circuit(step, 1, keep_slices=True)
    local, lines = world_lines(one_step.wiring), world_lines(circuit.wiring)
    flips = any(part.n_flipped for op in observables.operators.values() for part in op.flips())
    places = _step_nodes(local, sites_only=not flips)
    site = np.searchsorted(local.starts, places, side="right") - 1
    times = np.arange(n_steps // 3, 2 * n_steps // 3 + 1)
    versions = times[:, None] * (np.diff(local.starts) - 1)[site] + places - local.starts[site]
    weights = np.where((times == times[0]) | (times == times[-1]), 0.5, 1.0) / (len(times) - 1)
    slices = slots[lines.nodes[lines.starts[site] + versions]], working_precision(weights)

    renumbered = np.zeros(len(local.nodes), np.int32)
    renumbered[local.nodes[places]] = np.arange(len(places))
    step_factors = [(renumbered[nodes], tables) for nodes, tables in one_step.to_hbm().groups]
    insertions, constants, jumps = _insertions(observables, step_factors, len(places))
    jumps = np.append(max((np.abs(tables).max() for tables in slope.tables), default=0.0), jumps)
    # In the user's units, joules say, float32 squares could underflow.
    units = np.where(jumps > 0, jumps, 1.0)
    estimators = Estimators(
        FactorSum.bind(
            slots, [(nodes, tables / units[0]) for nodes, tables in slope.groups], width
        ),
        Tiles.of(slices),
        [i._replace(values=working_precision(i.values / units[1 + i.owners])) for i in insertions],
        probes,
        splitting.n_sites,
        len(observables.operators),
        tuple(observables.functions.values()),
    )
    jumps[1:] /= len(times)
    return Bound(estimators, np.append(slope.offset, constants), units, jumps / units)


def _energy_per_step(splitting: Splitting, step: float, circuit: Circuit, n_steps: int) -> HBM:
    """The machine whose energy is the derivative of the circuit's with respect to time.

    Steps are weighted by a squared sine, since near the ends their Trotter error is different.
    """
    longer, shorter = (
        splitting.circuit(step * (1 + sign * _DERIVATIVE_STEP), n_steps, keep_slices=True)
        for sign in (1, -1)
    )

    def slope(after: np.ndarray, before: np.ndarray) -> np.ndarray:
        change = np.subtract(after, before, out=np.zeros(np.shape(after)), where=after < np.inf)
        return change / (2 * _DERIVATIVE_STEP * step * n_steps)

    lines, sequence = world_lines(circuit.wiring), circuit.wiring.sequence
    # Each step starts with its diagonal operators; the others act halfway through it.
    closing = sum(len(bank.sites) for bank in splitting.generators if not bank.n_flipped)
    per_step = (len(sequence) - closing * (splitting.n_layers > 1)) // n_steps
    groups = []
    for bank, tables in enumerate(map(slope, longer.energies, shorter.energies)):
        times = lines.positions[bank] // per_step + bool(circuit.wiring.n_flipped[bank]) / 2
        weights = 2 * np.sin(np.pi * times / n_steps) ** 2
        groups.append((lines.factors[bank], weights[:, None] * tables[lines.operators[bank]]))
    offset = slope(longer.offset, shorter.offset)
    return HBM.from_groups(circuit.n_sites, len(lines.nodes) - circuit.n_sites, groups, offset)


def _step_nodes(lines: WorldLines, sites_only: bool) -> np.ndarray:
    """Positions in `lines.nodes`: where each site enters the step, then its later nodes."""
    first = lines.starts[:-1]
    return first if sites_only else np.append(first, np.setdiff1d(range(len(lines.nodes)), first))


def _insertions(
    observables: Observables, factors: list[tuple[np.ndarray, np.ndarray]], n_nodes: int
) -> tuple[list[Insertions], np.ndarray, np.ndarray]:
    constants, jumps = np.zeros((2, len(observables.operators)))
    by_shape: dict[tuple[int, int], list[tuple[int, Flips]]] = defaultdict(list)
    for owner, operator in enumerate(observables.operators.values()):
        for part in operator.flips():
            if part.sites.shape[1]:
                by_shape[part.n_flipped, part.sites.shape[1]].append((owner, part))
            else:
                constants[owner] += part.values.sum()
    insertions = []
    for (n_flipped, _), parts in by_shape.items():
        owners = np.concatenate([np.full(len(part.sites), i, np.int32) for i, part in parts])
        sites = np.concatenate([part.sites for _, part in parts])
        values = np.concatenate([part.values for _, part in parts])
        changes = [
            _changes(sites[:, :n_flipped], *group, n_nodes) for group in factors if n_flipped
        ]
        gain = sum(-costs.min(axis=1).sum(axis=0) for _, costs in changes)
        np.maximum.at(jumps, owners, np.abs(values).max(axis=1) * np.exp(gain))
        changes = [(nodes, working_precision(costs)) for nodes, costs in changes if len(nodes)]
        insertions.append(Insertions(owners, sites.T, values.T, changes))
    return insertions, constants, jumps


def _changes(
    flipped: np.ndarray, nodes: np.ndarray, tables: np.ndarray, n_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `flipped`, the factors of one arity that it touches and their change."""
    touching = graphs.incidence([flipped], n_nodes) @ graphs.incidence([nodes], n_nodes).T
    part, factor = touching.nonzero()
    rank, arity = graphs.occurrence_ranks(part, len(flipped)), nodes.shape[1]
    shape = (rank.max(initial=-1) + 1, 1 << arity, len(flipped))
    if np.prod(shape) > _MAX_INSERTION_ENTRIES:
        raise TooLarge("an observable flips too many sites of high degree; measure fewer at a time")
    hit = (nodes[factor][:, :, None] == flipped[part][:, None, :]).any(axis=2)
    after = np.arange(1 << arity) ^ (hit @ (1 << np.arange(arity)[::-1]))[:, None]
    members, costs = np.zeros((shape[0], arity, shape[2]), np.int32), np.zeros(shape)
    members[rank, :, part] = nodes[factor]
    costs[rank, :, part] = tables[factor[:, None], after] - tables[factor]
    return members, costs
