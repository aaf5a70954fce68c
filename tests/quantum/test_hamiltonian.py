import jax
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.quantum.observables import Operators
from stoqjax.quantum.signs import stoquastic_form
from tests.oracles import PAULI, FreeFermions, all_bits, dense_paulis, dense_terms, random_terms

from_terms, from_paulis = sx.Hamiltonian.from_terms, sx.Hamiltonian.from_paulis


def dense(hamiltonian):
    return hamiltonian.to_sparse().toarray()


@pytest.mark.parametrize("seed", range(5))
def test_terms_on_unsorted_sites_match_kronecker_products(seed):
    terms = random_terms(np.random.default_rng(seed), 5, 8)
    terms += [((2, 0), np.kron(PAULI["X"], np.diag([1, 3]))), ((), [[2.5]])]
    np.testing.assert_allclose(dense(from_terms(terms)), dense_terms(terms, 5), atol=1e-12)
    np.testing.assert_allclose(dense(from_terms(from_terms(terms).terms)), dense_terms(terms, 5))


def test_pauli_strings_match_kronecker_products():
    strings = [("YY", (3, 1), 0.5), ("XIZ", (0, 1, 2), -1 + 0j), ("", (), 2), ("Z", (2,), 0.25)]
    np.testing.assert_allclose(dense(from_paulis(strings, n_sites=5)), dense_paulis(strings, 5))


def test_a_term_and_its_adjoint_may_be_listed_apart():
    raising = np.array([[0, 1], [0, 0]])
    hop = np.kron(raising, raising.T)
    expected = dense_paulis([("XX", (0, 1), 0.5), ("YY", (0, 1), 0.5)], 2)
    np.testing.assert_allclose(dense(from_terms([((0, 1), hop), ((1, 0), hop)])), expected)


def test_models_follow_the_order_of_nodes_and_edges():
    graph = nx.Graph([("b", "a"), ("a", "c")])
    strings = [("ZZ", (0, 1), -2), ("ZZ", (1, 2), 3)]
    strings += [("X", (site,), -field) for site, field in enumerate([0.1, 0.2, 0.3])]
    by_name = sx.tfim(graph, {"a": 0.2, "b": 0.1, "c": 0.3}, {("a", "b"): 2, ("a", "c"): -3})
    for model in (sx.tfim(graph, [0.1, 0.2, 0.3], [2, -3]), by_name):
        np.testing.assert_allclose(dense(model), dense_paulis(strings, 3))
    bonds = [(p * 2, e, 0.5 * (3 if p == "Z" else 1)) for p in "XYZ" for e in [(0, 1), (1, 2)]]
    np.testing.assert_allclose(dense(sx.xxz(graph, 0.5, 3)), dense_paulis(bonds, 3))


def test_arithmetic():
    first, second = sx.tfim(nx.path_graph(3), 1.0), from_paulis([("Z", (1,), 1.0)], n_sites=3)
    total = np.float64(2) * first - second * 0.5
    np.testing.assert_allclose(dense(total), 2 * dense(first) - dense(second) / 2)


def test_parallel_edges_add_and_a_torus_of_side_two_has_single_bonds():
    doubled = sx.tfim(nx.MultiGraph([(0, 1), (0, 1)]), 0)
    np.testing.assert_allclose(dense(doubled), dense_paulis([("ZZ", (0, 1), -2)], 2))
    assert dense(sx.tfim(nx.grid_2d_graph(2, 2, periodic=True), 0)).min() == -4


