"""Lattices against geometry and networkx, and their models against dense matrices."""

from itertools import combinations, product

import jax
import networkx as nx
import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

import stoqjax as sx
from tests.oracles import all_bits, dense_paulis

PLANAR = ["square", "triangular", "honeycomb", "kagome", "ladder", "bilayer"]


def dense(hamiltonian):
    return hamiltonian.to_sparse().toarray()


def distances(graph):
    """To the nearest of many images."""
    points = sx.positions(graph)
    periods = np.reshape(graph.graph["periods"], (-1, points.shape[1]))
    shifts = np.array(list(product(range(-6, 7), repeat=len(periods)))) @ periods
    steps = points[:, None, None] - points[None, :, None] + shifts
    return np.linalg.norm(steps, axis=-1).min(axis=-1)


@pytest.mark.parametrize("sides", [(), (1,), (2,), (5,), (1, 4), (2, 2), (4, 3), (3, 1, 2, 4)])
@pytest.mark.parametrize("periodic", [False, True])
def test_boxes_keep_the_names_and_orders_of_networkx(sides, periodic):
    kept = [side for side in reversed(sides) if side > 1] or [1]
    expected = nx.grid_graph(kept, periodic=[periodic and side > 2 for side in kept])
    graph = sx.lattice(*sides, periodic=periodic)
    assert list(graph) == list(expected)
    assert list(graph.edges(data=True)) == list(expected.edges(data=True))
    np.testing.assert_array_equal(sx.positions(graph), list(np.ndindex(sides or (1,))))


