"""Local operators as functions of the nodes of one time step.

An operator that flips sites is inserted where the step begins, and weighted by the change in the
factors that follow. That sees every path only if those factors allow any flip. A hop is instead
inserted at the Hamiltonian's own hopping factor on the same bond.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from stoqjax import graphs
from stoqjax.arrays import Array
from stoqjax.errors import NotConverged, TooLarge
from stoqjax.machines.segments import SegmentSum
from stoqjax.qmc.world_lines.ergodicity import REMEDY
from stoqjax.quantum.circuit import Circuit, world_lines
from stoqjax.quantum.hamiltonian import Flips, Hamiltonian
from stoqjax.runtime.ops import look_up, take, working_precision

_MAX_ENTRIES = 2**27


class Insertions(NamedTuple):
    """Parts of operators with one shape. The last axis of each array is the part.

    `changes` holds, per arity, the nodes (factors, arity, parts) of the factors that a flip
    touches and the energy (factors, 2**arity, parts) that it costs them.
    """

    owners: Int[Array, " parts"]
    by_owner: SegmentSum
    nodes: Int[Array, "sites parts"]
    values: Float[Array, "states parts"]
    changes: Sequence[tuple[Array, Array]]

    def __call__(self, bits: Int[Array, "nodes chains"]) -> Float[Array, "operators chains"]:
        def add(cost: jax.Array, factor: tuple[Array, Array]) -> tuple[jax.Array, None]:
            return cost + look_up(factor[1], list(take(bits, factor[0]))), None

        cost = jnp.zeros((len(self.owners), bits.shape[1]))
        for factors in self.changes:
            cost, _ = jax.lax.scan(add, cost, factors)
        terms = look_up(self.values, list(take(bits, self.nodes))) * jnp.exp(-cost)
        return self.by_owner(terms)


def plan_insertions(
    operators: dict[str, Hamiltonian], step: Circuit, numbers: np.ndarray
) -> tuple[list[Insertions], np.ndarray, np.ndarray]:
    """The insertions; and per operator its constant, and the largest value of any of its parts.

    `numbers` renames the nodes of the step's machine, so that site i enters the step as node i.
    """
    constants, jumps = np.zeros((2, len(operators)))
    by_shape: dict[tuple[int, int], list[tuple[int, Flips]]] = defaultdict(list)
    hops, free = _hops(step, numbers), _free_sites(step)
    for owner, (name, operator) in enumerate(operators.items()):
        for whole in operator.flips():
            for part in _at_hops(whole, hops):
                flipped = part.sites[:, : part.n_flipped]
                if len(blocked := flipped[~free[flipped]]):
                    raise NotConverged(
                        f"observable {name!r} flips site {blocked[0]}, which the Hamiltonian "
                        "cannot flip alone, so chains can measure only diagonal terms there, and "
                        f"the Hamiltonian's own hops (such as XX + YY on a bond); {REMEDY}"
                    )
                if part.sites.size:
                    by_shape[part.n_flipped, part.sites.shape[1]].append((owner, part))
                else:
                    constants[owner] += part.values.sum()
    factors = [(numbers[nodes], np.asarray(tables)) for nodes, tables in step.to_hbm().groups]
    insertions = []
    for (n_flipped, _), parts in by_shape.items():
        owners = np.concatenate([np.full(len(part.sites), i, np.int32) for i, part in parts])
        sites = np.concatenate([part.sites for _, part in parts])
        values = np.concatenate([part.values for _, part in parts])
        changes = [_changes(sites[:, :n_flipped], *f, len(numbers)) for f in factors if n_flipped]
        gain = sum(-costs.min(axis=1).sum(axis=0) for _, costs in changes)
        np.maximum.at(jumps, owners, np.abs(values).max(axis=1) * np.exp(gain))
        changes = [(nodes, working_precision(costs)) for nodes, costs in changes if len(nodes)]
        by_owner = SegmentSum.of(owners, len(operators))
        insertions.append(Insertions(owners, by_owner, sites.T, values.T, changes))
    return insertions, constants, jumps


def _free_sites(step: Circuit) -> np.ndarray:
    """Sites that can flip, and that no operator with zeros touches."""
    flipping, tied = np.zeros((2, step.n_sites), bool)
    for sites, n_flipped, energies in step.banks:
        flipping[sites[:, :n_flipped]] = True
        tied[sites[np.isinf(energies).any(axis=1)]] = True
    return flipping & ~tied


_Hops = dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]]


def _hops(step: Circuit, numbers: np.ndarray) -> _Hops:
    """For each bond with a two-site operator that has zeros: one factor's nodes, and its matrix."""
    lines, hops = world_lines(step.wiring), {}
    for (sites, n_flipped, energies), nodes, rows in zip(
        step.banks, lines.factors, lines.operators, strict=True
    ):
        if n_flipped == sites.shape[1] == 2:
            for use in np.flatnonzero(np.isinf(energies[rows]).any(axis=1)):
                matrix = np.exp(-energies[rows[use]]).reshape(4, 4)
                hops[tuple(sites[rows[use]].tolist())] = numbers[nodes[use]], matrix
    return hops


def _at_hops(part: Flips, hops: _Hops) -> list[Flips]:
    """Turn what follows a hopping factor P into the diagonal table (part P) / P on its nodes."""
    if not hops or not part.n_flipped == part.sites.shape[1] == 2:
        return [part]
    moved, nodes, tables = np.zeros(len(part.sites), bool), [], []
    for row, bond in enumerate(map(tuple, part.sites.tolist())):
        if bond in hops:
            members, matrix = hops[bond]
            product = (part.values[row][:, None] * matrix)[::-1]
            if not product[matrix == 0].any():
                moved[row] = True
                nodes.append(members)
                tables.append(product / np.where(matrix == 0, 1, matrix))
    rest = Flips(part.sites[~moved], 2, part.values[~moved])
    return [rest, Flips(np.array(nodes, np.int32).reshape(-1, 4), 0, np.reshape(tables, (-1, 16)))]


def _changes(
    flipped: np.ndarray, nodes: np.ndarray, tables: np.ndarray, n_nodes: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `flipped`, the factors of one arity that it touches and their change."""
    touching = graphs.incidence([flipped], n_nodes) @ graphs.incidence([nodes], n_nodes).T
    part, factor = touching.nonzero()
    rank, arity = graphs.occurrence_ranks(part, len(flipped)), nodes.shape[1]
    shape = (rank.max(initial=-1) + 1, 1 << arity, len(flipped))
    if np.prod(shape) > _MAX_ENTRIES:
        raise TooLarge("an observable flips too many sites of high degree; measure fewer at a time")
    hit = (nodes[factor][:, :, None] == flipped[part][:, None, :]).any(axis=2)
    after = np.arange(1 << arity) ^ (hit @ (1 << np.arange(arity)[::-1]))[:, None]
    members, costs = np.zeros((shape[0], arity, shape[2]), np.int32), np.zeros(shape)
    members[rank, :, part] = nodes[factor]
    costs[rank, :, part] = tables[factor[:, None], after] - tables[factor]
    return members, costs