def test_rydberg_matches_its_formula():
    n = np.diag([0, 1])
    terms = [((i,), 0.5 * 1.2 * PAULI["X"] - 0.7 * n) for i in range(3)]
    terms += [((0, 1), 5 * np.kron(n, n)), ((0, 2), 5 / 2**6 * np.kron(n, n))]
    positions = [(0, 0), (1, 0), (0, 2)]
    np.testing.assert_allclose(
        dense(sx.rydberg(positions, 1.2, 0.7, 5, cutoff=2)), dense_terms(terms, 3)
    )
    terms.append(((1, 2), 5 / 5**3 * np.kron(n, n)))
    np.testing.assert_allclose(dense(sx.rydberg(positions, 1.2, 0.7, 5)), dense_terms(terms, 3))


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("n", [5, 6])
def test_the_free_fermion_oracle_agrees_with_diagonalisation(n, ring):
    rng = np.random.default_rng(n)
    fields, couplings = rng.uniform(0.5, 1.5, n), rng.normal(size=n - 1 + ring)
    strings = [("X", (i,), -h) for i, h in enumerate(fields)]
    strings += [("ZZ", (i, (i + 1) % n), -j) for i, j in enumerate(couplings)]
    values, vectors = np.linalg.eigh(dense_paulis(strings, n))
    oracle, state = FreeFermions(fields, couplings), vectors[:, 0]
    assert oracle.energy == pytest.approx(values[0])
    assert oracle.x(2) == pytest.approx(state @ dense_paulis([("X", (2,), 1)], n) @ state)
    squared = (1 - 2 * all_bits(n)).mean(axis=1) ** 2
    assert oracle.squared_magnetisation() == pytest.approx(state**2 @ squared)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: from_terms([((0,), np.eye(2)), ((1,), [[0, 1], [2, 0]])]), r"term 1 .*Hermitian"),
        (lambda: from_terms([((3,), PAULI["Y"])]), r"term 0 on sites \(3,\) is complex"),
        (lambda: from_terms([((0,), [[np.nan, 0], [0, 0]])]), "term 0 .*NaN"),
        (lambda: from_terms([((0, 0), np.eye(4))]), r"\(0, 0\) repeats a site"),
        (lambda: from_terms([((0, 1), np.eye(2))]), "term 0 .*4 x 4"),
        (lambda: from_terms([((0.5,), np.eye(2))]), "term 0 .*integers"),
        (lambda: from_terms([]), "no sites"),
        (lambda: from_paulis([("Z", (0,), 1), ("XY", (0, 1), 1)]), r"term 1 \(XY .*complex"),
        (lambda: from_paulis([("X", (0,), 1j)]), "term 0 .*Hermitian"),
        (lambda: from_paulis([("X", (0,), np.inf)]), "term 0 .*infinite"),
        (lambda: from_paulis([("X", (4,), 1)], n_sites=4), r"term 0 .*outside 0\.\.3"),
        (lambda: from_paulis([("X", (-1,), 1)]), "term 0 .*outside"),
        (lambda: from_paulis([("XQ", (0, 1), 1)]), "term 0 .*letters"),
        (lambda: from_paulis([("XX", (0,), 1)]), "term 0 .*letters"),
        (lambda: from_paulis([("X", (0,), "a")]), "term 0 .*number"),
        (lambda: from_paulis([("X", 1.0)]), "term 0 .*form"),
        (lambda: sx.tfim(nx.path_graph(3), [1, 2]), "one per site"),
        (lambda: sx.tfim(nx.path_graph(3), [1, np.nan, 1]), "X on 1 .*NaN"),
        (lambda: sx.tfim(nx.Graph([(0, 0)]), 1), "repeats a site"),
        (lambda: sx.rydberg([0, 1, 1], 1, 1, 1), r"\(1, 2\) share a position"),
    ],
)
def test_bad_terms_are_named(build, message):
    with pytest.raises(sx.InvalidInput, match=message):
        build()


def test_limits_are_refused():
    with pytest.raises(sx.TooLarge, match="limit is 10"):
        from_paulis([("Z" * 40, range(40), 1)])
    with pytest.raises(sx.TooLarge, match="40 sites"):
        sx.tfim(nx.path_graph(40), 1).to_sparse()


def assert_cured(hamiltonian):
    cured, sites = stoquastic_form(hamiltonian)
    signs = (-1.0) ** all_bits(hamiltonian.n_sites)[:, sites].sum(axis=1)
    np.testing.assert_allclose(
        dense(cured), dense(hamiltonian) * np.outer(signs, signs), atol=1e-12
    )
    assert all(np.all(m - np.diag(np.diag(m)) <= 0) for _, m in cured.terms)


@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.xxz(nx.grid_2d_graph(2, 3)),
        sx.xxz(nx.cycle_graph(3), coupling=-1),
        sx.tfim(nx.path_graph(3), [1, -2, 0]),
        from_paulis([("X", (0,), -1), ("XZ", (0, 1), 0.3), ("ZX", (2, 0), 0.7)]),
        from_paulis([("X", (0,), 2), ("XZ", (0, 1), 1), ("XXX", (0, 1, 2), -1)]),
    ],
)
def test_curable_signs_are_cured(hamiltonian):
    assert_cured(hamiltonian)


@pytest.mark.parametrize("seed", range(10))
def test_any_conjugation_is_undone(seed):
    rng = np.random.default_rng(seed)
    strings = [("X" * k, rng.choice(7, k, replace=False), -1) for k in rng.integers(1, 4, 9)]
    operators = Operators.of(from_paulis(strings, n_sites=7))
    assert_cured(operators.conjugated(np.flatnonzero(rng.random(7) < 0.5)).entry(0, 7))


@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.xxz(nx.cycle_graph(3)),
        from_paulis([("X", (0,), -1), ("XZ", (0, 1), 2)]),
        from_paulis([("X", (0,), -1), ("X", (1,), -1), ("XX", (0, 1), 1)]),
    ],
)
def test_incurable_signs_name_a_term(hamiltonian):
    with pytest.raises(sx.NotStoquastic, match=r"term on sites \(\d, \d\)"):
        sx.trotter(hamiltonian, 0.1, 1)


def test_new_weights_do_not_retrace():
    traces = []

    @jax.jit
    def total(hamiltonian):
        traces.append(1)
        return sum(matrices.sum() for matrices in hamiltonian.matrices)

    totals = [float(total(sx.tfim(nx.path_graph(4), field))) for field in range(1, 11)]
    assert totals == [-8 * field for field in range(1, 11)]
    assert len(traces) == 1
