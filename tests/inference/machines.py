"""Small peaked machines of every type, all with six visible nodes."""

import itertools

import numpy as np
from scipy import sparse

import stoqjax as sx
from tests.sampling.test_kernels import random_machine


def layered(sizes, scale=1.5, seed=0, density=None):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(0, scale, shape) for shape in itertools.pairwise(sizes)]
    if density:
        weights = [sparse.coo_array(w * (rng.random(w.shape) < density)) for w in weights]
    biases = [rng.normal(size=size) for size in sizes]
    if len(sizes) == 2:
        return sx.RBM.from_arrays(*weights, *biases, offset=2.0)
    return sx.DBM.from_arrays(weights, biases, offset=2.0)


def on_graph(kind, n_nodes, scale=1.0, labels=None):
    rng = np.random.default_rng(1)
    edges = rng.permutation(list(itertools.combinations(range(n_nodes), 2)))[: 2 * n_nodes]
    return kind.from_arrays(
        rng.normal(size=n_nodes),
        edges,
        rng.normal(0, scale, len(edges)),
        1.0,
        n_visible=6,
        labels=labels,
    )


LABELLED = on_graph(sx.Ising, 9, labels="abcdefxyz")
MACHINES = {
    "rbm": layered((6, 3)),
    "sparse rbm": layered((6, 3), density=0.6),
    "dbm": layered((6, 3, 2)),
    "sparse dbm": layered((6, 3, 2), density=0.6),
    "graph": on_graph(sx.BoltzmannMachine, 9),
    "ising without hidden nodes": on_graph(sx.Ising, 6, 0.5),
    "hbm": random_machine(1, [1, 2, 2, 3, 3, 4, 4, 6]),
}
