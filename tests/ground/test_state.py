import networkx as nx
import numpy as np
import pytest
from scipy.sparse.linalg import eigsh

import stoqjax as sx
from tests.oracles import all_bits, dense_terms, lowest_state, random_terms


def state_of(circuit, start=None):
    """Applies each operator by tensordot, apart from the package's own state vectors."""
    state = np.ones((2,) * circuit.n_sites) if start is None else start
    for operator in circuit.operators:
        k, sites = len(operator.sites), list(operator.sites)
        product = np.tensordot(
            operator.matrix.reshape((2,) * 2 * k), state, (range(k, 2 * k), sites)
        )
        state = np.moveaxis(product, range(k), sites) / np.linalg.norm(product)
    return state.ravel() / np.linalg.norm(state)


def distance(found, truth):
    state = state_of(found.circuit)
    if found.error.norm == "tv":
        return np.abs(state**2 - truth**2).sum() / 2
    state *= (-1.0) ** all_bits(found.circuit.n_sites)[:, found.signs].sum(axis=1)
    return min(np.linalg.norm(state - truth), np.linalg.norm(state + truth))


@pytest.mark.parametrize(("norm", "epsilon"), [("tv", 1e-2), ("l2", 1e-3)])
@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.tfim(nx.path_graph(6), [1, -1, 0.5, 2, -1, 1], -1.0),
        sx.tfim(nx.path_graph(5), 1.0, 0.0),
        sx.xxz(nx.cycle_graph(6)),
        sx.rydberg(np.arange(5.0), 1.0, 2.0, 20.0),
        *(
            sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(s), 6, 5))
            for s in range(3)
        ),
    ],
)
def test_the_stated_error_is_the_true_one(hamiltonian, norm, epsilon):
    found = sx.ground_state(hamiltonian, epsilon, norm)
    truth = lowest_state(dense_terms(hamiltonian.terms, hamiltonian.n_sites))[1]
    assert found.error.kind == "exact"
    assert found.error.value <= epsilon
    assert distance(found, truth) == pytest.approx(found.error.value, abs=1e-8)


def test_the_machines_hold_the_state():
    hamiltonian = sx.tfim(nx.path_graph(6), 1.0)
    found, truth = sx.ground_state(hamiltonian), lowest_state(hamiltonian.to_sparse().toarray())[1]
    probabilities = np.asarray(sx.exact.probabilities(found.distribution))
    assert np.abs(probabilities - truth**2).sum() / 2 == pytest.approx(found.error.value, abs=1e-5)
    amplitudes = np.asarray(sx.exact.probabilities(found.wavefunction))
    np.testing.assert_allclose(amplitudes**2 / np.sum(amplitudes**2), probabilities, rtol=1e-4)


def test_the_circuit_is_nearly_the_cheapest():
    """25 steps, or 382 operators, are known to be enough here."""
    assert len(sx.ground_state(sx.tfim(nx.path_graph(8), 1.0), 1e-2, "l2").circuit) <= 382


def test_degenerate_ground_spaces_give_the_projection_of_plus():
    found = sx.ground_state(sx.tfim(nx.cycle_graph(3), 0.0, -1.0))
    assert distance(found, np.array([0, 1, 1, 1, 1, 1, 1, 0]) / np.sqrt(6)) <= 1e-2
    assert len(sx.ground_state(sx.xxz(nx.path_graph(4), -1.0)).circuit) == 0


@pytest.mark.parametrize(
    "hamiltonian",
    [sx.tfim(sx.lattice(16, periodic=True), 1.0), sx.tfim(sx.lattice(4, 4), 3.0)],
)
def test_estimated_errors_cover_the_true_ones(hamiltonian):
    found = sx.ground_state(hamiltonian, 0.03, "l2", verified_sites=0)
    truth = eigsh(hamiltonian.to_sparse(), 1, which="SA")[1][:, 0]
    assert found.error.kind == "estimated"
    assert 0.003 < distance(found, truth) <= found.error.value <= 0.03


@pytest.mark.slow
def test_the_estimate_sees_a_weak_bond():
    couplings = np.where(np.arange(63) == 16, 0.01, 1.0)
    found = sx.ground_state(sx.tfim(nx.path_graph(64), 0.5, couplings), 0.1, "l2")
    # The two ordered halves align across a gap of about 0.015.
    assert np.exp(-0.015 * found.step * found.n_steps) < 0.1


def test_time_steps_take_over_where_projectors_are_blind():
    singlet = np.array([0, 1, -1, 0]) / np.sqrt(2)
    # Beside entries that were rounded to float32, so small a splitting may be rounding too.
    bond = np.float32(0.9 * np.outer(singlet, singlet)) + np.diag([0, 0, 0, 5e-8])
    found = sx.ground_state(sx.Hamiltonian.from_terms([((i, i + 1), bond) for i in range(3)]))
    assert found.step < np.inf
    assert found.error.value <= 1e-2


def test_a_blockade_needs_no_short_step():
    found = sx.ground_state(sx.rydberg([0, 0.05, 1.5, 3], 1.0, 1.0, 1.0))
    assert found.error.value <= 1e-2
    assert found.n_steps < 2000


def test_a_large_classical_model_is_checked_by_contraction():
    found = sx.ground_state(sx.tfim(nx.path_graph(200), 0.0), 1e-2, "l2")
    overlap = (1 + np.exp(-4 * found.step * found.n_steps)) ** (-199 / 2)
    assert np.sqrt(2 - 2 * overlap) <= found.error.value <= 1e-2


@pytest.mark.parametrize("arguments", [{"epsilon": 0}, {"epsilon": np.nan}, {"norm": "max"}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(sx.InvalidInput, match=next(iter(arguments))):
        sx.ground_state(sx.tfim(nx.path_graph(3), 1.0), **arguments)
