"""Hamiltonians fitted to expectation values that dense diagonalisation gives."""

import jax
import numpy as np
import optax
import pytest

import stoqjax as sx
from stoqjax import observables as ob
from tests.ground.test_gradients import CHAIN, KEY, mean, paulis

TRUE = {"fields": np.array([0.6, 1.2, 0.9, 1.4]), "couplings": np.array([0.8, -0.5, 1.1])}
START = {"fields": np.full(4, 0.5), "couplings": np.zeros(3)}
PAIRS = [(0, 1), (1, 2), (2, 3), (0, 2), (1, 3), (0, 3)]
OBSERVABLES = {
    "zz": ob.correlation("ZZ", PAIRS),
    **{f"x{i}": paulis([("X", (i,), 1.0)]) for i in range(4)},
}


def model(parameters):
    return sx.tfim(CHAIN, parameters["fields"], parameters["couplings"])


def data_at(beta):
    found = {f"x{i}": mean(model(TRUE), OBSERVABLES[f"x{i}"], beta) for i in range(4)}
    bonds = [mean(model(TRUE), paulis([("ZZ", pair, 1.0)]), beta) for pair in PAIRS]
    return found | {"zz": np.array(bonds)}


def flat(tree):
    return np.concatenate(jax.tree.leaves(tree))


@pytest.mark.parametrize(
    "optimizer", [None, pytest.param(optax.adam(0.1), marks=pytest.mark.slow)], ids=["own", "adam"]
)
def test_exact_data_give_the_parameters_back(optimizer, users_promotion):
    fit = sx.fit_hamiltonian(
        KEY, model, START, OBSERVABLES, data_at(0.8), optimizer, beta=0.8, steps=3
    )
    assert flat(fit.parameters) == pytest.approx(flat(TRUE), abs=1e-6)
    assert flat(fit.errors).max() < 1e-5
    assert fit.residual < 1e-7
    assert fit.degrees_of_freedom == 3


def test_errors_and_chi_squared_follow_the_data_s_errors():
    clean, rng = data_at(0.8), np.random.default_rng(0)
    noisy = {name: own + 0.003 * rng.normal(size=np.shape(own)) for name, own in clean.items()}
    fit = sx.fit_hamiltonian(KEY, model, START, OBSERVABLES, noisy, errors=0.003, beta=0.8)
    pulls = (flat(fit.parameters) - flat(TRUE)) / flat(fit.errors)
    assert 0.3 < np.sqrt(np.mean(pulls**2)) < 2
    assert flat(fit.errors).max() < 0.05
    assert fit.p_value > 0.01
    noisy["zz"][-1] += 0.1
    fit = sx.fit_hamiltonian(KEY, model, fit.parameters, OBSERVABLES, noisy, errors=0.003, beta=0.8)
    assert fit.p_value < 1e-6


def test_a_ground_state_does_not_determine_its_scale():
    fit = sx.fit_hamiltonian(KEY, model, START, OBSERVABLES, data_at(None))
    assert np.isinf(flat(fit.errors)).all()
    assert np.ptp(flat(fit.parameters) / flat(TRUE)) < 1e-5


@pytest.mark.slow
def test_world_lines_fit_within_their_errors():
    fit = sx.fit_hamiltonian(
        KEY,
        model,
        START,
        OBSERVABLES,
        data_at(0.8),
        errors=1e-4,
        beta=0.8,
        method="chains",
        rtol=0.03,
    )
    assert np.all(np.abs(flat(fit.parameters) - flat(TRUE)) < 4 * flat(fit.errors))
    assert flat(fit.errors).max() < 0.05


def test_data_out_of_reach_raise():
    bonds = ob.correlation("ZZ", PAIRS[:3])
    with pytest.raises(sx.NotConverged, match="No finite parameters") as caught:
        sx.fit_hamiltonian(
            KEY, lambda J: sx.tfim(CHAIN, 1.0, J), np.zeros(3), bonds, [0.2, 1.2, 0.1], beta=1.0
        )
    assert caught.value.partial[1] > 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": sx.tfim(CHAIN, 1.0)}, "must be a function"),
        ({"model": lambda h: h}, "must return a Hamiltonian"),
        ({"model": lambda h: sx.tfim(CHAIN, float(h))}, "cannot be traced"),
        ({"model": lambda h: sx.tfim(CHAIN, 1.0)}, "must change"),
        ({"start": np.nan}, "finite"),
        ({"data": [0.1, 0.2]}, r"of shape \(\)"),
        ({"errors": 0.0}, "must be positive"),
        ({"observables": ob.gap()}, "cannot be fitted"),
        ({"observables": OBSERVABLES}, "must map each"),
        ({"optimizer": "adam"}, "optax"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    given = {"model": lambda h: sx.tfim(CHAIN, h), "start": 1.0, "data": 0.5}
    with pytest.raises(sx.InvalidInput, match=message):
        sx.fit_hamiltonian(KEY, **given | {"observables": OBSERVABLES["x0"]} | changes)
