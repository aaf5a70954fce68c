"""Site symmetries, against brute force and the known orders of lattices' groups."""

from itertools import permutations

import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.quantum.symmetry import site_symmetries


def shuffled(hamiltonian, seed=0):
    names = np.random.default_rng(seed).permutation(hamiltonian.n_sites)
    return relabelled(hamiltonian, names)


def relabelled(hamiltonian, names):
    terms = [(names[list(sites)], matrix) for sites, matrix in hamiltonian.terms]
    return sx.Hamiltonian.from_terms(terms, hamiltonian.n_sites)


def atoms(*sides):
    return sx.rydberg(5.3 * np.indices(sides).reshape(len(sides), -1).T, 1.0, 1.2, 8e4)


@pytest.mark.parametrize(
    ("build", "order"),
    [
        (lambda: sx.tfim(sx.lattice(9), 1.0), 2),
        (lambda: sx.xxz(sx.lattice(30, periodic=True)), 60),
        (lambda: sx.xxz(sx.lattice(6, 6, periodic=True)), 36 * 8),
        (lambda: sx.tfim(sx.lattice(4, 4, periodic=True), 3.0), 384),  # A hypercube.
        (lambda: sx.tfim(sx.lattice(5, 7, periodic=True), 3.0), 35 * 4),
        (lambda: sx.tfim(sx.lattice(3, 3, 3), 3.0), 48),
        (lambda: sx.tfim(nx.petersen_graph(), 1.0), 120),
        (lambda: sx.tfim(nx.frucht_graph(), 1.0), 1),  # Regular, so refinement alone cannot tell.
        (lambda: sx.tfim(nx.disjoint_union_all(map(nx.cycle_graph, (6, 3, 3))), 1.0), 12 * 72),
        (lambda: sx.tfim(nx.complete_graph(6), 1.0), 720),
        (lambda: atoms(5, 5), 8),
        (lambda: atoms(3, 4), 4),
    ],
)
def test_whole_groups_under_any_numbering(build, order):
    hamiltonian = shuffled(build())
    group = site_symmetries(hamiltonian, 1000)
    assert len(group) == len(np.unique(group, axis=0)) == order
    assert np.array_equal(group[0], np.arange(hamiltonian.n_sites))
    for permutation in group[:: 1 + order // 5]:
        for change in (relabelled(hamiltonian, permutation) - hamiltonian).matrices:
            assert np.abs(change).max() < 1e-11


@pytest.mark.parametrize("seed", range(12))
def test_against_all_permutations(seed):
    rng, n = np.random.default_rng(seed), 5
    turn = rng.permutation(n)
    strings = []
    for letters in rng.choice(["XZ", "ZZ", "X", "ZXZ", "XYY", "ZZZZ"], 2):
        sites = rng.permutation(n)[: len(letters)]
        strings += [(letters, sites := turn[sites], -1.0) for _ in range(60)]
    hamiltonian = sx.Hamiltonian.from_paulis(strings, n)
    tensor = hamiltonian.to_sparse().toarray().reshape((2,) * 2 * n)
    kept = {
        p
        for p in permutations(range(n))
        if np.array_equal(tensor, tensor.transpose(*p, *np.add(p, n)))
    }
    assert set(map(tuple, site_symmetries(hamiltonian, 120).tolist())) == kept


def test_the_division_into_terms_does_not_matter():
    x, z = np.eye(2)[::-1], np.diag([1.0, -1])
    bond = -np.kron(z, z) - 0.7 * np.kron(x + 0.1 * z, np.eye(2))
    ring = sx.Hamiltonian.from_terms([((i, (i + 1) % 7), bond) for i in range(7)])
    assert len(site_symmetries(ring, 100)) == 14


def test_a_tiny_field_breaks_the_symmetry():
    field = sx.Hamiltonian.from_paulis([("Z", (2,), 1e-12)])
    assert len(site_symmetries(sx.tfim(sx.lattice(8, periodic=True), 1.0) + field, 100)) == 2


@pytest.mark.parametrize("most", [1, 2, 100, 511])
def test_a_large_group_is_sampled(most):
    graph = nx.convert_node_labels_to_integers(sx.lattice(8, 8, periodic=True))
    torus, joined = sx.tfim(graph, 3.0), nx.to_numpy_array(graph)
    sample = site_symmetries(torus, most)
    assert len(np.unique(sample, axis=0)) == most
    assert np.array_equal(sample[0], np.arange(64))
    assert all(np.array_equal(joined[p][:, p], joined) for p in sample)
    assert len(set(sample[:, 0])) >= min(most, 40)
    assert np.array_equal(sample, site_symmetries(torus, most))


def test_a_hopeless_search_gives_the_identity():
    assert len(site_symmetries(sx.tfim(nx.random_regular_graph(3, 200, seed=0), 1.0), 64)) == 1
    assert len(site_symmetries(sx.tfim(nx.empty_graph(300), 1.0), 64)) == 1
