"""Errors past the verified size, against free fermions and state vectors."""

import jax
import numpy as np
import pytest

import stoqjax as sx
from benchmarks.suites.state_errors import chain_error, random_chain
from stoqjax.ground.accuracy import contraction, monte_carlo
from stoqjax.ground.accuracy.contrast import Features, contrast
from stoqjax.ground.accuracy.task import Task
from stoqjax.quantum.imaginary_time import split
from stoqjax.quantum.projectors import Sweeps, ground_spaces
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.runtime.runner import Runner
from tests.ground.test_state import state_of
from tests.oracles import all_bits, log_output, lowest_state


def chain(fields, couplings):
    return sx.tfim(sx.lattice(len(fields)), fields, couplings)


def barrier(size, width, height):
    fields = np.full(size, 0.5)
    fields[(size - width) // 2 : (size + width) // 2] = height
    return fields, np.ones(size - 1)


def true_error(hamiltonian, circuit, start=None):
    truth = np.abs(lowest_state(stoquastic_form(hamiltonian)[0].to_sparse().toarray())[1])
    if start is None:
        return np.linalg.norm(state_of(circuit) - truth)
    state = np.exp(log_output(jax.device_get(start).to_hbm())).reshape((2,) * circuit.n_sites)
    return np.linalg.norm(state_of(circuit, state) - truth)


def by_way(way, hamiltonian, epsilon, splitting=None):
    stoquastic = stoquastic_form(hamiltonian)[0]
    splitting = splitting or split(stoquastic)
    step, n_steps, stated = way.schedule(Task(stoquastic, splitting, None, epsilon, Runner(1e11)))
    return splitting.circuit(step, n_steps), step, n_steps, stated


def parent(size):
    ring = [(site, (site + 1) % size) for site in range(size)]
    return sx.parent_hamiltonian(sx.Ising.from_arrays(np.full(size, 0.1), ring, -0.6))


def test_free_fermions_give_the_error_of_state_vectors():
    fields, couplings = np.linspace(0.3, 1.2, 9), np.linspace(1.3, 0.8, 8)
    found = sx.ground_state(chain(fields, couplings), 0.02, "l2")
    assert chain_error(fields, couplings, found.step, found.n_steps) == pytest.approx(
        found.error.value, rel=1e-5
    )


@pytest.mark.parametrize(
    ("terms", "epsilon"),
    [
        (random_chain(2), 1e-2),
        (barrier(28, 3, 2.0), 0.05),
        pytest.param(barrier(40, 8, 2.0), 0.1, marks=pytest.mark.slow),
    ],
    ids=["disorder", "narrow barrier", "wide barrier"],
)
def test_a_chain_s_stated_error_is_true_and_tight(terms, epsilon):
    found = sx.ground_state(chain(*terms), epsilon)
    assert found.error.kind == "estimated"
    true = chain_error(*terms, found.step, found.n_steps)
    assert 0.9 * found.error.value <= true <= found.error.value <= epsilon


@pytest.mark.slow
def test_a_tiny_gap_is_refused_with_what_is_known():
    rng = np.random.default_rng(32)
    couplings, fields = rng.uniform(size=63), rng.uniform(size=64)
    with pytest.raises(sx.NotConverged, match=r"still 0\.\d+ from .* needs at least"):
        sx.ground_state(chain(fields, couplings))
    with pytest.raises(sx.NotConverged, match="max_updates"):
        sx.ground_state_size(sx.tfim(sx.lattice(30), 1.0), max_updates=1e5)


def test_the_measurement_shows_its_progress(capsys):
    for progress in (True, False):
        sx.ground_state(sx.tfim(sx.lattice(26), 3.0), 0.1, progress=progress)
        assert ("ground state" in capsys.readouterr().err) == progress


def wide_rbm():
    rng = np.random.default_rng(0)
    return sx.RBM.from_arrays(*(rng.normal(0, 0.4, shape) for shape in ((9, 4), 9, 4)))


@pytest.mark.parametrize(
    ("hamiltonian", "start"),
    [
        (sx.xxz(sx.lattice(10)), None),
        (sx.rydberg(np.random.default_rng(0).permutation(10) * 1.0, 1.0, 1.5, 3.0), None),
        (sx.tfim(sx.lattice(3, 3), 2.0), None),
        (sx.tfim(sx.lattice(9), 1.2), wide_rbm()),
        (parent(10), None),
    ],
    ids=["hopping", "far couplings", "strip", "start", "projectors"],
)
@pytest.mark.slow
def test_matrix_products_follow_any_circuit(hamiltonian, start):
    found = sx.ground_state(hamiltonian, 1e-2, "l2", start=start, verified_sites=0)
    true = true_error(hamiltonian, found.circuit, start)
    assert found.error.value - 1e-3 <= true <= found.error.value <= 1e-2


def test_contraction_waits_for_a_weak_field():
    terms = [("ZZ", (i, i + 1), -1.0) for i in range(7)] + [("Z", (0,), 1e-5)]
    hamiltonian = sx.Hamiltonian.from_paulis(terms)
    circuit, *_, stated = by_way(contraction, hamiltonian, 1e-2)
    state = np.sqrt(sx.exact.probabilities(sx.square(circuit)))
    assert np.linalg.norm(state - np.eye(256)[-1]) <= stated + 1e-6 <= 1e-2


def test_samples_show_the_distance_between_two_states():
    hamiltonian, rng = sx.tfim(sx.lattice(10), 1.5), np.random.default_rng(0)
    states = [
        np.abs(lowest_state(sx.tfim(sx.lattice(10), field).to_sparse().toarray())[1])
        for field in (1.5, 1.5, 1.7)
    ]
    features = Features(hamiltonian, split(hamiltonian), np.zeros(10))
    first, same, other = (features(rng.choice(all_bits(10), 30_000, p=s**2)) for s in states)
    assert contrast(first, other).bound(0) == pytest.approx(
        np.linalg.norm(states[0] - states[2]), rel=0.15
    )
    assert not contrast(first, same).is_clear
    assert contrast(first, same).bound(2) < 0.02


@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.tfim(sx.lattice(3, 3, periodic=True), 3.0),
        pytest.param(sx.xxz(sx.lattice(8, periodic=True)), marks=pytest.mark.slow),
    ],
    ids=["Ising", "hopping"],
)
@pytest.mark.slow
def test_monte_carlo_covers_the_true_error(hamiltonian, cpu_shapes):
    circuit, *_, stated = by_way(monte_carlo, hamiltonian, 1e-2)
    assert 0.15 * stated < true_error(hamiltonian, circuit) <= stated


@pytest.mark.slow
def test_monte_carlo_waits_for_a_barrier(cpu_shapes):
    terms = barrier(16, 2, 2.0)
    _, step, n_steps, stated = by_way(monte_carlo, chain(*terms), 0.03)
    assert 0.15 * stated < chain_error(*terms, step, n_steps) <= stated


@pytest.mark.slow
def test_monte_carlo_counts_sweeps_of_projectors(cpu_shapes):
    hamiltonian = parent(9)
    sweeps = Sweeps.of(9, ground_spaces(hamiltonian))
    circuit, *_, stated = by_way(monte_carlo, hamiltonian, 0.03, sweeps)
    assert 1e-4 < true_error(hamiltonian, circuit) <= stated
