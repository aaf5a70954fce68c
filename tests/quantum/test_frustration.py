import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stoqjax as sx
from stoqjax.quantum.frustration import classes
from stoqjax.quantum.projectors import ground_spaces
from tests.oracles import PAULI, dense_terms, random_terms
from tests.quantum.frustration_free import kink_terms, planted_terms, projection_of_plus


def is_free(terms, n):
    floor = sum(np.linalg.eigvalsh(matrix)[0] for _, matrix in terms)
    return np.linalg.eigvalsh(dense_terms(terms, n))[0] - floor < 1e-10


def ring_of_flips(n, bias):
    """Each site prefers its left neighbour's value. No state has those ratios around loops."""
    matrix = np.zeros((4, 4))
    for block, vector in enumerate(([1, -bias], [bias, -1])):
        matrix[2 * block : 2 * block + 2, 2 * block : 2 * block + 2] = np.outer(vector, vector)
    return [((i, (i + 1) % n), matrix) for i in range(n)]


@pytest.mark.parametrize("seed", range(12))
def test_the_verdict_and_the_state_match_diagonalisation(seed):
    rng = np.random.default_rng(seed)
    terms = planted_terms(rng, 6, 2 + seed // 2, hopping=seed % 2)
    hamiltonian = sx.Hamiltonian.from_terms(terms, 6)
    assert sx.is_frustration_free(hamiltonian)
    state = classes(6, ground_spaces(hamiltonian)).state
    assert_allclose(state, projection_of_plus(terms, 6)[0], atol=1e-8)
    for extra in (planted_terms(rng, 6, 1), random_terms(rng, 6, 1), [((2,), np.diag([0, 1.0]))]):
        changed = sx.Hamiltonian.from_terms(terms + extra, 6)
        assert sx.is_frustration_free(changed) == is_free(changed.terms, 6)


@pytest.mark.parametrize("n", [5, 200])
def test_known_models_at_any_size(n):
    rng, edges = np.random.default_rng(0), np.array(nx.cycle_graph(n).edges)
    glass = sx.Ising.from_arrays(rng.normal(size=n), edges, rng.normal(0, 4, n))
    for free in (
        sx.parent_hamiltonian(glass),
        sx.parent_hamiltonian(glass, literal=True),
        sx.Hamiltonian.from_terms(kink_terms(n)),
        sx.Hamiltonian.from_terms([(e, np.kron(PAULI["X"], -PAULI["X"])) for e in edges]),
    ):
        assert sx.is_frustration_free(free)
    for frustrated in (
        sx.tfim(nx.path_graph(n), 1.0),
        sx.xxz(nx.path_graph(n)),
        sx.Hamiltonian.from_terms(ring_of_flips(n, 1.01)),
    ):
        assert not sx.is_frustration_free(frustrated)


def test_what_cannot_be_proved_is_not_guessed():
    with pytest.raises(sx.TooLarge, match="proof"):
        sx.is_frustration_free(sx.tfim(nx.cycle_graph(41), 0.0, -1.0))


@pytest.mark.parametrize("splitting", [1e-7, 2.0**-30, np.float32(1e-7)])
def test_a_small_splitting_is_not_rounding(splitting):
    strings = [("XX", (0, 1), -1.0), ("XX", (1, 2), -1.0), ("YY", (0, 1), float(splitting))]
    assert sx.is_frustration_free(sx.Hamiltonian.from_paulis(strings[:2]))
    assert not sx.is_frustration_free(sx.Hamiltonian.from_paulis(strings))
    bits = sx.walk(jax.random.key(0), sx.Hamiltonian.from_paulis(strings[::2]), 200).visible
    assert (bits[:, 0] == bits[:, 1]).all()  # -XX + YY favours 00 + 11.


@pytest.mark.parametrize("seed", range(4))
def test_terms_that_were_rounded_to_float32_stay_free(seed):
    terms = planted_terms(np.random.default_rng(seed), 6, 4, hopping=True)
    given = sx.Hamiltonian.from_terms(terms, 6)
    rounded = sx.Hamiltonian.from_terms([(s, np.float32(m)) for s, m in given.terms], 6)
    state = classes(6, ground_spaces(rounded)).state
    assert_allclose(state, projection_of_plus(terms, 6)[0], atol=1e-5)
