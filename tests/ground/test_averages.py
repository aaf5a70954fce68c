"""Independent samples keep their correlations, and contraction gives responses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stoqjax as sx
from stoqjax import observables as ob
from stoqjax.ground.methods.averages import Averages
from tests.ground.covering import assert_covers
from tests.ground.dense import Dense

KEY, RING = jax.random.key(0), sx.lattice(8, periodic=True)
NUMBERS = np.random.default_rng(0).uniform(0.5, 1.5, (3, 8))
DIAGONAL = sx.tfim(RING, 0.0, NUMBERS[0], longitudinal=NUMBERS[1] - 1)


def size(bits):
    return jnp.abs(jnp.mean(1 - 2 * bits.astype(float)))


def ratio(values):
    return values["b"] / values["a"]


@pytest.mark.parametrize(
    ("method", "hamiltonian", "beta"),
    [("contraction", DIAGONAL, 0.6), ("mps", sx.tfim(RING, 1.2), None)],
)
def test_a_ratio_of_sampled_functions_meets_its_tolerance(method, hamiltonian, beta, monkeypatch):
    counts, run = [], Averages.run
    monkeypatch.setattr(Averages, "run", lambda *given: counts.append(run(*given)) or counts[-1])
    wanted = {"a": size, "b": lambda bits: size(bits) ** 1.2, "ratio": ob.derived(ratio)}
    found = sx.measure(KEY, hamiltonian, wanted, {"ratio": 4e-4}, beta, method=method)
    assert_covers(
        found["ratio"], sx.measure(KEY, hamiltonian, wanted, beta=beta)["ratio"].value, 4e-4
    )
    assert found["a"].error / found["a"].value > 3 * 4e-4
    assert found.derive(ratio) == found["ratio"]
    assert len(counts) == 1


@pytest.mark.parametrize("ones", [None, 3])
def test_contraction_gives_responses(ones):
    dense, pattern, times = Dense(DIAGONAL, 0.9, ones), NUMBERS[2], np.array([0, 0.4])
    link = sx.Hamiltonian.from_paulis([("ZZ", (0, 4), 1.0), ("Z", (2,), 0.5), ("I", (0,), 9)], 8)
    both = {
        "chi": (ob.susceptibility(pattern), dense.susceptibility(pattern)),
        "C(t)": (ob.time_correlation(pattern, times), dense.time_correlation(pattern, times)),
        "heat": (ob.specific_heat(), dense.specific_heat()),
        "fidelity": (ob.fidelity_susceptibility(link), dense.fidelity_susceptibility(link)),
    }
    wanted = {name: pair[0] for name, pair in both.items()}
    found = sx.measure(KEY, DIAGONAL, wanted, beta=0.9, ones=ones, method="contraction")
    for name, (_, true) in both.items():
        assert found[name].value == pytest.approx(true, rel=1e-7), name
        assert np.max(found[name].error) < 1e-8


def test_the_specific_heat_of_a_long_chain_is_contracted_unasked():
    found = sx.measure(KEY, sx.tfim(sx.lattice(80), 0.0), {"c": ob.specific_heat()}, beta=1.2)
    assert found.method == "contraction"
    assert_covers(found["c"], 79 / 80 * (1.2 / np.cosh(1.2)) ** 2, 1e-7)
