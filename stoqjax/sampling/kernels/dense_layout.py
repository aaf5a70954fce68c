"""Finding densely joined layers in any pairwise machine, and filling them with its weights."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from stoqjax import graphs
from stoqjax.arrays import Array, is_traced, namespace
from stoqjax.errors import InvalidInput
from stoqjax.machines import DBM, RBM, Machine, SparseWeights
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.machines.topology import Topology
from stoqjax.sampling.kernels.dense import DenseGibbs, padded_size
from stoqjax.sampling.kernels.fixed_point import repeatable_sums

# Products win from this mean degree, if this share of the matrices' entries are edges.
_LEAST_DEGREE = 16
_LEAST_DENSITY = 1 / 6
# Each layer adds to the compiled program, so thin layers are left to the sparse kernel.
_LEAST_MEAN_LAYER = 8
_MOST_LAYERS = 256


class LayerPlan(NamedTuple):
    """Layer `i` holds `nodes[i]`, rising, in the slots from `starts[i]`. Clamped layers lead.

    `joined` lists the pairs of layers, lower first, that share edges and are not both clamped.
    """

    nodes: list[np.ndarray]
    starts: tuple[int, ...]
    n_fixed: int
    joined: list[tuple[int, int]]

    @property
    def slots(self) -> np.ndarray:
        slots = np.empty(sum(map(len, self.nodes)), np.int32)
        for nodes, start in zip(self.nodes, self.starts, strict=False):
            slots[nodes] = start + np.arange(len(nodes))
        return slots


def dense_dbm(machine: Machine) -> DBM | None:
    """The machine as a DBM, if it is one or an RBM and holds dense matrices."""
    dbm = machine.as_dbm() if isinstance(machine, RBM) else machine
    if not isinstance(dbm, DBM) or any(isinstance(w, SparseWeights) for w in dbm.weights):
        return None
    return dbm


def may_be_dense(topology: Topology) -> bool:
    """Whether all factors are pairwise, and many enough."""
    edges = topology.factors[-1] if topology.factors else np.empty((0, 0))
    return edges.shape[1] == 2 and 2 * len(edges) >= _LEAST_DEGREE * topology.n_nodes


def find_layers(topology: Topology, clamped: np.ndarray) -> LayerPlan | None:
    """Dense layers of consecutive nodes or, failing that, of one colour each."""
    runs = _runs_of_unjoined_nodes(topology)
    layers = None if runs is None else _plan_layers(topology, runs, clamped)
    return layers or _plan_layers(
        topology, graphs.colour(topology.n_nodes, topology.factors[-1]), clamped
    )


def _runs_of_unjoined_nodes(topology: Topology) -> np.ndarray | None:
    """Number the longest runs of consecutive nodes that hold no edge: a DBM's own layers."""
    first, second = topology.factors[-1].T
    nearest_below = np.full(topology.n_nodes, -1, np.int32)
    np.maximum.at(nearest_below, np.maximum(first, second), np.minimum(first, second))
    reach, starts = np.maximum.accumulate(nearest_below), [0]
    while starts[-1] < topology.n_nodes:
        if len(starts) > _MOST_LAYERS:
            return None
        starts.append(int(np.searchsorted(reach, starts[-1])))
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _plan_layers(topology: Topology, labels: np.ndarray, clamped: np.ndarray) -> LayerPlan | None:
    """Make layers of the nodes with equal labels, which share no edge, if products would pay."""
    count = int(labels.max()) + 1
    if count > min(_MOST_LAYERS, topology.n_nodes // _LEAST_MEAN_LAYER):
        return None
    keys = labels + count
    keys[clamped] -= count
    used, layer_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    n_fixed, ends = int(np.sum(used < count)), layer_of[topology.factors[-1]]
    pairs = np.bincount(ends @ [len(used), 1], minlength=len(used) ** 2).reshape(len(used), -1)
    pairs = np.triu(pairs + pairs.T)
    pairs[:, :n_fixed] = 0
    if pairs.sum() < _LEAST_DENSITY * np.outer(sizes, sizes)[pairs > 0].sum():
        return None
    nodes = [np.flatnonzero(layer_of == layer) for layer in range(len(used))]
    joined = [(lower, upper) for lower, upper in np.argwhere(pairs).tolist()]
    return LayerPlan(nodes, (0, *accumulate(map(padded_size, sizes.tolist()))), n_fixed, joined)


def bind_tables(plan: LayerPlan, topology: Topology, tables: list[Array]) -> DenseGibbs:
    """Fill a plan from the `finite_tables` of any pairwise machine."""
    if not is_traced(tables) and tables[-1].max() >= FORBIDDEN / 2:
        raise InvalidInput("a plan of matrix products cannot forbid pairs; plan for this machine")
    first, second = topology.factors[-1].T
    both_off, second_on, first_on, both_on = tables[-1].T
    terms = [(first, both_off - first_on), (second, both_off - second_on)]
    if len(tables) > 1:
        terms.append((topology.factors[0][:, 0], tables[0][:, 0] - tables[0][:, 1]))
    owners, parts = zip(*terms, strict=True)
    biases = repeatable_sums(
        namespace(parts).concatenate(parts), np.concatenate(owners), topology.n_nodes
    )
    couplings = first_on + second_on - both_off - both_on

    layer_of, place = np.empty((2, topology.n_nodes), np.int64)
    for layer, nodes in enumerate(plan.nodes):
        layer_of[nodes], place[nodes] = layer, np.arange(len(nodes))
    rising = layer_of[first] < layer_of[second]
    low, high = np.where(rising, first, second), np.where(rising, second, first)
    # All matrices lie end to end in one vector, followed by a spare entry for clamped pairs.
    sizes = np.array([len(nodes) for nodes in plan.nodes])
    lower, upper = np.array(plan.joined, int).reshape(-1, 2).T
    bounds = np.append(0, np.cumsum(sizes[lower] * sizes[upper]))
    offsets = np.full((len(sizes), len(sizes)), bounds[-1])
    offsets[lower, upper] = bounds[:-1]
    at = offsets[layer_of[low], layer_of[high]] + place[low] * sizes[layer_of[high]] + place[high]
    entries = repeatable_sums(couplings, np.minimum(at, bounds[-1]), int(bounds[-1]) + 1)
    matrices = [
        entries[bounds[index] : bounds[index + 1]].reshape(sizes[low], sizes[high])
        for index, (low, high) in enumerate(plan.joined)
    ]
    return _assemble(plan, matrices, biases)


def keeps_layers(plan: LayerPlan, dbm: DBM) -> bool:
    """Whether each layer of the plan lies within one layer of the DBM."""
    ends = [nodes[[0, -1]] for nodes in plan.nodes]
    return bool(np.equal(*np.searchsorted(np.cumsum(dbm.sizes), ends, side="right").T).all())


def bind_matrices(plan: LayerPlan, dbm: DBM) -> DenseGibbs:
    """Fill a plan straight from a dense DBM whose layers it keeps."""
    starts = np.array([0, *accumulate(dbm.sizes)])

    def matrix(rows: np.ndarray, columns: np.ndarray) -> Array:
        if rows[0] > columns[0]:
            return matrix(columns, rows).T
        layer = int(np.searchsorted(starts, rows[0], side="right")) - 1
        whole = namespace(dbm).asarray(dbm.weights[layer])
        if whole.shape == (len(rows), len(columns)):
            return whole
        return whole[rows - starts[layer]][:, columns - starts[layer + 1]]

    matrices = [matrix(plan.nodes[lower], plan.nodes[upper]) for lower, upper in plan.joined]
    return _assemble(plan, matrices, namespace(dbm).concatenate(dbm.biases))


def _assemble(plan: LayerPlan, matrices: list[Array], biases: Array) -> DenseGibbs:
    joined = dict(zip(plan.joined, matrices, strict=True))
    moving = range(plan.n_fixed, len(plan.nodes))
    return DenseGibbs.of(joined, [biases[nodes] for nodes in plan.nodes], moving)