@pytest.mark.parametrize(
    ("kind", "sites", "degree", "girth", "triangles", "n_sublattices"),
    [
        ("square", 36, 4, 4, 0, 2),
        ("triangular", 36, 6, 3, 72, 3),
        ("honeycomb", 72, 3, 6, 0, 2),
        ("kagome", 108, 4, 3, 72, 3),
        ("bilayer", 72, 5, 4, 0, 2),
    ],
)
def test_tori(kind, sites, degree, girth, triangles, n_sublattices):
    graph = sx.lattice(6, 6, kind=kind, periodic=True)
    assert [count for _, count in graph.degree] == [degree] * sites
    assert list(graph) == sorted(graph)
    assert (nx.girth(graph), sum(nx.triangles(graph).values())) == (girth, 3 * triangles)
    assert np.bincount(sx.sublattices(graph)).tolist() == [sites // n_sublattices] * n_sublattices
    assert all(graph.nodes[u]["sublattice"] != graph.nodes[v]["sublattice"] for u, v in graph.edges)


@pytest.mark.parametrize("kind", PLANAR)
def test_bonds_are_the_pairs_at_one_spacing(kind):
    for sides in (1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (3, 2), (4, 3):
        for periodic in product([False, True], repeat=2):
            graph = sx.lattice(*sides, kind=kind, periodic=periodic, spacing=1.5)
            apart = distances(graph)
            np.testing.assert_array_equal(nx.to_numpy_array(graph), np.isclose(apart, 1.5))
            assert (apart < 1.499).sum() == len(graph)
            assert len(graph.graph["periods"]) == sum(periodic)


def test_other_constructions_of_the_same_graphs():
    honeycomb = sx.lattice(3, 3, kind="honeycomb", periodic=True)
    cylinder = nx.grid_2d_graph(4, 3, periodic=(True, False))
    for graph, expected in [
        (honeycomb, nx.pappus_graph()),
        (sx.lattice(2, 2, kind="honeycomb", periodic=True), nx.cubical_graph()),
        (sx.lattice(3, 3, kind="kagome", periodic=True), nx.line_graph(honeycomb)),
        (
            sx.lattice(3, 3, kind="triangular", periodic=True),
            nx.complete_multipartite_graph(3, 3, 3),
        ),
        (sx.lattice(2, 2, kind="triangular", periodic=True), nx.complete_graph(4)),
        (sx.lattice(4, 2, kind="triangular"), nx.triangular_lattice_graph(1, 6)),
        (sx.lattice(5, kind="ladder"), nx.ladder_graph(5)),
        (sx.lattice(5, kind="ladder", periodic=True), nx.circular_ladder_graph(5)),
        (sx.lattice(4, 3, kind="ladder", periodic=True), cylinder),
        (sx.lattice(4, 3, periodic=np.array([True, False])), cylinder),
        (sx.lattice(2, 3, kind="bilayer"), nx.grid_graph([2, 3, 2])),
    ]:
        assert nx.is_isomorphic(graph, expected)


@pytest.mark.parametrize(
    ("sides", "kind", "per_site"),
    [
        ((2, 2), "kagome", -0.453740),
        ((3, 3), "triangular", -7 / 12),
        ((2, 2), "honeycomb", -0.602511),
    ],
)
def test_heisenberg_energies_of_known_clusters(sides, kind, per_site):
    graph = sx.lattice(*sides, kind=kind, periodic=True)
    start = np.random.default_rng(0).normal(size=2 ** len(graph))
    (lowest,), _ = eigsh(sx.xxz(graph, 0.25).to_sparse(), 1, which="SA", v0=start)
    assert lowest / len(graph) == pytest.approx(per_site, abs=2e-6)


@pytest.mark.parametrize("build", [lambda graph, **z: sx.tfim(graph, 0.7, **z), sx.xxz])
def test_fields_along_z(build):
    graph, uniform = sx.lattice(3, kind="ladder"), np.linspace(-1, 2, 6)
    total = uniform + 0.3 * np.array([1, -1, -1, 1, 1, -1])
    expected = dense(build(graph)) + dense_paulis([("Z", (i,), -total[i]) for i in range(6)], 6)
    bare = nx.empty_graph(list(graph))
    bare.add_edges_from(graph.edges)
    nx.set_node_attributes(bare, dict(zip(bare, uniform, strict=True)), "hz")
    for model in (
        build(graph, longitudinal=uniform, staggered=0.3),
        build(bare, longitudinal="hz", staggered=0.3),
        jax.jit(lambda h: build(graph, longitudinal=uniform, staggered=h))(0.3),
    ):
        np.testing.assert_allclose(dense(model), expected, atol=1e-6)


def test_a_staggered_field_needs_two_sublattices():
    for graph in (
        sx.lattice(5, periodic=True),
        sx.lattice(2, 2, kind="triangular"),
        nx.cycle_graph(3),
        nx.empty_graph(2),
    ):
        with pytest.raises(sx.InvalidInput, match="two sublattices"):
            sx.xxz(graph, staggered=0.1)
        np.testing.assert_array_equal(dense(sx.xxz(graph, staggered=0)), dense(sx.xxz(graph)))


@pytest.mark.parametrize(
    ("sides", "kind", "periodic"),
    [
        ((2, 2), "honeycomb", False),
        ((1, 3), "kagome", True),
        ((1, 9), "triangular", True),
        ((3, 3), "triangular", (False, True)),
        ((7,), "square", True),
    ],
)
@pytest.mark.parametrize("cutoff", [None, 4.0])
def test_atoms_interact_by_the_shortest_way(sides, kind, periodic, cutoff):
    graph = sx.lattice(*sides, kind=kind, periodic=periodic, spacing=2.0)
    apart, bits = distances(graph), all_bits(len(graph))
    detuning = {node: 0.1 * site for site, node in enumerate(graph)}
    expected = -bits @ np.array(list(detuning.values()))
    for i, j in combinations(range(len(graph)), 2):
        if cutoff is None or apart[i, j] < cutoff + 1e-6:
            expected += 50 / apart[i, j] ** 6 * bits[:, i] * bits[:, j]
    found = sx.rydberg(graph, 1.0, detuning, 50.0, cutoff).to_sparse().diagonal()
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("sides", "options", "message"),
    [
        ((3, 3), {"kind": "hexagonal"}, "one of square, triangular, honeycomb"),
        ((3,), {"kind": "kagome"}, "two sides"),
        ((3, 3, 2), {"kind": "bilayer"}, "two sides"),
        ((), {"kind": "ladder"}, "its length"),
        ((3, 0), {"kind": "honeycomb"}, "at least 1"),
        ((3, 2.5), {}, "whole number"),
        ((3, 3), {"periodic": [True]}, "each side"),
        ((3, 3), {"periodic": (0, 1)}, "each side"),
        ((3, 3), {"periodic": "no"}, "each side"),
        ((3, 3), {"spacing": 0}, "positive"),
    ],
)
def test_bad_lattices(sides, options, message):
    with pytest.raises(sx.InvalidInput, match=message):
        sx.lattice(*sides, **options)


def test_the_limit_counts_sites_and_not_cells():
    with pytest.raises(sx.TooLarge, match="limit"):
        sx.lattice(1024, 512, kind="kagome")


def test_missing_attributes_are_named():
    graph = sx.lattice(3)
    graph.add_edge(2, "extra")
    for read in sx.positions, sx.sublattices, lambda graph: sx.rydberg(graph, 1, 1, 1):
        with pytest.raises(sx.InvalidInput, match="'extra' has no"):
            read(graph)
