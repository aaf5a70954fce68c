"""Both forms of the state vector's arithmetic, against dense matrices."""

import dataclasses

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.quantum import statevector
from stoqjax.quantum.statevector import lanczos, vectors
from stoqjax.runtime.hardware import hardware
from tests.ground.covering import assert_covers
from tests.ground.test_state import distance
from tests.oracles import all_bits, dense_paulis, dense_terms, lowest_state, random_terms


@pytest.fixture(params=["cpu", "accelerator"])
def form(request, monkeypatch):
    monkeypatch.setenv("STOQJAX_HARDWARE", request.param)
    monkeypatch.setattr(vectors, "FEWEST_CARD_SITES", 1)
    assert isinstance(statevector.placed(np.ones(2), 1), jax.Array) == (request.param != "cpu")


@pytest.mark.parametrize("keeps_basis", [True, False])
def test_lanczos_has_double_precision(form, keeps_basis, monkeypatch):
    if not keeps_basis:
        monkeypatch.setattr(lanczos, "_KEPT_BYTES", 4096)
        monkeypatch.setattr(lanczos, "_KEPT_SHARE", 4096 / hardware().memory)
    terms = random_terms(np.random.default_rng(0), 7, 12)
    energy, state = lowest_state(dense_terms(terms, 7))
    spectrum = statevector.lowest(sx.Hamiltonian.from_terms(terms, 7))
    assert abs(spectrum.energy - energy) <= spectrum.residual < 1e-10
    np.testing.assert_allclose(spectrum.state, np.abs(state), atol=1e-10)


def test_a_start_that_is_the_ground_state_ends_the_iteration(form):
    spectrum = statevector.lowest(sx.tfim(sx.lattice(4), 1.0, 0.0))
    assert (spectrum.energy, spectrum.gap) == (pytest.approx(-4, abs=1e-12), np.inf)


def test_observables_are_exact(form):
    hamiltonian, strings = sx.xxz(sx.lattice(2, 3)), [("YY", (4, 0), 0.5), ("XZX", (2, 3, 5), -2)]
    state = lowest_state(hamiltonian.to_sparse().toarray())[1]
    wanted = {"op": sx.Hamiltonian.from_paulis(strings), "pairs": lambda x: x[0] * x}
    result, bits = sx.measure(jax.random.key(0), hamiltonian, wanted), all_bits(6)
    assert_covers(result["op"], state @ dense_paulis(strings, 6) @ state, 1e-8)
    np.testing.assert_allclose(result["pairs"].value, state**2 @ (bits[:, :1] * bits), atol=1e-10)


@pytest.mark.parametrize("norm", ["tv", "l2"])
def test_the_step_search_states_the_true_error(form, norm):
    hamiltonian = sx.tfim(sx.lattice(3, 3), 2.0)
    found = sx.ground_state(hamiltonian, 0.02, norm)
    truth = lowest_state(hamiltonian.to_sparse().toarray())[1]
    assert distance(found, truth) == pytest.approx(found.error.value, abs=1e-10)
    assert found.error.value <= 0.02


def test_vectors_that_overfill_a_card_stay_on_the_host(monkeypatch):
    card = dataclasses.replace(hardware(), is_cpu=False, memory=4e9)
    monkeypatch.setattr(vectors, "hardware", lambda: card)
    assert [vectors.is_on_card(n) for n in (14, 15, 24, 25)] == [False, True, True, False]
