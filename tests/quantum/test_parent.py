import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.linalg import eigsh
from scipy.special import softmax

import stoqjax as sx
from tests.oracles import PAULI, dense_terms, log_weights
from tests.quantum.machines import degrees, random_machine


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize(("n_nodes", "seed"), [(1, 0), (3, 1), (6, 2), (8, 3), (12, 4)])
def test_theorem_3_has_the_gibbs_state_as_its_only_ground_state(n_nodes, seed, literal):
    rng = np.random.default_rng(seed)
    machine = random_machine(rng, n_nodes - n_nodes // 3, n_nodes // 3, [min(3, n_nodes)] * 5, 0.7)
    parent, truth = sx.parent_hamiltonian(machine, literal=literal), softmax(log_weights(machine))
    if n_nodes > 8:
        values, vectors = eigsh(parent.to_sparse(), 2, which="SA", v0=rng.random(2**n_nodes))
    else:
        values, vectors = np.linalg.eigh(dense_terms(parent.terms, n_nodes))
    assert abs(values[0]) < 1e-10 < 1e-3 < values[1]
    assert_allclose(vectors[:, 0] ** 2, truth, atol=1e-9)
    for _, matrix in parent.terms:
        assert np.linalg.eigvalsh(matrix)[0] == pytest.approx(0, abs=1e-10)
        assert np.all(matrix - np.diag(np.diag(matrix)) <= 0)


def test_the_literal_form_is_gamma_minus_x_with_the_stated_locality():
    rng = np.random.default_rng(0)
    factors = [((2 * i, 2 * i + 1, (2 * i + 2) % 8), rng.normal(size=8)) for i in range(4)]
    machine = sx.HBM.from_factors(8, 0, factors)
    parent, energies = sx.parent_hamiltonian(machine, literal=True), -log_weights(machine)
    truth = -dense_terms([((j,), PAULI["X"]) for j in range(8)], 8)
    for j in range(8):
        truth += np.diag(np.exp(-(energies[np.arange(256) ^ 1 << j] - energies) / 2))
    assert_allclose(dense_terms(parent.terms, 8), truth, atol=1e-10)
    assert len(parent.terms) == 8
    assert max(len(sites) for sites, _ in parent.terms) == 2 * (3 - 1) + 1


def test_corollary_2_counts_connections():
    edges = np.array(nx.petersen_graph().edges)
    machine = sx.BoltzmannMachine.from_arrays(np.ones(10), edges, -1.0, n_visible=4)
    parent = sx.parent_hamiltonian(machine, literal=True)
    assert parent.n_sites == len(parent.terms) == 10
    assert max(len(sites) for sites, _ in parent.terms) == degrees(machine).max() + 1


@pytest.mark.parametrize(
    ("table", "tolerance"),
    [([0, -1, -1, np.inf], 1e-12), ([0, np.inf, np.inf, 0.5], 1e-6)],
    ids=["joined", "split"],
)
def test_forbidden_states_leave_one_ground_state(table, tolerance):
    machine = sx.HBM.from_factors(4, 0, [((i, i + 1), table) for i in range(3)])
    values, vectors = np.linalg.eigh(dense_terms(sx.parent_hamiltonian(machine).terms, 4))
    assert values[1] > 1e-13 + abs(values[0])
    assert np.abs(vectors[:, 0] ** 2 - softmax(log_weights(machine))).sum() / 2 < tolerance


def test_projectors_cannot_overflow():
    machine = sx.Ising.from_arrays([2000.0, 0], [(0, 1)], 1.0)
    _, vectors = np.linalg.eigh(dense_terms(sx.parent_hamiltonian(machine).terms, 2))
    assert_allclose(vectors[:, 0] ** 2, softmax(log_weights(machine.to_hbm())), atol=1e-12)
    with pytest.raises(sx.InvalidInput, match="drop literal"):
        sx.parent_hamiltonian(machine, literal=True)


def test_a_wide_term_is_refused():
    star = sx.Ising.from_arrays(np.zeros(10_001), [(0, i) for i in range(1, 10_001)], 1.0)
    with pytest.raises(sx.TooLarge, match="node 0"):
        sx.parent_hamiltonian(star)


def test_zeros_in_a_dense_matrix_join_no_nodes():
    rbm = sx.RBM.from_arrays(np.eye(12), np.ones(12), -np.ones(12))
    terms = sx.parent_hamiltonian(rbm).terms
    assert [sites for sites, _ in terms] == [(i, i + 12) for i in range(12)]
    assert_allclose(terms[0][1] @ np.exp(np.array([0, -1, 1, 1]) / 2), 0, atol=1e-12)
