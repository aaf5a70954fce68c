"""Quantum expectation values as averages over the machine of `<+| step^N |+>`.

The energy is minus the derivative of log Z with respect to the length of a step, averaged over the
steps. Other observables are read on the slices in the middle third of the time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int

from stoqjax.arrays import Array
from stoqjax.machines import HBM
from stoqjax.qmc.world_lines.insertions import Insertions, plan_insertions
from stoqjax.quantum.circuit import Circuit, WorldLines, world_lines
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.observables import Function, Observables, evaluate
from stoqjax.runtime.ops import take, working_precision
from stoqjax.runtime.tiles import Tiles
from stoqjax.sampling.energies import FactorSum

_DERIVATIVE_STEP = 1e-4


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
    functions: tuple[Function, ...] = struct.field(pytree_node=False)

    def __call__(self, bits: Int[Array, "slots chains"]) -> Float[Array, "quantities chains"]:
        def on_slice(tile: tuple[Array, Array]) -> Array:
            step = take(bits, tile[0])
            sites, zeros = step[: self.n_sites], jnp.zeros((self.n_operators, bits.shape[1]))
            operators = sum((part(step) for part in self.insertions), zeros)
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
    width: int | None,
) -> Bound:
    """For the machine of `circuit`, whose nodes lie in `slots`. `n_steps` is a multiple of 3."""
    slope = _energy_per_step(splitting, step, circuit, n_steps)
    one_step = splitting.circuit(step, 1, keep_slices=True)
    local, lines = world_lines(one_step.wiring), world_lines(circuit.wiring)
    operators = {name: a.entry(0, circuit.n_sites) for name, a in observables.operators.items()}
    flips = any(part.n_flipped for op in operators.values() for part in op.flips())
    places = _step_nodes(local, sites_only=not flips)
    site = np.searchsorted(local.starts, places, side="right") - 1
    times = np.arange(n_steps // 3, 2 * n_steps // 3 + 1)
    versions = times[:, None] * (np.diff(local.starts) - 1)[site] + places - local.starts[site]
    weights = np.where((times == times[0]) | (times == times[-1]), 0.5, 1.0) / (len(times) - 1)
    slices = slots[lines.nodes[lines.starts[site] + versions]], working_precision(weights)

    renumbered = np.zeros(len(local.nodes), np.int32)
    renumbered[local.nodes[places]] = np.arange(len(places))
    insertions, constants, jumps = plan_insertions(operators, one_step, renumbered)
    jumps = np.append(max((np.abs(tables).max() for tables in slope.tables), default=0.0), jumps)
    # In the user's units, joules say, float32 squares could underflow.
    units = np.where(jumps > 0, jumps, 1.0)
    estimators = Estimators(
        FactorSum.bind(
            [(slots[nodes], tables / units[0]) for nodes, tables in slope.groups], width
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

    def slope(after: Array, before: Array) -> np.ndarray:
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
